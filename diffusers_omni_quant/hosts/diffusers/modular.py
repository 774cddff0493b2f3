"""`ModularPipeline.load_components`, which alone would ignore a misspelt component and only log a failed one."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from ...pipeline.components import Place, assign, explain_dense, is_ours, plan_loads
from ...placement import take_limits
from ...planning.configs import BaseConfig
from ...planning.spec import pipeline_config
from ..building import requesting
from ..models import models_of

_PLAIN_OPTIONS = {
    *("pretrained_model_name_or_path", "subfolder", "variant", "revision", "use_safetensors", "dtype", "torch_dtype"),
    *("token", "cache_dir", "local_files_only", "force_download", "device_map", "max_memory", "offload_folder"),
}


def concerns_us(settings: Any) -> bool:
    named = settings.values() if isinstance(settings, Mapping) else [settings]
    return is_ours(settings) or any(isinstance(config, BaseConfig) for config in named)


def load_components(
    original: Callable[..., Any],
    pipeline: Any,
    settings: Any,
    max_memory: Any,
    names: list[str] | str | None = None,
    **kwargs: Any,
) -> None:
    named = settings if isinstance(settings, Mapping) else getattr(settings, "quant_mapping", None) or {}
    foreign = {name: config for name, config in named.items() if not isinstance(config, BaseConfig | None)}
    if isinstance(settings, Mapping):
        settings = pipeline_config(
            {name: config for name, config in settings.items() if name != "default" or name not in foreign}
        )
    specs = pipeline._component_specs
    classes = {
        name: spec.type_hint
        for name, spec in specs.items()
        if isinstance(spec.type_hint, type) and issubclass(spec.type_hint, nn.Module)
    }
    wanted = [names] if isinstance(names, str) else names
    needed = set(specs)
    if (workflow := kwargs.get("workflow")) is not None:
        needed = {spec.name for spec in pipeline.blocks.get_workflow(workflow).expected_components}
    configs = {
        name: config
        for name, config in assign(settings, classes).items()
        if name in needed and (getattr(pipeline, name, None) is None if wanted is None else name in wanted)
    }

    def options(name: str) -> dict[str, Any]:
        given = {k: v.get(name, v.get("default")) if isinstance(v, Mapping) else v for k, v in kwargs.items()}
        return {key: value for key, value in given.items() if value is not None and key != "workflow"}

    def place(name: str) -> Place:
        where = {key: getattr(specs[name], key) for key in specs[name].loading_fields()} | options(name)
        return Place(where["pretrained_model_name_or_path"], {"dtype": where.get("torch_dtype")} | where)

    # Any other argument, such as `attn_implementation`, changes how the host builds the model, so it builds its own.
    plain = [name for name in configs if options(name).keys() <= _PLAIN_OPTIONS]
    loads, skipped = plan_loads(
        settings,
        configs,
        classes,
        {name: place(name) for name in configs},
        type(pipeline).__name__,
        lambda: take_limits(max_memory),
    )
    for name, planned in loads.items():
        with requesting(load=planned if name in plain else None, pipeline=type(pipeline).__name__):
            model = specs[name].load(quantization_config=planned.config, **options(name))
        pipeline.register_components(**{name: model})
    rest = None if wanted is None else [name for name in wanted if name not in loads]
    original(pipeline, rest, quantization_config=foreign, **kwargs)
    fresh = {name: model for name, model in models_of(pipeline).items() if wanted is None or name in wanted}
    explain_dense(settings, fresh, skipped)
