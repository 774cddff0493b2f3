"""`ModularPipeline.load_components`, which alone would ignore a misspelt component and only log a failed one."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from .components import assign, is_ours, prepare, rehearse
from .configs import BaseConfig
from .quantizer import requesting
from .spec import pipeline_config


def concerns_us(settings: Any) -> bool:
    named = settings.values() if isinstance(settings, Mapping) else [settings]
    return is_ours(settings) or any(isinstance(config, BaseConfig) for config in named)


def load_components(
    original: Callable[..., Any], pipeline: Any, settings: Any, names: list[str] | str | None = None, **kwargs: Any
) -> None:
    named = settings if isinstance(settings, Mapping) else getattr(settings, "quant_mapping", None) or {}
    foreign = {name: config for name, config in named.items() if not isinstance(config, BaseConfig | None)}
    if isinstance(settings, Mapping):
        settings = {name: config for name, config in settings.items() if name not in foreign}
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
        for name, config in assign(settings if is_ours(settings) else pipeline_config(settings), classes).items()
        if name in needed and (getattr(pipeline, name, None) is None if wanted is None else name in wanted)
    }

    def options(name: str) -> dict[str, Any]:
        given = {k: v.get(name, v.get("default")) if isinstance(v, Mapping) else v for k, v in kwargs.items()}
        return {key: value for key, value in given.items() if value is not None and key != "workflow"}

    def place(name: str) -> tuple[Any, dict[str, Any]]:
        where = {key: getattr(specs[name], key) for key in specs[name].loading_fields()} | options(name)
        return where["pretrained_model_name_or_path"], where

    places = {name: place(name) for name in configs}
    components, name_of_pipeline = prepare(configs, classes, places), type(pipeline).__name__
    sources = {name: rehearse(component, places[name][1], name_of_pipeline) for name, component in components.items()}
    for name, component in components.items():
        with requesting(pipeline=name_of_pipeline, rehearsed=sources[name]):
            model = specs[name].load(quantization_config=component.config, **options(name))
        pipeline.register_components(**{name: model})
    rest = None if wanted is None else [name for name in wanted if name not in configs]
    original(pipeline, rest, quantization_config=foreign, **kwargs)
