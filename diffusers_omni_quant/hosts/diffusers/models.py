"""Builds and loads diffusers models."""

from __future__ import annotations

import functools
import inspect
import json
import re
import tempfile
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from accelerate import init_empty_weights
from diffusers.utils import CONFIG_NAME, SAFETENSORS_WEIGHTS_NAME, WEIGHTS_NAME
from torch import nn

from ...common.private import private
from ...families import Family, family_named
from ...families.minimax_h3 import TIME_TABLE_ROWS
from ...loading.opening import Weights, hub_arguments
from ...planning.blueprint import Blueprint
from ...planning.configs import BaseConfig
from ...planning.patterns import matches_any
from ...weights.checkpoints.identifying import main_part
from ...weights.checkpoints.prefixes import without_prefix
from ...weights.checkpoints.stored import Checkpoint
from ...weights.sources import WeightNames
from ..building import class_to_call, current_request, default_dtype, requesting
from ..models import ignored_tensors

WEIGHT_NAMES = WeightNames(SAFETENSORS_WEIGHTS_NAME, WEIGHTS_NAME, prefers_index=True)
_MODULATION = ("*_mod", "*modulation*", "ada[Ll][Nn]*", "norm*.linear")
# Stacks of blocks that prepare a condition. They are small, and published files leave them alone.
_CONDITIONERS = ("token_refiner", "face_adapter")


def family_of(model_class: type) -> Family:
    return family_named([base.__name__ for base in model_class.__mro__]) or Family(model_class.__name__, ())


def blueprint_of(model: Any) -> Blueprint:
    family, blocks = family_of(type(model)), _block_prefixes(model)
    expressions = private(model, "_skip_layerwise_casting_patterns", "diffusers' lists of sensitive layers") or ()

    def is_cautious_about(name: str) -> bool:
        return (
            not name.startswith(blocks)
            or matches_any((*_MODULATION, *_CONDITIONERS), name)
            or any(re.search(expression, name) for expression in expressions)
        )

    def with_own_names(checkpoint: Checkpoint) -> Checkpoint:
        if rename := private(model, "_fix_state_dict_keys_on_load", "the tensor names of old checkpoints"):
            rename(checkpoint.tensors)
        return checkpoint

    float32 = tuple(private(model, "_keep_in_fp32_modules", "diffusers' lists of float32 layers") or ())
    is_pruned = TIME_TABLE_ROWS in model.config
    return Blueprint(
        model,
        family,
        # A family's own list is complete; any other model gets the cautious rule.
        (lambda name: False) if family.sensitive else is_cautious_about,
        model.dtype,
        # A pruned model's have a few columns, and packing them would save nothing.
        is_modulation=lambda name: not is_pruned and name.startswith(blocks) and matches_any(_MODULATION, name),
        float32_modules=float32,
        kept_in_float32=float32,
        # Wan and its descendants cast inputs to the dtype of such a module's first parameter, which must not be bytes.
        never_packed=float32,
        head_size=model.config.get("decoder_attention_head_dim", 2),
        converter=_converter(model),
        ignored=ignored_tensors(model),
        with_own_names=with_own_names,
    )


def _block_prefixes(model: Any) -> tuple[str, ...]:
    """The blocks that the model declares, and its other stacks of modules."""
    declared = getattr(model, "_repeated_blocks", None) or ()
    modules = dict(model.named_modules())
    blocks = [name for name, module in modules.items() if type(module).__name__ in declared]
    lists = [name for name, module in modules.items() if isinstance(module, nn.ModuleList)]
    # Some models declare only one of their stacks, or a class that their config does not use.
    stacks = [name for name in lists if not any(block.startswith(f"{name}.") for block in blocks) and "." not in name]
    return tuple(f"{name}." for name in ([*blocks, *stacks] if blocks else lists))


def single_file_entry(model_class: type) -> Mapping[str, Any]:
    known = (
        private("diffusers.loaders.single_file_model", "SINGLE_FILE_LOADABLE_CLASSES", "diffusers' converters") or {}
    )
    return next((known[base.__name__] for base in model_class.__mro__ if base.__name__ in known), {})


def _converter(model: Any) -> Callable[[dict[str, torch.Tensor]], Mapping[str, torch.Tensor]] | None:
    if not (entry := single_file_entry(type(model))):
        return None
    convert = entry["checkpoint_mapping_fn"]
    takes_config = any(
        p.name == "config" or p.kind is p.VAR_KEYWORD for p in inspect.signature(convert).parameters.values()
    )
    buffers = dict(model.named_buffers()).keys() & model.state_dict().keys()  # Before a plan adds its own.
    # Once, and so not on a reader's thread: building a model patches torch for all threads.
    computed = functools.cache(functools.partial(_computed_buffers, model))

    def converted(tensors: dict[str, torch.Tensor]) -> Mapping[str, torch.Tensor]:
        result = convert(checkpoint=tensors, **({"config": model.config} if takes_config else {}))
        # Converters drop buffers that the model computes, such as a table of positions.
        dropped = buffers - result.keys()
        return result | (computed(frozenset(dropped)) if dropped else {})

    return converted


def _computed_buffers(model: Any, names: Collection[str]) -> dict[str, torch.Tensor]:
    """In float32, as `from_single_file` has them. Those of `model` were computed in its own dtype."""
    with default_dtype(torch.float32), init_empty_weights():
        fresh = type(model).from_config(model.config)
    return {name: fresh.get_buffer(name) for name in names}


def _read(
    model_class: Any, location: Any, config: BaseConfig | None, weights: Weights, kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    """The model's config. Given a quantization config, it is that of the dense model."""
    model_config = dict(model_class.load_config(location, **hub_arguments(kwargs)))
    if config is not None:
        weights.note_saved(model_config.pop("quantization_config", None), config)
        if config.source is not None and weights.saved is None:
            model_config |= _settings_from(weights.checkpoint, family_of(model_class))
    return model_config


def _settings_from(file: Checkpoint, family: Family) -> dict[str, Any]:
    shapes = {name: stored.shape for name, stored in without_prefix(main_part(file)[0], file.tensors).items()}
    return {
        **{setting: True for marker, setting in family.flags.items() if marker in shapes},
        **family.settings(shapes),
    }


def build(
    model_class: Any, location: Any, config: BaseConfig | None, kwargs: Mapping[str, Any]
) -> tuple[Blueprint, Weights]:
    """The model as `from_pretrained` would build it from these arguments, with no weights yet."""
    weights = Weights(config, family_of(model_class), location, WEIGHT_NAMES, kwargs)
    model_config, dtype = _read(model_class, location, config, weights, kwargs), kwargs.get("dtype")
    with default_dtype(dtype), init_empty_weights():
        model = model_class.from_config(model_config)
    for parameter in model.parameters():
        if dtype is not None and parameter.is_floating_point():
            parameter.data = parameter.data.to(dtype)
    return blueprint_of(model), weights


def load(original: Callable[..., Any], model_class: Any, location: Any, config: BaseConfig, /, **kwargs: Any) -> Any:
    planned = current_request().load
    weights = planned.weights if planned else Weights(config, family_of(model_class), location, WEIGHT_NAMES, kwargs)
    if planned:
        model_config = json.loads(planned.blueprint.model.to_json_string())  # type: ignore[operator]
    else:
        model_config = _read(model_class, location, config, weights, kwargs)
    for key in ("subfolder", "variant", "revision", "use_safetensors", "use_flashpack"):
        kwargs.pop(key, None)
    # No hook can redirect a checkpoint, so diffusers gets a folder with an empty one, and the quantizer the tensors.
    with tempfile.TemporaryDirectory() as folder, requesting(load=planned, weights=weights):
        Path(folder, CONFIG_NAME).write_text(json.dumps(model_config))
        safetensors.torch.save_file({}, Path(folder, SAFETENSORS_WEIGHTS_NAME))
        result = original(class_to_call(model_class, planned), folder, quantization_config=config, **kwargs)
    (result[0] if isinstance(result, tuple) else result).register_to_config(_name_or_path=location)
    return result
