"""Loads a pipeline's quantized components first, and passes them in: diffusers then downloads nothing of theirs."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import diffusers
import torch
from accelerate import dispatch_model
from accelerate.hooks import remove_hook_from_module

from ...errors import InputError
from ...loading.opening import hub_arguments, hub_options
from ...planning.patterns import suggest
from ...private import private
from ...sources.stores import Repository
from ..building import requesting
from ..components import Place, assign, explain_dense, model_classes, plan_loads
from ..models import models_of

_PASSED_ON = ("use_safetensors", "low_cpu_mem_usage", "offload_folder")


def component_places(location: Any, names: Collection[str], kwargs: Mapping[str, Any]) -> dict[str, Place]:
    variants = _variants(location, names, kwargs)
    shared = {**hub_arguments(kwargs), **{key: kwargs[key] for key in _PASSED_ON if key in kwargs}}
    own = {name: {"subfolder": name, "dtype": _dtype_of(name, kwargs), "variant": variants.get(name)} for name in names}
    return {name: Place(os.fspath(location), shared | own[name]) for name in names}


def pipeline_name(pipeline_class: type, index: Mapping[str, Any]) -> str:
    return str(index.get("_class_name")) if pipeline_class is diffusers.DiffusionPipeline else pipeline_class.__name__


def load(original: Callable[..., Any], pipeline_class: Any, location: Any, settings: Any, /, **kwargs: Any) -> Any:
    index = pipeline_class.load_config(location, **hub_arguments(kwargs))
    if pipeline_class is diffusers.DiffusionPipeline and not kwargs.get("load_connected_pipeline"):
        # The base class ignores an optional component that is passed in, as Wan's transformers are, and loads its own.
        pipeline_class = getattr(diffusers, str(index.get("_class_name")), pipeline_class)
    classes, name_of_pipeline = model_classes(index), pipeline_name(pipeline_class, index)
    configs = assign(settings, classes, passed=kwargs)
    device_map = kwargs.get("device_map")
    if isinstance(device_map, Mapping):
        kwargs["device_map"] = None
        if unknown := device_map.keys() - classes.keys():
            raise InputError(
                f"device_map names {min(unknown)!r}, which is no model here. {suggest(min(unknown), classes)}"
            )
    elif device_map is not None:  # diffusers would refuse an unknown one only after the long load.
        known = private("diffusers.pipelines.pipeline_utils", "SUPPORTED_DEVICE_MAP", "an early check of device_map")
        if known and device_map not in known:
            raise InputError(f"Unknown device_map {device_map!r}. {suggest(str(device_map), known)}")
    places = component_places(location, classes, kwargs)
    loads, skipped = plan_loads(settings, configs, classes, places, name_of_pipeline)

    # "balanced" is planned by diffusers on the models that it is given, and so on their quantized sizes.
    target = device_map if isinstance(device_map, str) and device_map != "balanced" else None
    loaded = {}
    for name, planned in loads.items():
        with requesting(load=planned):
            options = places[name].kwargs | {"device_map": target, "quantization_config": planned.config}
            loaded[name] = type(planned.blueprint.model).from_pretrained(places[name].location, **options)  # type: ignore[attr-defined]
    # diffusers would find the variant nowhere, and raise.
    if not any(place.kwargs["variant"] for name, place in places.items() if name not in loaded):
        kwargs.pop("variant", None)

    foreign = {name: config for name, config in (settings.quant_mapping or {}).items() if name not in configs}
    remaining = diffusers.PipelineQuantizationConfig(quant_mapping=foreign) if foreign else None
    pipeline = original(pipeline_class, location, quantization_config=remaining, **loaded, **kwargs)
    for name, model in loaded.items():
        if getattr(pipeline, name, model) is not model:
            raise InputError(
                f"{type(pipeline).__name__} did not take the quantized {name}. "
                "Call from_pretrained on that class itself, not on DiffusionPipeline."
            )
    explain_dense(settings, models_of(pipeline), skipped)
    settings.config_mapping.update({name: configs[name] for name in loaded})
    pipeline.quantization_config = settings

    if isinstance(device_map, Mapping):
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
