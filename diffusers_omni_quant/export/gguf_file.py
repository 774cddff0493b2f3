"""Writes a transformer as a GGUF file with its original tensor names, for ComfyUI-GGUF and stable-diffusion.cpp."""

from __future__ import annotations

import functools
import os
import warnings
from pathlib import Path
from typing import Any

import diffusers
import torch

from .. import ggml
from ..common.errors import InputError
from ..families import Family
from ..ggml.writer import check_vacant, may_be_narrow
from ..hosts.diffusers import models as diffusers_models
from ..layers import packed_layers
from ..planning.configs import GGUFConfig
from ..planning.plan import Plan
from ..planning.planner import plan_online
from ..weights.checkpoints.renaming import file_groups, in_file_order
from ..weights.checkpoints.stored import PLAIN_TYPES, Stored, in_memory, joined
from ..weights.payload import make_payload
from .opening import finite, open_source, plan_of, warn_of_second_transformer

_GGML_QUANTIZATION_VERSION = 2

_Opened = tuple[Any, dict[str, Stored], dict[str, str | None]]  # The model, its tensors, and the types to encode.


def export_gguf(
    source: Any, path: str | os.PathLike[str], *, quant_type: str | None = None, overwrite: bool = False
) -> Path:
    """Write a diffusers transformer to `path`, one tensor at a time, and return the path.

    Args:
        source: A transformer or a pipeline: loaded, in a folder, or on the Hub.
        quant_type: The type or recipe for an unquantized source. Leave it out for one that is already GGUF,
            whose blocks are written as they are.
        overwrite: Whether to replace a file that exists.
    """
    path = Path(path).expanduser()
    check_vacant(path, overwrite)  # The writer checks too, but only after any download.
    config = None if quant_type is None else GGUFConfig(quant_type=quant_type)
    model, tensors, types = _open(source, config) if isinstance(source, str | os.PathLike) else _loaded(source, config)
    family = diffusers_models.family_of(type(model))
    if not family.architecture:
        warnings.warn(
            f"The file keeps the diffusers names of {family.name}. ComfyUI-GGUF does not know that architecture.",
            stacklevel=2,
        )
    pending = []
    for name, parts, rule in file_groups(list(tensors), family):
        if len({tensors[part].format for part in parts}) > 1:
            warnings.warn(f"The parts of {name} differ in type, so it is written unquantized.", stacklevel=2)
        pending.append(
            _pending(name, in_file_order(joined([tensors[part] for part in parts]), rule), types.get(parts[0]))
        )
    flags = (marker for marker, setting in family.flags.items() if model.config.get(setting))
    pending += [ggml.PendingTensor(marker, "F32", (0,), lambda: torch.zeros(0)) for marker in flags]
    ggml.write_file(path, _metadata(family, pending, config and config.quant_type), pending, overwrite=overwrite)
    return path


def _metadata(family: Family, tensors: list[ggml.PendingTensor], quant_type: str | None) -> dict[str, Any]:
    metadata = {
        "general.architecture": family.architecture or family.name.lower(),
        "general.quantization_version": _GGML_QUANTIZATION_VERSION,
    }
    types = [tensor.ggml_type for tensor in tensors if tensor.ggml_type in ggml.ENCODABLE]
    if quant_type or types:
        metadata["general.file_type"] = ggml.file_type(quant_type or max(types, key=types.count))
    return metadata


def _pending(name: str, stored: Stored, ggml_type: str | None) -> ggml.PendingTensor:
    if stored.packed:
        return ggml.PendingTensor(name, stored.format, stored.shape, stored.read)
    if ggml_type is not None:
        return ggml.PendingTensor(name, ggml_type, stored.shape, functools.partial(_encode, name, stored, ggml_type))
    kind = "F32"
    if may_be_narrow(name, stored.shape):
        # A model that was loaded in float32 holds its file's BF16 tensors widened.
        narrow = stored.format == "F32" and torch.equal(values := stored.read(), values.bfloat16().float())
        kind = "BF16" if narrow else stored.format if stored.format in ggml.FLOAT_TYPES else "F32"
    return ggml.PendingTensor(name, kind, stored.shape, functools.partial(finite, name, stored, PLAIN_TYPES[kind]))


def _encode(name: str, stored: Stored, ggml_type: str) -> torch.Tensor:
    try:
        return make_payload(stored.unpacked(), ggml_type).qweight
    except InputError as error:
        raise InputError(f"Cannot quantize {name}: {error}") from error


def _loaded(source: Any, config: GGUFConfig | None) -> _Opened:
    model = source if isinstance(source, torch.nn.Module) else getattr(source, "transformer", None)
    warn_of_second_transformer(getattr(source, "transformer_2", None) is not None)
    if not isinstance(model, diffusers.ModelMixin):
        raise InputError(f"Only a diffusers transformer can be exported, not {type(source).__name__}.")
    label, layers = type(model).__name__, packed_layers(model)
    state = model.state_dict()
    has_fused_adapters = any(getattr(layer, "low_rank", None) for layer in layers.values())
    if has_fused_adapters or any(".base_layer." in name for name in state):
        raise InputError(
            f"{label} has adapters, which a GGUF file cannot hold. To keep their effect, call fuse_lora(), "
            "unload_lora_weights() and, on a quantized model, dequantize(); then export with a quant_type."
        )
    if any(tensor.is_meta for tensor in state.values()):
        raise InputError(f"{label} is offloaded layer by layer. Export it before enabling that.")
    tensors = {name: in_memory(tensor) for name, tensor in state.items()}
    for name, layer in layers.items():
        if layer.format not in ggml.FORMATS:
            raise InputError(f"{label} is {layer.format}, which GGUF cannot hold. Export the unquantized checkpoint.")
        tensors.pop(f"{name}.scale", None)
        tensors[f"{name}.weight"] = Stored(layer.format, layer.weight_shape, tensors.pop(f"{name}.qweight").read_rows)
    _check_type(label, bool(layers), config)
    if config is None:
        return model, tensors, {}
    plan = plan_online(config, diffusers_models.blueprint_of(model), {})
    return model, tensors, _types(plan)


def _check_type(label: Any, is_quantized: bool, config: GGUFConfig | None) -> None:
    if is_quantized and config is not None:
        raise InputError(f"{label} is already quantized, and is not quantized twice. Leave out quant_type.")
    if not is_quantized and config is None:
        raise InputError(f"{label} is not quantized. Give a quant_type, such as 'Q4_K_M'.")


def _types(plan: Plan) -> dict[str, str | None]:
    return {f"{name}.weight": layer.format for name, layer in plan.layers.items()}


def _open(source: str | os.PathLike[str], config: GGUFConfig | None) -> _Opened:
    model_class, location, subfolder, is_quantized = open_source(source)
    _check_type(source, is_quantized, config)
    if config is None:
        return _loaded(model_class.from_pretrained(location, subfolder=subfolder), None)
    load = plan_of(model_class, location, subfolder, config)
    return load.blueprint.model, load.tensors(), _types(load.plan)
