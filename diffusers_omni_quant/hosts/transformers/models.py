"""Builds and loads transformers models: the text encoders."""

from __future__ import annotations

import contextlib
import copy
import functools
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import GenerationConfig, PreTrainedConfig
from transformers.initialization import no_init_weights
from transformers.utils import CONFIG_NAME, SAFE_WEIGHTS_NAME, WEIGHTS_NAME, cached_file

from ...common.private import private
from ...families import Family, family_named
from ...loading.opening import Weights, hub_arguments
from ...planning.blueprint import Blueprint
from ...planning.configs import BaseConfig
from ...planning.patterns import matches_any
from ...weights.checkpoints.published import is_side_tensor
from ...weights.checkpoints.stored import PLAIN_TYPES, Checkpoint, in_memory
from ...weights.sources import WeightNames
from ..building import class_to_call, current_request, requesting
from ..models import ignored_tensors
from .names import under_model_names

_ALWAYS_LEFT = ("lm_head", "*visual*", "*vision*", "*projector*")
FLOAT32_LISTS = ("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict")


def family_of(model_config: Any) -> Family:
    return family_named([model_config.model_type]) or Family(model_config.model_type, ())


def blueprint_of(model: Any) -> Blueprint:
    text = model.config.get_text_config().to_dict()  # As attributes, settings that vary by layer raise.
    heads = text.get("num_attention_heads") or text.get("num_heads")
    head_size = text.get("head_dim") or text.get("d_kv") or text.get("hidden_size", 2) // (heads or 1)
    settings = {
        "attention.head_count": heads,
        "attention.head_count_kv": text.get("num_key_value_heads"),
        "attention.key_length": None if text.get("per_layer_config") else head_size,
        "rope.freq_base": (text.get("rope_parameters") or {}).get("rope_theta"),
    }
    dtype_plan = private(model, "_get_dtype_plan", "transformers' lists of float32 layers")
    blueprint = Blueprint(
        model,
        family_of(model.config),
        # Heads and projections sit outside the numbered layers.
        lambda name: matches_any(_ALWAYS_LEFT, name) or not re.search(r"\.\d+\.", name),
        model.config.dtype,
        float32_modules=tuple(name for attribute in FLOAT32_LISTS for name in getattr(model, attribute, None) or ()),
        kept_in_float32=tuple(dtype_plan(model.config.dtype)) if dtype_plan else (),
        ties=dict(model.all_tied_weights_keys),
        head_size=head_size,
        ignored=ignored_tensors(model),
        header_settings={key: value for key, value in settings.items() if isinstance(value, int | float)},
    )
    blueprint.with_own_names = functools.partial(under_model_names, model, blueprint.shapes)
    return blueprint


def _config_file(location: Any, kwargs: Mapping[str, Any]) -> Any:
    """transformers 5.17's configs drop `token`, and take their default sizes where there is no file."""
    file = location if Path(location).is_file() else cached_file(location, CONFIG_NAME, **hub_arguments(kwargs))
    if file is None:
        raise OSError(f"{Path(location, kwargs.get('subfolder') or '')} has no {CONFIG_NAME}.")
    return file


def _read_config(model_class: Any, location: Any, kwargs: dict[str, Any]) -> Any:
    """Takes out of `kwargs` those that override the model's config, as `from_pretrained` would."""
    given = kwargs.pop("config", None)
    if isinstance(given, PreTrainedConfig):
        model_config = copy.deepcopy(given)
    else:
        model_config = model_class.config_class.from_pretrained(_config_file(given or location, kwargs))
        for key in (kwargs.keys() & model_config.to_dict().keys()) - {"dtype", "torch_dtype"}:
            setattr(model_config, key, kwargs.pop(key))
    return model_config


def _weights(model_config: Any, location: Any, config: BaseConfig | None, kwargs: Mapping[str, Any]) -> Weights:
    explicit = getattr(model_config, "transformers_weights", "") or ""
    names = WeightNames(explicit.removesuffix(".index.json") or SAFE_WEIGHTS_NAME, WEIGHTS_NAME, prefers_index=False)
    weights = Weights(config, family_of(model_config), location, names, kwargs)
    if config is not None:
        weights.note_saved(vars(model_config).pop("quantization_config", None), config)
    return weights


def _dtype(model_config: Any, weights: Weights, *given: Any) -> torch.dtype:
    if chosen := next((dtype for dtype in (*given, model_config.dtype) if dtype not in (None, "auto")), None):
        return getattr(torch, chosen) if isinstance(chosen, str) else chosen
    stored = (tensor.format for name, tensor in weights.checkpoint.tensors.items() if not is_side_tensor(name))
    return PLAIN_TYPES[next((format for format in stored if format in ("BF16", "F16", "F32")), "F32")]


def build(
    model_class: Any, location: Any, config: BaseConfig | None, kwargs: Mapping[str, Any]
) -> tuple[Blueprint, Weights]:
    """The model as `from_pretrained` would build it from these arguments, with no weights yet."""
    model_config = _read_config(model_class, location, hub_arguments(kwargs))
    weights = _weights(model_config, location, config, kwargs)
    dtype = _dtype(model_config, weights, kwargs.get("dtype"))
    with torch.device("meta"), no_init_weights():
        make = private(model_class, "_from_config", "building text encoders as transformers does")
        model = make(model_config, dtype=dtype) if make else model_class(model_config).to(dtype)
    for alias in model.all_tied_weights_keys:  # Whether a tie holds depends on the checkpoint.
        owner, _, name = alias.rpartition(".")
        setattr(model.get_submodule(owner), name, nn.Parameter(torch.empty_like(model.get_parameter(alias))))
    return blueprint_of(model), weights


def load(original: Callable[..., Any], model_class: Any, location: Any, config: BaseConfig, /, **kwargs: Any) -> Any:
    """Hands transformers a state dict to fill later, because the shards that it maps would stay resident."""
    if planned := current_request().load:
        model_config, weights = planned.blueprint.model.config, planned.weights
    else:
        model_config = _read_config(model_class, location, kwargs)
        weights = _weights(model_config, location, config, kwargs)
    if config.source is None and (given := kwargs.pop("state_dict", None)) is not None:
        weights.checkpoint = Checkpoint("The state dict", {name: in_memory(tensor) for name, tensor in given.items()})
    dtype = _dtype(model_config, weights, kwargs.pop("dtype", None), kwargs.pop("torch_dtype", None))
    if model_class.can_generate() and kwargs.get("generation_config") is None:
        kwargs["generation_config"] = GenerationConfig.from_model_config(model_config)
        if location is not None:
            with contextlib.suppress(OSError):  # The file is optional.
                kwargs["generation_config"] = GenerationConfig.from_pretrained(location, **hub_arguments(kwargs))

    state_dict: dict[str, Any] = {}
    with requesting(load=planned, weights=weights, state_dict=state_dict):
        result = original(
            class_to_call(model_class, planned),
            None,
            config=model_config,
            state_dict=state_dict,
            quantization_config=config,
            dtype=dtype,
            **kwargs,
        )
    model = result[0] if isinstance(result, tuple) else result
    model.name_or_path = model.config.name_or_path = str(location or "")
    return result
