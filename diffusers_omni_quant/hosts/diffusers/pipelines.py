"""Loads a pipeline's quantized components first, and passes them in: diffusers then downloads nothing of theirs."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import diffusers
import torch
from accelerate import dispatch_model
from accelerate.hooks import remove_hook_from_module

from ...common.errors import InputError
from ...common.private import private
from ...loading.load import Load
from ...loading.opening import hub_arguments, hub_options
from ...pipeline import placing
from ...pipeline.components import Place, as_saved, assign, explain_dense, is_ours, model_classes, plan_loads
from ...placement import Footprint, Placement, Settings, footprint_of, is_movable, limits_for
from ...planning.blueprint import Blueprint
from ...planning.configs import BaseConfig
from ...planning.patterns import suggest
from ...weights.sources.stores import Repository
from ..building import requesting
from ..models import models_of

_PASSED_ON = ("use_safetensors", "low_cpu_mem_usage", "offload_folder")


def component_places(location: Any, names: Collection[str], kwargs: Mapping[str, Any]) -> dict[str, Place]:
    variants = _variants(location, names, kwargs)
    shared = {**hub_arguments(kwargs), **{key: kwargs[key] for key in _PASSED_ON if key in kwargs}}
    own = {name: {"subfolder": name, "dtype": _dtype_of(name, kwargs), "variant": variants.get(name)} for name in names}
    return {name: Place(os.fspath(location), shared | own[name]) for name in names}


def pipeline_name(pipeline_class: type, index: Mapping[str, Any]) -> str:
    return str(index.get("_class_name")) if pipeline_class is diffusers.DiffusionPipeline else pipeline_class.__name__


def foresee(
    loads: Mapping[str, Load], classes: Mapping[str, type], places: Mapping[str, Place]
) -> dict[str, tuple[Blueprint, BaseConfig | None]]:
    """Each component as it will be once it is loaded, with no weights."""
    return {
        name: (loads[name].blueprint, loads[name].config) if name in loads else as_saved(classes[name], place)
        for name, place in places.items()
    }


def footprints_of(foreseen: Mapping[str, tuple[Blueprint, Any]], loads: Collection[str]) -> dict[str, Footprint]:
    """What is loaded as it was saved is mapped from its files."""
    footprints = {}
    for name, (blueprint, _) in foreseen.items():
        with blueprint.tied() as model:
            footprints[name] = footprint_of(name, model, will_be_mapped=name not in loads)
    return footprints


def _checked_device_map(device_map: Any, models: Collection[str]) -> Any:
    if isinstance(device_map, Mapping):
        if unknown := device_map.keys() - models:
            raise InputError(
                f"device_map names {min(unknown)!r}, which is no model here. {suggest(min(unknown), models)}"
            )
    elif device_map not in (None, "auto"):  # diffusers would refuse an unknown one only after the long load.
        known = private("diffusers.pipelines.pipeline_utils", "SUPPORTED_DEVICE_MAP", "an early check of device_map")
        if known and device_map not in known:
            raise InputError(f"Unknown device_map {device_map!r}. {suggest(str(device_map), ['auto', *known])}")
    return device_map


def _load_component(
    name: str, model_class: Any, place: Place, planned: Load | None, placement: Placement | None, device: Any
) -> Any:
    options = place.kwargs | {"device_map": device} | ({"quantization_config": planned.config} if planned else {})
    model_class = type(planned.blueprint.model) if planned else model_class
    with requesting(load=planned, watch=placement and functools.partial(placement.while_loading, name)):
        model = model_class.from_pretrained(place.location, **options)
    if placement is not None and is_movable(model):
        placement.add(name, model)
    return model


def load(original: Callable[..., Any], pipeline_class: Any, location: Any, settings: Any, /, **kwargs: Any) -> Any:
    """`settings` may be None or another library's, if `device_map` is "auto"."""
    index = pipeline_class.load_config(location, **hub_arguments(kwargs))
    if pipeline_class is diffusers.DiffusionPipeline and not kwargs.get("load_connected_pipeline"):
        # The base class ignores an optional component that is passed in, as Wan's transformers are, and loads its own.
        pipeline_class = getattr(diffusers, str(index.get("_class_name")), pipeline_class)
    classes, ours = model_classes(index), is_ours(settings)
    configs = assign(settings, classes, passed=kwargs) if ours else {}
    foreign = {name: c for name, c in (getattr(settings, "quant_mapping", None) or {}).items() if name not in configs}
    device_map, max_memory = _checked_device_map(kwargs.get("device_map"), classes), kwargs.get("max_memory")
    passed = {name: part for name, part in kwargs.items() if name in index and isinstance(part, torch.nn.Module)}
    limits = functools.cache(lambda: limits_for(passed, max_memory))
    every_place = component_places(location, classes, kwargs)
    is_theirs = settings is not None and not ours
    places = {n: place for n, place in every_place.items() if not (n in kwargs or n in foreign or is_theirs)}
    loads, skipped = plan_loads(settings, configs, classes, places, pipeline_name(pipeline_class, index), limits)

    placement = None
    if device_map == "auto" and limits().card is not None and not is_theirs:
        footprints = footprints_of(foresee(loads, classes, places), loads)
        footprints |= {name: footprint_of(name, model) for name, model in passed.items() if is_movable(model)}
        placement = Placement(footprints, Settings(max_memory, kwargs.get("offload_folder")), limits())
    # "balanced" is planned by diffusers on the models that it is given, and so on their quantized sizes.
    target = device_map if isinstance(device_map, str) and device_map not in ("balanced", "auto") else None
    loaded = {
        name: _load_component(name, classes[name], places[name], loads.get(name), placement, target)
        for name in (loads if placement is None else places)
    }
    # diffusers would find the variant nowhere, and raise.
    if not any(place.kwargs["variant"] for name, place in every_place.items() if name not in loaded):
        kwargs.pop("variant", None)
    if isinstance(device_map, Mapping) or device_map == "auto":
        kwargs |= {"device_map": None, "max_memory": None}

    remaining = (
        settings if is_theirs else diffusers.PipelineQuantizationConfig(quant_mapping=foreign) if foreign else None
    )
    pipeline = original(pipeline_class, location, quantization_config=remaining, **loaded, **kwargs)
    for name in loads:
        if getattr(pipeline, name, loaded[name]) is not loaded[name]:
            raise InputError(
                f"{type(pipeline).__name__} did not take the quantized {name}. "
                "Call from_pretrained on that class itself, not on DiffusionPipeline."
            )
    if ours:
        explain_dense(settings, models_of(pipeline), skipped)
        settings.config_mapping.update({name: configs[name] for name in loads})
        pipeline.quantization_config = settings

    if device_map == "auto":
        placing.finish(pipeline, Settings(max_memory, kwargs.get("offload_folder")), placement)
    elif isinstance(device_map, Mapping):
        pipeline.hf_device_map = {name: device_map.get(name, "cpu") for name in classes}
        _place(pipeline, pipeline.hf_device_map)
    elif device_map == "balanced" and pipeline.hf_device_map:
        _place(pipeline, {name: pipeline.hf_device_map.get(name, "cpu") for name in loaded})
    return pipeline


def _dtype_of(name: str, kwargs: Mapping[str, Any]) -> torch.dtype | None:
    dtype = kwargs.get("dtype") or kwargs.get("torch_dtype")
    return dtype.get(name, dtype.get("default", torch.float32)) if isinstance(dtype, Mapping) else dtype


def _variants(location: Any, models: Collection[str], kwargs: Mapping[str, Any]) -> dict[str, str]:
    """A pipeline's variant applies to the components that have one."""
    if (variant := kwargs.get("variant")) is None:
        return {}
    if Path(location).is_dir():
        files = [path.relative_to(location).as_posix() for path in Path(location).glob("*/*")]
    else:
        files = Repository(location, kwargs.get("revision"), hub_options(kwargs)).files
    holders = {name.partition("/")[0] for name in files if re.search(rf"\.{re.escape(variant)}[.-]", name)}
    if holders.isdisjoint(models):
        raise InputError(f"No model of {location} has files of the variant {variant!r}.")
    return {name: variant for name in models if name in holders}


def _place(pipeline: Any, devices: Mapping[str, Any]) -> None:
    """Hook each model so that its inputs follow it. One on "cpu" is streamed to the GPU, if there is one."""
    for name, device in devices.items():
        if (model := getattr(pipeline, name, None)) is not None:
            remove_hook_from_module(model, recurse=True)
            streamed = str(device) == "cpu" and torch.cuda.is_available()
            offload = {"state_dict": model.state_dict(), "main_device": 0} if streamed else {}
            dispatch_model(
                model, {"": device}, force_hooks=True, skip_keys=getattr(model, "_skip_keys", None), **offload
            )
