"""A pipeline's `from_pretrained` and a modular one's `load_components`, where they concern this package.

The planned models are loaded first and passed in, so diffusers downloads nothing of theirs.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

import diffusers
import torch
from accelerate import dispatch_model
from accelerate.hooks import remove_hook_from_module

from ..common.errors import InputError
from ..common.private import private
from ..fusion import FUSIONS
from ..fusion.vae import VAES, is_known_unet
from ..hosts.building import requesting
from ..hosts.models import models_of
from ..hosts.saving import with_own_folder
from ..hosts.wrapping import wrap
from ..loading.opening import hub_arguments
from ..loading.progress import load_each, without_other_bars
from ..loading.warming import Warming
from ..placement import Placement, Settings, is_movable
from ..planning.configs import AutoConfig, BaseConfig
from ..planning.patterns import suggest
from ..planning.spec import is_ours, pipeline_config
from . import placing
from .assigning import is_default, named_and_default
from .automatic import best_dtype
from .index import Index, Saved, modular_index, standard_index
from .plan import PipelinePlan
from .vaes import fuse_vaes

_PLACEMENT_ARGUMENTS = ("device_map", "max_memory", "offload_folder")
# Any other argument, such as `attn_implementation`, changes how a model is built, so the planned one cannot serve.
_PLAIN_OPTIONS = {
    *("subfolder", "variant", "revision", "use_safetensors", "low_cpu_mem_usage", "dtype", *_PLACEMENT_ARGUMENTS),
    *("token", "cache_dir", "local_files_only", "force_download", "proxies"),
}

_is_own_load = ContextVar("is_own_load", default=False)


@contextlib.contextmanager
def own_loads() -> Iterator[None]:
    """Meanwhile a pipeline is planned even with no settings, since it may have files that only this package reads."""
    token = _is_own_load.set(True)
    try:
        yield
    finally:
        _is_own_load.reset(token)


def _load_model(plan: PipelinePlan, name: str, placement: Placement | None) -> Any:
    source, planned = plan.saved[name], plan.quantized.get(name)
    load = planned.load if planned and source.options.keys() <= _PLAIN_OPTIONS else None
    options = dict(source.options)
    if planned and planned.load:  # A saved config may name a file that the folder was made from.
        options["quantization_config"] = planned.load.request if planned.was_saved and not load else planned.config
    kind: Any = type(planned.blueprint.model) if planned else source.model_class
    loader = source.loader or kind.from_pretrained
    watch = placement and functools.partial(placement.while_loading, name)
    with requesting(load=load, pipeline=plan.index.pipeline, watch=watch):
        model = loader(pretrained_model_name_or_path=source.location, **options)
    if planned and planned.is_plain:
        model.dequantize()  # Takes our config off it.
    if placement is not None and is_movable(model):
        placement.add(name, model)
    return model


def _load_models(plan: PipelinePlan, is_placed: bool) -> tuple[dict[str, Any], Placement | None]:
    """Those that are quantized, or all of them if each is to be placed as it loads."""
    placement = None
    if is_placed and plan.limits.card:
        placement = Placement(plan.footprints_within(plan.limits), plan.placement, plan.limits)
    sizes = {name: plan.size_of(name) for name in (plan.quantized if placement is None else plan.saved)}
    warming = _warming(plan, sizes)
    with requesting(warming=warming):
        models = load_each(sizes, lambda name: _load_model(plan, name, placement))
    warming.wait()
    return models, placement


def _warming(plan: PipelinePlan, names: Iterable[str]) -> Warming:
    """One for all, so that the last model's kernels compile while the first one loads."""
    models = {blueprint.model: config for blueprint, config in map(plan.foresee, names) if config is not None}
    fused = [model for model, config in models.items() if config.fused]
    blocks = [module for model in fused for module in model.modules() if type(module).__name__ in FUSIONS]
    vaes = (name for name, source in plan.saved.items() if fused and source.model_class.__name__ in VAES)
    decoders = [plan.foresee(name)[0].model.get_submodule("decoder") for name in vaes]
    return Warming(models, blocks, [*filter(is_known_unet, fused), *decoders])


def _from_pretrained(original: Callable[..., Any], cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    settings, device_map = kwargs.get("quantization_config"), kwargs.get("device_map")
    if isinstance(settings, BaseConfig):
        raise InputError("A pipeline takes pipeline_config(config), or a PipelineQuantizationConfig that holds it.")
    if not (is_ours(settings) or device_map == "auto" or _is_own_load.get()):
        pipeline = original(cls, *args, **kwargs)
        fuse_vaes(pipeline)  # Its denoiser may have been saved quantized, or passed in.
        return pipeline
    (location,) = args or [kwargs.pop("pretrained_model_name_or_path")]
    entries = cls.load_config(location, **hub_arguments(kwargs))
    name = str(entries.get("_class_name")) if cls is diffusers.DiffusionPipeline else cls.__name__
    if cls is diffusers.DiffusionPipeline and not kwargs.get("load_connected_pipeline"):
        # The base class ignores an optional component that is passed in, as Wan's transformers are, and loads its own.
        cls = getattr(diffusers, name, cls)
    kwargs |= _default_dtype(settings, kwargs, standard_index(name, entries, location, {}))
    index = standard_index(name, entries, location, kwargs)
    _check_device_map(device_map, index.classes)
    saved = {name: source for name, source in index.sources.items() if isinstance(source, Saved)}
    # "balanced" is planned by diffusers on the models that it is given, and so on their quantized sizes.
    for source in saved.values() if isinstance(device_map, str) and device_map not in ("balanced", "auto") else ():
        source.options["device_map"] = device_map
    foreign = _foreign(getattr(settings, "quant_mapping", None) or {})
    is_theirs = settings is not None and not is_ours(settings)
    limits = Settings(kwargs.get("max_memory"), kwargs.get("offload_folder"))
    plan = PipelinePlan(index, settings, () if is_theirs else saved.keys() - foreign.keys(), limits)
    loaded, placement = _load_models(plan, device_map == "auto" and not is_theirs)

    if not any(source.options["variant"] for name, source in saved.items() if name not in loaded):
        kwargs.pop("variant", None)  # diffusers would find it nowhere, and raise.
    if isinstance(device_map, Mapping) or device_map == "auto":
        kwargs |= {"device_map": None, "max_memory": None}
    if not is_theirs:
        kwargs["quantization_config"] = diffusers.PipelineQuantizationConfig(quant_mapping=foreign) if foreign else None
    has_large_ones_left = any(is_default(name, saved[name].model_class) for name in saved.keys() - loaded.keys())
    with contextlib.nullcontext() if has_large_ones_left else without_other_bars():
        pipeline = original(cls, location, **loaded, **kwargs)
    for name in plan.quantized:
        if getattr(pipeline, name, loaded[name]) is not loaded[name]:
            raise InputError(
                f"{type(pipeline).__name__} did not take the quantized {name}. "
                "Call from_pretrained on that class itself, not on DiffusionPipeline."
            )
    plan.explain_dense(models_of(pipeline))
    fuse_vaes(pipeline, settings)
    if settings is not None and not is_theirs:
        settings.config_mapping.update({name: plan.requests[name] for name in plan.quantized})
        pipeline.quantization_config = settings

    if device_map == "auto":
        placing.finish(pipeline, plan.placement, placement)
    elif isinstance(device_map, Mapping):
        pipeline.hf_device_map = {name: device_map.get(name, "cpu") for name in index.classes}
        _dispatch(pipeline, pipeline.hf_device_map)
    elif device_map == "balanced" and pipeline.hf_device_map:
        _dispatch(pipeline, {name: pipeline.hf_device_map.get(name, "cpu") for name in loaded})
    return pipeline


def _default_dtype(settings: Any, kwargs: Mapping[str, Any], index: Index) -> dict[str, torch.dtype]:
    """diffusers' own default is float32, which nobody means who asks for "auto"."""
    if not is_ours(settings) or kwargs.get("dtype") or kwargs.get("torch_dtype"):
        return {}
    named, default = named_and_default(settings)
    is_auto = any(isinstance(config, AutoConfig) for config in (default, *named.values()))
    return {"dtype": best_dtype(index.classes.values())} if is_auto else {}


def _foreign(configs: Mapping[str, Any]) -> dict[str, Any]:
    return {name: config for name, config in configs.items() if not isinstance(config, BaseConfig | None)}


def _check_device_map(device_map: Any, models: Collection[str]) -> None:
    if isinstance(device_map, Mapping):
        if unknown := device_map.keys() - models:
            raise InputError(
                f"device_map names {min(unknown)!r}, which is no model here. {suggest(min(unknown), models)}"
            )
    elif device_map not in (None, "auto"):  # diffusers would refuse an unknown one only after the long load.
        known = private("diffusers.pipelines.pipeline_utils", "SUPPORTED_DEVICE_MAP", "an early check of device_map")
        if known and device_map not in known:
            raise InputError(f"Unknown device_map {device_map!r}. {suggest(str(device_map), ['auto', *known])}")


def _dispatch(pipeline: Any, devices: Mapping[str, Any]) -> None:
    """Hook each model so that its inputs follow it. One on "cpu" is streamed to the GPU, if there is one."""
    for name, device in devices.items():
        if (model := getattr(pipeline, name, None)) is not None:
            remove_hook_from_module(model, recurse=True)
            streamed = str(device) == "cpu" and torch.cuda.is_available()
            offload = {"state_dict": model.state_dict(), "main_device": 0} if streamed else {}
            dispatch_model(
                model, {"": device}, force_hooks=True, skip_keys=getattr(model, "_skip_keys", None), **offload
            )


def _concerns_us(kwargs: Mapping[str, Any]) -> bool:
    settings = kwargs.get("quantization_config")
    named = settings.values() if isinstance(settings, Mapping) else [settings]
    is_set = is_ours(settings) or any(isinstance(config, BaseConfig) for config in named)
    return is_set or kwargs.get("device_map") == "auto" or _is_own_load.get()


def _keep_for_load_components(original: Callable[..., Any], cls: type, /, *args: Any, **kwargs: Any) -> Any:
    """A modular pipeline's `from_pretrained` loads no model, and would drop these arguments."""
    kept = ("quantization_config", "dtype", "torch_dtype", *_PLACEMENT_ARGUMENTS) if _concerns_us(kwargs) else ()
    pending = {key: kwargs.pop(key) for key in kept if key in kwargs}
    pending |= {key: kwargs[key] for key in ("cache_dir", "local_files_only") if key in kwargs} if pending else {}
    pipeline = original(cls, *args, **kwargs)
    if pending:
        pipeline._pending_arguments = pending
    return pipeline


def _load_components(
    original: Callable[..., Any], pipeline: Any, /, names: Any = None, workflow: str | None = None, **kwargs: Any
) -> None:
    """diffusers alone would ignore a misspelt component, and only log a failed one."""
    kwargs = vars(pipeline).get("_pending_arguments", {}) | kwargs
    only = {} if workflow is None else {"workflow": workflow}
    if not _concerns_us(kwargs) or (names is not None and only):  # It refuses the two together.
        original(pipeline, names, **only, **kwargs)
        return fuse_vaes(pipeline)
    settings, is_auto = kwargs.pop("quantization_config", None), kwargs.get("device_map") == "auto"
    _, *limits = (kwargs.pop(key, None) if is_auto else None for key in _PLACEMENT_ARGUMENTS)
    foreign = _foreign(settings if isinstance(settings, Mapping) else getattr(settings, "quant_mapping", None) or {})
    if isinstance(settings, Mapping) and len(foreign) < len(settings):
        settings = pipeline_config({k: config for k, config in settings.items() if k != "default" or k not in foreign})
    elif isinstance(settings, BaseConfig):
        settings = pipeline_config(settings)
    names = [names] if isinstance(names, str) else names
    kwargs |= _default_dtype(settings, kwargs, modular_index(pipeline, {}))
    index = modular_index(pipeline, kwargs, again=names or ())
    wanted = {name for name, source in index.sources.items() if isinstance(source, Saved)} - foreign.keys()
    if workflow is not None:
        wanted &= {spec.name for spec in pipeline.blocks.get_workflow(workflow).expected_components}
    plan = PipelinePlan(index, settings, wanted if names is None else wanted & set(names), Settings(*limits))
    loaded, placement = _load_models(plan, is_auto and "default" not in foreign)
    pipeline.register_components(**loaded)
    rest = names and [name for name in names if name not in loaded]
    original(pipeline, rest, **only, quantization_config=foreign, **kwargs)
    plan.explain_dense({name: model for name, model in models_of(pipeline).items() if name not in plan.loaded})
    fuse_vaes(pipeline, settings)
    if is_auto:
        placing.finish(pipeline, plan.placement, placement)


def install() -> None:
    wrap(diffusers.DiffusionPipeline, "from_pretrained", _from_pretrained)
    modular_pipeline = private(diffusers, "ModularPipeline", "modular pipelines")
    wrap(modular_pipeline, "from_pretrained", _keep_for_load_components)
    wrap(modular_pipeline, "_load_pipeline_config", with_own_folder, "saved modular pipelines that have moved")
    wrap(modular_pipeline, "load_components", _load_components)
