"""Works out which config applies to which component of a pipeline, from its index and the components' configs."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import diffusers
from transformers import PreTrainedModel

from ..blueprint import Blueprint
from ..checkpoints.stored import Checkpoint
from ..patterns import split_component, suggest, user_pattern_matches
from ..plan import check_patterns, patternable_layers
from . import diffusers_host, transformers_host
from .configs import BaseConfig, FP8Config, GGUFConfig, Method
from .planning import make_plan, open_source
from .spec import PipelineSpec, component_config

BACKENDS: dict[str, Any] = {Method.FP8.value: FP8Config, Method.GGUF.value: GGUFConfig}


@dataclass
class Component:
    model_class: Any
    config: BaseConfig
    blueprint: Blueprint


def host_of(model_class: type) -> Any:
    return transformers_host if issubclass(model_class, PreTrainedModel) else diffusers_host


def is_ours(settings: Any) -> bool:
    if not isinstance(settings, diffusers.PipelineQuantizationConfig):
        return False
    named = (settings.quant_mapping or {}).values()
    return (
        isinstance(settings, PipelineSpec)
        or settings.quant_backend in BACKENDS
        or any(isinstance(c, BaseConfig) for c in named)
    )


def model_classes(index: Mapping[str, Any]) -> dict[str, type]:
    """The components of `model_index.json` that are diffusers or transformers models."""
    classes = {}
    for name, entry in index.items():
        if name.startswith("_") or not (isinstance(entry, list | tuple) and len(entry) >= 2 and entry[0] and entry[1]):
            continue
        # The index is the repository's word, so it does not get to import anything else.
        known = entry[0] in ("diffusers", "transformers")
        library = importlib.import_module(entry[0]) if known else getattr(diffusers.pipelines, entry[0], None)
        with contextlib.suppress(ImportError):  # A processor may need a package that its models do not.
            found = getattr(library, entry[1], None)
            if isinstance(found, type) and issubclass(found, diffusers.ModelMixin | PreTrainedModel):
                classes[name] = found
    return classes


def _is_default(name: str) -> bool:
    return name.startswith(("transformer", "unet", "text_encoder")) or name.endswith("transformer")


def assign(settings: Any, models: Collection[str], passed: Collection[str] = ()) -> dict[str, BaseConfig]:
    """Our config for each component that gets one. `passed` are the components that the user gave ready-made."""
    named, default = dict(settings.quant_mapping or {}), getattr(settings, "default", None)
    if settings.quant_backend:
        config = component_config({"method": settings.quant_backend, **settings.quant_kwargs})
        assert config is not None
        components = settings.components_to_quantize or (["transformer"] if config.source else [])
        named, default = dict.fromkeys(components, config), None if components else config

    left_alone = getattr(settings, "left_alone", ())
    for name in (*named, *left_alone):
        if name not in models:
            raise ValueError(f"The pipeline has no model named {name!r}. {suggest(name, models)}")
        if name in passed and name in named:
            raise ValueError(
                f"{name} is both passed in ready-made and given a quantization config. Drop one of the two."
            )
    others = (name for name in models if _is_default(name) and name not in (*named, *left_alone, *passed))
    assigned = {name: config for name, config in named.items() if isinstance(config, BaseConfig)}
    assigned |= dict.fromkeys(others, default) if default is not None else {}
    if not assigned:
        raise ValueError(f"The quantization config applies to no component. Name one of {', '.join(models)}.")
    return assigned


def rehearse(component: Component, kwargs: Mapping[str, Any], pipeline: str) -> Checkpoint | None:
    """Raise every mistake that a header can show, before any long read. Returns the file that the config names."""
    source = open_source(component.config, component.blueprint.family, kwargs)
    make_plan(component.config, component.blueprint, source, pipeline)
    return source


def prepare(
    configs: Mapping[str, BaseConfig], classes: Mapping[str, type], places: Mapping[str, tuple[Any, dict[str, Any]]]
) -> dict[str, Component]:
    """Build each component without weights, and give it those patterns of a shared config that are meant for it."""
    components, layers = {}, {}
    for name, config in configs.items():
        host, (location, kwargs) = host_of(classes[name]), places[name]
        blueprint = host.blueprint_of(host.empty_model(classes[name], location, config, kwargs))
        layers[name] = patternable_layers(blueprint)
        own = [
            pattern
            for pattern in config.patterns
            if split_component(pattern)[0] in (None, name)
            and any(user_pattern_matches(pattern, layer) for layer in layers[name])
        ]
        components[name] = Component(classes[name], config.with_patterns(own), blueprint)

    for config in configs.values():
        sharers = [name for name in configs if configs[name] is config]
        for pattern in config.patterns:
            if not any(pattern in components[name].config.patterns for name in sharers):
                meant = [name for name in sharers if split_component(pattern)[0] in (None, name)]
                if not meant:
                    raise ValueError(f"The pattern {pattern!r} names a component that its config does not apply to.")
                check_patterns([pattern], [layer for name in meant for layer in layers[name]], " or ".join(meant))
    return components
