"""Registers the backends, and wraps the hosts' methods.

Each wrapper passes a call that involves none of our configs or layers through untouched.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import Any

import diffusers
import transformers
from diffusers.quantizers import auto as diffusers_registry
from transformers.quantizers import auto as transformers_registry

from ..common.errors import InputError
from ..common.private import private
from ..pipeline import placing
from ..pipeline.components import is_ours
from ..planning.configs import CONFIGS, BaseConfig
from . import calls, compiling, config_files, lora, saving
from .diffusers import flux_lora, modular, pipelines, pruning, single_file
from .diffusers import models as diffusers_models
from .diffusers.quantizer import OmniDiffusersQuantizer
from .models import quantized_models
from .transformers import models as transformers_models
from .transformers.quantizer import OmniTransformersQuantizer
from .wrapping import wrap

_PLACEMENT_ARGUMENTS = ["device_map", "max_memory", "offload_folder"]


def _loading_with(load: Callable[..., Any]) -> Callable[..., Any]:
    def from_pretrained(original: Callable[..., Any], cls: type, /, *args: Any, **kwargs: Any) -> Any:
        if not _is_model_config(kwargs.get("quantization_config")):
            return original(cls, *args, **kwargs)
        (location,) = args or [kwargs.pop("pretrained_model_name_or_path")]
        return load(original, cls, location, kwargs.pop("quantization_config"), **kwargs)

    return from_pretrained


def _is_model_config(config: Any) -> bool:
    if is_ours(config):
        raise InputError("A single model takes FP8Config, INT8Config or GGUFConfig; this config is a whole pipeline's.")
    return isinstance(config, BaseConfig)


def _is_pipeline_config(config: Any) -> bool:
    if isinstance(config, BaseConfig):
        raise InputError("A pipeline takes pipeline_config(config), or a PipelineQuantizationConfig that holds it.")
    return is_ours(config)


def _load_pipeline(original: Callable[..., Any], cls: type, /, *args: Any, **kwargs: Any) -> Any:
    if not (_is_pipeline_config(kwargs.get("quantization_config")) or kwargs.get("device_map") == "auto"):
        return original(cls, *args, **kwargs)
    (location,) = args or [kwargs.pop("pretrained_model_name_or_path")]
    return pipelines.load(original, cls, location, kwargs.pop("quantization_config", None), **kwargs)


def _from_single_file(original: Callable[..., Any], cls: type, /, *args: Any, **kwargs: Any) -> Any:
    config: Any = kwargs.get("quantization_config")
    if not (isinstance(config, BaseConfig) or is_ours(config)):
        return original(cls, *args, **kwargs)
    (file,) = args or [kwargs.pop(key) for key in list(kwargs) if key.startswith("pretrained_model_link_or_path")]
    if issubclass(cls, diffusers.DiffusionPipeline):
        raise single_file.pipeline_refusal(cls, file)
    _is_model_config(kwargs.pop("quantization_config"))
    return single_file.load_model(cls, file, config, **kwargs)


def _load_components(original: Callable[..., Any], pipeline: Any, /, *args: Any, **kwargs: Any) -> Any:
    kwargs = vars(pipeline).get("_pending_arguments", {}) | kwargs
    is_auto, max_memory = kwargs.get("device_map") == "auto", kwargs.get("max_memory")
    folder = {key: kwargs.pop(key, None) for key in _PLACEMENT_ARGUMENTS if is_auto}.get("offload_folder")
    if modular.concerns_us(kwargs.get("quantization_config")):
        kwargs |= zip(("names", "workflow"), args, strict=False)
        modular.load_components(original, pipeline, kwargs.pop("quantization_config"), max_memory, **kwargs)
    else:
        original(pipeline, *args, **kwargs)
    if is_auto:
        placing.fit(pipeline, max_memory, folder)


def _keep_for_load_components(original: Callable[..., Any], cls: type, /, *args: Any, **kwargs: Any) -> Any:
    kept = ["quantization_config"] if modular.concerns_us(kwargs.get("quantization_config")) else []
    kept += _PLACEMENT_ARGUMENTS if kwargs.get("device_map") == "auto" else []
    pending = {key: kwargs.pop(key) for key in kept if key in kwargs}
    pipeline = original(cls, *args, **kwargs)
    if pending:
        pipeline._pending_arguments = pending
    return pipeline


def _compile_repeated_blocks(original: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> None:
    original(model, *args, **kwargs)
    if quantized_models(model):
        compiling.allow_a_graph_per_kind(model)


def _enable_parallelism(original: Callable[..., Any], model: Any, /, *, config: Any, **kwargs: Any) -> Any:
    # diffusers 0.40 does not check, and would fail partway through sharding.
    splits_weights = isinstance(config, diffusers.TensorParallelConfig) or getattr(
        config, "tensor_parallel_config", None
    )
    if splits_weights and quantized_models(model):
        raise InputError(
            f"{type(model).__name__} is quantized, and diffusers' tensor parallelism cannot split packed weights. "
            "Use ContextParallelConfig for speed, or FSDP2's fully_shard for memory."
        )
    return original(model, config=config, **kwargs)


def install() -> None:
    """What has to be in place before a load, and so at import."""
    for registry, quantizer in (
        (diffusers_registry, OmniDiffusersQuantizer),
        (transformers_registry, OmniTransformersQuantizer),
    ):
        registry.AUTO_QUANTIZER_MAPPING.update(dict.fromkeys(CONFIGS, quantizer))
        registry.AUTO_QUANTIZATION_CONFIG_MAPPING.update(CONFIGS)

    config_files.install()
    wrap(diffusers.ModelMixin, "from_pretrained", _loading_with(diffusers_models.load))
    wrap(transformers.PreTrainedModel, "from_pretrained", _loading_with(transformers_models.load))
    wrap(diffusers.DiffusionPipeline, "from_pretrained", _load_pipeline)
    for mixin in ("FromOriginalModelMixin", "FromSingleFileMixin"):
        wrap(private("diffusers.loaders", mixin, "from_single_file"), "from_single_file", _from_single_file)
    modular_pipeline = private(diffusers, "ModularPipeline", "modular pipelines")
    wrap(modular_pipeline, "from_pretrained", _keep_for_load_components)
    wrap(modular_pipeline, "load_components", _load_components)
    pruning.install()


@functools.cache
def install_for_models() -> None:
    """What only a quantized model needs, and so can wait for the first one."""
    wrap(diffusers.ModelMixin, "compile_repeated_blocks", _compile_repeated_blocks)
    wrap(diffusers.ModelMixin, "enable_parallelism", _enable_parallelism)
    saving.install()
    lora.install()
    flux_lora.install()
    for owner in (diffusers.ModelMixin, transformers.PreTrainedModel):
        wrap(owner, "num_parameters", calls.num_parameters)
    for name in (name for name in dir(diffusers) if re.search("ControlNet.*(Model|Adapter)|UNetMotionModel", name)):
        for method in vars(getattr(diffusers, name)).keys() & {"from_transformer", "from_unet", "from_unet2d"}:
            wrap(getattr(diffusers, name), method, calls.from_model)
