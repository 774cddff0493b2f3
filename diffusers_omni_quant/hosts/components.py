"""Works out which config applies to which component of a pipeline, from its index and the components' configs."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import diffusers
from transformers import PreTrainedModel

from ..errors import InputError
from ..loading.load import Load
from ..loading.opening import Weights
from ..planning.blueprint import Blueprint
from ..planning.configs import CONFIGS, BaseConfig
from ..planning.patterns import split_component, suggest, user_pattern_matches
from ..planning.planner import check_patterns
from ..planning.spec import PipelineSpec, component_config
from .diffusers import models as diffusers_models
from .transformers import models as transformers_models


class Place(NamedTuple):
    """The arguments of a component's own `from_pretrained`."""

    location: Any
    kwargs: dict[str, Any]


def build(model_class: type, place: Place, config: BaseConfig | None = None) -> tuple[Blueprint, Weights]:
    host = transformers_models if issubclass(model_class, PreTrainedModel) else diffusers_models
    return host.build(model_class, place.location, config, place.kwargs)


def is_ours(settings: Any) -> bool:
    if not isinstance(settings, diffusers.PipelineQuantizationConfig):
        return False
    named = (settings.quant_mapping or {}).values()
    return (
        isinstance(settings, PipelineSpec)
        or settings.quant_backend in CONFIGS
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
            raise InputError(f"The pipeline has no model named {name!r}. {suggest(name, models)}")
        if name in passed and name in named:
            raise InputError(
                f"{name} is both passed in ready-made and given a quantization config. Drop one of the two."
            )
    others = (name for name in models if _is_default(name) and name not in (*named, *left_alone, *passed))
    assigned = {name: config for name, config in named.items() if isinstance(config, BaseConfig)}
    assigned |= dict.fromkeys(others, default) if default is not None else {}
    if not assigned:
        raise InputError(f"The quantization config applies to no component. Name one of {', '.join(models)}.")
    return assigned


def plan_loads(
    configs: Mapping[str, BaseConfig], classes: Mapping[str, type], places: Mapping[str, Place], pipeline: str
) -> dict[str, Load]:
    """Build and plan each component, so that every mistake that configs and headers can show precedes any long read."""
    built = {name: build(classes[name], places[name], config) for name, config in configs.items()}
    narrowed = _share_out_patterns(configs, {name: blueprint for name, (blueprint, _) in built.items()})
    return {name: Load(narrowed[name], *built[name], pipeline) for name in configs}


def _share_out_patterns(
    configs: Mapping[str, BaseConfig], blueprints: Mapping[str, Blueprint]
) -> dict[str, BaseConfig]:
    """Give each component those patterns of a shared config that are meant for it."""
    narrowed = {}
    for name, config in configs.items():
        own = [
            pattern
            for pattern in config.patterns
            if split_component(pattern)[0] in (None, name)
            and any(user_pattern_matches(pattern, layer) for layer in blueprints[name].layers)
        ]
        narrowed[name] = config.with_patterns(own)

    for config in configs.values():
        sharers = [name for name in configs if configs[name] is config]
        for pattern in config.patterns:
            if not any(pattern in narrowed[name].patterns for name in sharers):
                meant = [name for name in sharers if split_component(pattern)[0] in (None, name)]
                if not meant:
                    raise InputError(f"The pattern {pattern!r} names a component that its config does not apply to.")
                layers = [layer for name in meant for layer in blueprints[name].layers]
                check_patterns([pattern], layers, " or ".join(meant))
    return narrowed
