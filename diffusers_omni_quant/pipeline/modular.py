"""Which components of a modular pipeline a call needs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from .index import component_specs, modular_index
from .loading import own_loads

_OPTIONAL_STEP = "prompt_upsampler"  # It only rewrites the prompt.


def needed_by(pipeline: Any, call: Mapping[str, Any]) -> list[str]:
    """MiniMax-H3, for one, has a second transformer that only a call with references runs."""
    blocks = pipeline.blocks
    if hasattr(blocks, "get_execution_blocks"):
        blocks = blocks.get_execution_blocks(**{"prompt": "any", **call})
    return [spec.name for spec in blocks.expected_components if spec.name in pipeline.pretrained_component_names]


def load_modular(pipeline: Any, location: str, call: Mapping[str, Any] | None, options: Mapping[str, Any]) -> Any:
    """Unlike `load_components`, this raises for a tokenizer or a model that fails to load."""
    hub, blocks = {"local_files_only": options["local_files_only"]}, pipeline.blocks
    if call is not None and _OPTIONAL_STEP in blocks.sub_blocks and not _has_source(pipeline, _OPTIONAL_STEP):
        blocks.sub_blocks.pop(_OPTIONAL_STEP)
        pipeline = type(pipeline)(blocks, location, **hub)
    names = pipeline.pretrained_component_names if call is None else needed_by(pipeline, call)
    names, models = [name for name in names if _has_source(pipeline, name)], modular_index(pipeline, {}).classes

    def load(name: str) -> None:
        own = {"dtype": options["dtype"]} if name in models else {}
        pipeline.register_components(**{name: component_specs(pipeline)[name].load(**hub, **own)})

    for name in (name for name in names if name not in models):  # These are quick.
        load(name)
    with own_loads():
        pipeline.load_components([name for name in names if name in models], **options)
    for name in (name for name in names if getattr(pipeline, name) is None):
        load(name)
    return pipeline


def _has_source(pipeline: Any, name: str) -> bool:
    return bool(getattr(component_specs(pipeline).get(name), "pretrained_model_name_or_path", None))
