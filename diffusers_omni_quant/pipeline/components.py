"""Works out which config applies to which component of a pipeline, from its index and the components' configs."""

from __future__ import annotations

import contextlib
import importlib
import warnings
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import diffusers
from transformers import PreTrainedModel

from ..common.errors import InputError, printable
from ..families import unwrapped
from ..hosts.diffusers import models as diffusers_models
from ..hosts.models import config_of
from ..hosts.transformers import models as transformers_models
from ..layers import packed_layers
from ..loading.applying import apply_plan
from ..loading.load import Load
from ..loading.opening import Weights
from ..loading.saved import restore_plan
from ..placement import Limits, is_denoiser
from ..planning.blueprint import Blueprint
from ..planning.configs import CONFIGS, AutoConfig, BaseConfig
from ..planning.patterns import split_component, suggest, user_pattern_matches
from ..planning.plan import Plan
from ..planning.planner import NothingToQuantizeError, check_patterns
from ..planning.spec import PipelineSpec, component_config
from .automatic import choose

_LARGE_COMPONENT = 2**30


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
        # Other entries are settings, which may be lists too, as Krea 2's layer numbers are.
        is_component = isinstance(entry, list | tuple) and [type(each) for each in entry[:2]] == [str, str]
        if name.startswith("_") or not is_component:
            continue
        # The index is the repository's word, so it does not get to import anything else.
        known = entry[0] in ("diffusers", "transformers")
        library = importlib.import_module(entry[0]) if known else getattr(diffusers.pipelines, entry[0], None)
        with contextlib.suppress(ImportError):  # A processor may need a package that its models do not.
            found = getattr(library, entry[1], None)
            if isinstance(found, type) and issubclass(found, diffusers.ModelMixin | PreTrainedModel):
                classes[name] = found
    return classes


def _is_default(name: str, model_class: type) -> bool:
    """Denoisers and models that read text. A custom class is known only by its component's name."""
    reads_text = getattr(model_class, "main_input_name", None) == "input_ids" or name.startswith("text_encoder")
    return reads_text or is_denoiser(name, model_class)


def named_and_default(settings: Any) -> tuple[dict[str, Any], BaseConfig | None]:
    """A component that is to be left alone is named with None."""
    if not settings.quant_backend:
        named = dict.fromkeys(getattr(settings, "left_alone", ())) | dict(settings.quant_mapping or {})
        return named, getattr(settings, "default", None)
    config = component_config({"method": settings.quant_backend, **settings.quant_kwargs})
    assert config is not None
    components = settings.components_to_quantize or (["transformer"] if config.source else [])
    return dict.fromkeys(components, config), None if components else config


def assign(settings: Any, classes: Mapping[str, type], passed: Collection[str] = ()) -> dict[str, BaseConfig]:
    """Our config for each component that gets one. `passed` are the components that the user gave ready-made."""
    named, default = named_and_default(settings)
    for name, config in named.items():
        if name not in classes:
            raise InputError(f"The pipeline has no model named {name!r}. {suggest(name, classes)}")
        if name in passed and config is not None:
            raise InputError(
                f"{name} is both passed in ready-made and given a quantization config. Drop one of the two."
            )
    assigned = {name: config for name, config in named.items() if isinstance(config, BaseConfig)}
    if default is not None:
        assigned |= {n: default for n, kind in classes.items() if _is_default(n, kind) and n not in (*named, *passed)}
    if not assigned and not any(config is not None for config in named.values()):
        raise InputError(f"The quantization config applies to no component. Name one of {', '.join(classes)}.")
    return assigned


def explain_dense(settings: Any, models: Mapping[str, Any], skipped: Mapping[str, str]) -> None:
    """Tell of each component that stays dense where the user may have expected otherwise, now and in `report()`."""
    named, default = named_and_default(settings)
    has_denoiser = any(name in models and is_denoiser(name, type(models[name])) for name in named if named[name])
    for name, model in models.items():
        if name in named or config_of(model) is not None:
            continue
        is_large = sum(parameter.nbytes for parameter in model.parameters()) >= _LARGE_COMPONENT
        if name in skipped:
            note = f"it has nothing to quantize: {skipped[name]}"
        elif default is not None and _is_default(name, type(model)):
            note = "it was passed in ready-made"
        elif default is not None and is_large:
            note = "it is no denoiser or text encoder, and the settings do not name it"
        elif has_denoiser and is_denoiser(name, type(model)):
            note = "the settings name only the pipeline's other denoiser"
        else:
            continue
        model._omni_quant_note = note
        remedy = f'Give it a config of its own, or set "{name}" to None if that is what you want.'
        warnings.warn(printable(f"{name} stays unquantized: {note}. {remedy}"), stacklevel=2)


def as_saved(model_class: type, place: Place) -> tuple[Blueprint, BaseConfig | None]:
    """A component that no setting applies to, with no weights: dense, or quantized before it was saved."""
    blueprint, weights = build(model_class, place)
    saved = getattr(blueprint.model.config, "quantization_config", None) or {}
    kind = CONFIGS.get(saved.get("quant_method", ""))
    config = None if kind is None else kind.from_dict(saved)
    if config is not None and config.plan is not None:
        restore_plan(blueprint, config.plan)
    else:
        apply_plan(blueprint, Plan())
    if blueprint.ties:
        markers = {unwrapped(f"{name}.weight") for name in packed_layers(blueprint.model)}  # Empty, and never tied.
        names = (name for name in weights.tensor_names() if unwrapped(name) not in markers)
        blueprint.untie_stored([name.replace(".qweight", ".weight") for name in names])
    return blueprint, config


def plan_loads(
    settings: Any,
    configs: Mapping[str, BaseConfig],
    classes: Mapping[str, type],
    places: Mapping[str, Place],
    pipeline: str,
    limits: Callable[[], Limits],
) -> tuple[dict[str, Load], dict[str, str]]:
    """Build and plan each component, so that every mistake that configs and headers can show precedes any long read.

    Also gives the components that a default covers but that have nothing to quantize, each with the reason.
    """
    built = {name: build(classes[name], places[name], config) for name, config in configs.items()}
    narrowed = share_out_patterns(configs, {name: blueprint for name, (blueprint, _) in built.items()})
    autos = {name: (config, built[name][0]) for name, config in narrowed.items() if isinstance(config, AutoConfig)}
    loads: dict[str, Load] = {}
    skipped = {}
    for name in sorted(configs, key=autos.__contains__):
        if name == next(iter(autos), None):  # The sizes of the others are known by now.
            others = {
                other: as_saved(classes[other], places[other])[0].model for other in places if other not in configs
            }
            narrowed |= choose(autos, others | {other: load.blueprint.model for other, load in loads.items()}, limits())
        try:
            loads[name] = Load(narrowed[name], *built[name], pipeline)
        except NothingToQuantizeError as error:
            skipped[name] = error.reasons
            if name in named_and_default(settings)[0] or len(skipped) == len(configs):
                raise
    return loads, skipped


def share_out_patterns(configs: Mapping[str, BaseConfig], blueprints: Mapping[str, Blueprint]) -> dict[str, BaseConfig]:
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
