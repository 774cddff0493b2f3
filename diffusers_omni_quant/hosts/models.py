"""Finds the models of a pipeline, and what has been done to them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from diffusers.configuration_utils import FrozenDict
from torch import nn

from ..common.errors import InputError
from ..common.forwards import diffusers_hooks
from ..common.private import private
from ..planning.configs import BaseConfig


def is_pipeline(candidate: Any) -> bool:
    return not isinstance(candidate, nn.Module) and hasattr(type(candidate), "components")


def is_modular(pipeline: Any) -> bool:
    """Without an import of diffusers' modular pipelines, which is slow."""
    return any(base.__name__ == "ModularPipeline" for base in type(pipeline).__mro__)


def components_of(pipeline: Any) -> dict[str, Any]:
    """Not by `components`, which raises for a pipeline that has an argument it did not register."""
    return {name: part for name, part in vars(pipeline).items() if name in pipeline.config}


def set_config(owner: Any, config: Mapping[str, Any]) -> None:
    """diffusers can add to a config, and has no way to take a key out of one."""
    if private(owner, "_internal_dict", "taking keys out of configs") is not None:
        vars(owner)["_internal_dict"] = FrozenDict(config)


def drop_from_config(owner: Any, key: str) -> None:
    set_config(owner, {each: value for each, value in owner.config.items() if each != key})


def models_of(pipeline_or_model: Any) -> dict[str, Any]:
    """By component name, or as "model", and without the wrapper that `torch.compile` adds."""
    is_model = isinstance(pipeline_or_model, nn.Module)
    parts = {"model": pipeline_or_model} if is_model else components_of(pipeline_or_model)
    return {name: getattr(part, "_orig_mod", part) for name, part in parts.items() if isinstance(part, nn.Module)}


def config_of(model: Any) -> Any:
    """The quantization config that a model was loaded with, ours or another library's."""
    return getattr(getattr(model, "hf_quantizer", None), "quantization_config", None)


def quantized_models(pipeline_or_model: Any) -> dict[str, Any]:
    return {
        name: model for name, model in models_of(pipeline_or_model).items() if isinstance(config_of(model), BaseConfig)
    }


def offload_groups(model: nn.Module) -> list[Any]:
    """The groups of weights that diffusers' group offloading moves, if it is on."""
    hooks = (diffusers_hooks(module).get("group_offloading") for module in model.modules())
    return [hook.group for hook in hooks if hook is not None]


def check_loaded(model: nn.Module, label: str) -> None:
    """diffusers leaves what a checkpoint lacks on the meta device. So does offloading, but that has its hooks."""
    empty = next((name for name, parameter in model.named_parameters() if parameter.is_meta), None)
    if empty and not any(hasattr(module, "_hf_hook") for module in model.modules()):
        raise InputError(
            f"{label} was loaded without some of its weights, such as {empty}. If it was published in FP8, as "
            "Ideogram 4 was, only this package reads it: give from_pretrained a quantization_config of this package."
        )


def ignored_tensors(model: nn.Module) -> tuple[str, ...]:
    """Regular expressions for what a checkpoint may hold besides the model's tensors."""
    return tuple(private(model, "_keys_to_ignore_on_load_unexpected", "passing over a file's unused tensors") or ())
