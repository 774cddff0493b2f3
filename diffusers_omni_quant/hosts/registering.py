"""Registers the backends, and wraps the methods that load one model.

Each wrapper passes a call that involves none of our configs or layers through untouched.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import diffusers
import transformers
from transformers.quantizers.auto import register_quantization_config, register_quantizer

from ..common.errors import InputError
from ..common.private import private
from ..planning.configs import CONFIGS, BaseConfig
from ..planning.spec import is_ours
from . import config_files
from .diffusers import models as diffusers_models
from .diffusers import pruning, single_file
from .diffusers.quantizer import OmniDiffusersQuantizer
from .transformers import models as transformers_models
from .transformers.quantizer import OmniTransformersQuantizer
from .wrapping import wrap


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


def _from_single_file(original: Callable[..., Any], cls: type, /, *args: Any, **kwargs: Any) -> Any:
    config: Any = kwargs.get("quantization_config")
    if not (isinstance(config, BaseConfig) or is_ours(config)):
        return original(cls, *args, **kwargs)
    (file,) = args or [kwargs.pop(key) for key in list(kwargs) if key.startswith("pretrained_model_link_or_path")]
    if issubclass(cls, diffusers.DiffusionPipeline):
        raise single_file.pipeline_refusal(cls, file)
    _is_model_config(kwargs.pop("quantization_config"))
    return single_file.load_model(cls, file, config, **kwargs)


def install() -> None:
    # diffusers has no function for it.
    tables = ("AUTO_QUANTIZER_MAPPING", "AUTO_QUANTIZATION_CONFIG_MAPPING")
    quantizers, configs = (private("diffusers.quantizers.auto", name, "loading quantized models") for name in tables)
    for method, config in CONFIGS.items() if quantizers and configs else ():
        quantizers[method], configs[method] = OmniDiffusersQuantizer, config
    for method, config in CONFIGS.items():
        with contextlib.suppress(ValueError):  # A second import finds the name taken.
            register_quantization_config(method)(config)
            register_quantizer(method)(OmniTransformersQuantizer)

    config_files.install()
    wrap(diffusers.ModelMixin, "from_pretrained", _loading_with(diffusers_models.load))
    wrap(transformers.PreTrainedModel, "from_pretrained", _loading_with(transformers_models.load))
    for mixin in ("FromOriginalModelMixin", "FromSingleFileMixin"):
        wrap(private("diffusers.loaders", mixin, "from_single_file"), "from_single_file", _from_single_file)
    pruning.install()
