"""What `save_pretrained` needs besides the libraries' own work."""

from __future__ import annotations

import contextlib
import copy
import inspect
import itertools
import os
import re
import warnings
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import diffusers
import transformers
from diffusers.configuration_utils import ConfigMixin
from torch import nn

from ..common.errors import InputError, printable
from ..common.private import private
from ..common.staging import staged
from ..common.strict_json import parse_json
from ..common.switching import recover
from ..placement import is_placed
from .models import (
    components_of,
    config_of,
    drop_from_config,
    is_modular,
    is_pipeline,
    models_of,
    quantized_models,
    set_config,
)
from .savable import check_savable, dequantized, has_our_layers
from .wrapping import wrap

_WEIGHTS = re.compile(
    r"(diffusion_pytorch_model|pytorch_model|model)(\.(?P<variant>[^.]+?))??(-\d{5}-of-\d{5})?\.(safetensors|bin)"
    r"(\.index(\.(?P<index_variant>[^.]+))?\.json)?"
)

_LOCATION = "pretrained_model_name_or_path"
OWN_FOLDER = "."

_stage: ContextVar[Path | None] = ContextVar("stage", default=None)


def save_pretrained(original: Callable[..., Any], saved: Any, /, *args: Any, **kwargs: Any) -> Any:
    models = {name: model for name, model in models_of(saved).items() if hasattr(model, "save_pretrained")}
    if not any(has_our_layers(model) or is_placed(model) or model in dequantized for model in models.values()):
        return original(saved, *args, **kwargs)
    if is_modular(saved):  # Or diffusers 0.40 leaves the index pointing at the dense source.
        kwargs.setdefault("overwrite_modular_index", True)
    given = inspect.signature(original).bind(saved, *args, **kwargs)
    target, variant = given.arguments["save_directory"], given.arguments.get("variant")
    folder = Path(target)
    if _stage.get() in (folder, *folder.parents):  # A component of a pipeline that is being saved.
        return original(saved, *args, **kwargs)
    recover(folder)
    # By itself, a transformers model saves only its adapter, which is what training scripts ask of it.
    if not (isinstance(saved, transformers.PreTrainedModel) and getattr(saved, "_hf_peft_config_loaded", False)):
        for name, model in models.items():
            check_savable(model, name if is_pipeline(saved) else type(model).__name__)
            _check_no_adapter(model, folder / name if is_pipeline(saved) else folder)
        for name, model in quantized_models(saved).items():
            _check_place(model, folder / name if is_pipeline(saved) else folder, variant)
    # The libraries delete old shards before they write, and write the config before the weights.
    with staged(folder, lambda new: _outdated_weights(new, folder)) as new, _without_local_paths(saved):
        given.arguments["save_directory"], token = str(new), _stage.set(new)
        try:
            with indexed_at(saved, new, os.fspath(target)):
                return original(*given.args, **given.kwargs)
        finally:
            _stage.reset(token)


def _weights_in(folder: Path, of_diffusers: bool) -> dict[str, str | None]:
    """Each file of one library's weights, or index of such, with its variant. The other library never reads them."""
    matches = (_WEIGHTS.fullmatch(path.name) for path in folder.glob("*"))
    own = (match for match in matches if match and match[0].startswith("diffusion") == of_diffusers)
    return {match[0]: match["variant"] or match["index_variant"] for match in own}


def _outdated_weights(new: Path, folder: Path) -> Iterator[Path]:
    """Shards that are saved over one file, or one file over shards, would leave both, and a load may pick either."""
    places = (Path(), *(path.relative_to(new) for path in new.iterdir() if path.is_dir()))
    for place, of_diffusers in itertools.product(places, (True, False)):
        written = _weights_in(new / place, of_diffusers)
        is_pickled = any(".bin" in name for name in written)  # Loads prefer safetensors, so a pickle does no harm.
        for name, variant in _weights_in(folder / place, of_diffusers).items():
            if variant in written.values() and name not in written and (is_pickled or ".bin" not in name):
                yield place / name


def _check_no_adapter(model: Any, folder: Path) -> None:
    """It may be the only copy of what was trained, so it is not removed."""
    if isinstance(model, transformers.PreTrainedModel) and (folder / "adapter_config.json").exists():
        raise InputError(
            f"{folder} holds an adapter, which every load would add to the weights that are saved there. "
            "Move its adapter_config.json and adapter_model file away, or save to another folder."
        )


def _check_place(model: Any, folder: Path, variant: str | None) -> None:
    """All the variants in a folder share its config.json, which says how the weights are packed."""
    variants = set(_weights_in(folder, isinstance(model, ConfigMixin)).values())
    existing = digest = None
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        existing = parse_json((folder / "config.json").read_bytes(), "config.json")["quantization_config"]
        digest = existing["plan"]["digest"]
    if (others := variants - {variant}) and digest != config_of(model).plan.digest():
        named = "other weights" if None in others else f"the variant {min(map(str, others))!r}"
        raise InputError(
            f"{folder} holds {named}, which would not load with the config.json of this model. "
            "Save the quantized model to a folder of its own."
        )
    if variants and not existing:
        message = f"This save replaces the unquantized model in {folder}. To keep that, save to another folder."
        warnings.warn(printable(message), stacklevel=5)


@contextlib.contextmanager
def indexed_at(saved: Any, new: Path, target: str) -> Iterator[None]:
    """A modular pipeline records the folder that it saves each component to, in its index and in itself.

    Once the folder is uploaded, that path would name nothing, or another model. So ours has `OWN_FOLDER` in its index.
    """
    entries = saved.config.items() if is_pipeline(saved) else ()
    specs = {name: e[2] for name, e in entries if isinstance(e, list | tuple) and list(map(type, e))[2:] == [dict]}
    before = copy.deepcopy(specs)
    try:
        yield
    except BaseException:
        for name, spec in specs.items():
            spec.update(before[name])
        raise
    if moved := [spec for spec in specs.values() if spec.get(_LOCATION) == str(new)]:
        is_ours = any(map(has_our_layers, models_of(saved).values()))
        for spec in moved:
            spec[_LOCATION] = OWN_FOLDER if is_ours else target
        saved.save_config(new)
        for spec in moved:
            spec[_LOCATION] = target


def with_own_folder(original: Callable[..., Any], cls: type, location: Any, /, **kwargs: Any) -> Any:
    """For the reader of a modular index."""
    index, *others = original(cls, location, **kwargs)
    for entry in (index or {}).values():
        if (
            isinstance(entry, list)
            and entry[2:]
            and isinstance(entry[2], dict)
            and entry[2].get(_LOCATION) == OWN_FOLDER
        ):
            entry[2] |= {_LOCATION: os.fspath(location), "revision": kwargs.get("revision")}
    return index, *others


@contextlib.contextmanager
def _without_local_paths(saved: Any) -> Iterator[None]:
    """diffusers writes the folder that each model came from into its config."""
    owners = [saved] if isinstance(saved, nn.Module) else [saved, *components_of(saved).values()]
    local = [
        (owner, owner.config)
        for owner in owners
        if isinstance(owner, ConfigMixin) and _is_local(getattr(owner, "config", {}).get("_name_or_path"))
    ]
    for owner, _ in local:
        drop_from_config(owner, "_name_or_path")
    try:
        yield
    finally:
        for owner, config in local:
            set_config(owner, config)


def _is_local(name: Any) -> bool:
    return isinstance(name, str | Path) and bool(name) and (Path(name).is_absolute() or Path(name).exists())


def install() -> None:
    for owner in (diffusers.ModelMixin, transformers.PreTrainedModel, diffusers.DiffusionPipeline):
        wrap(owner, "save_pretrained", save_pretrained)
    wrap(private(diffusers, "ModularPipeline", "modular pipelines"), "save_pretrained", save_pretrained)
