"""FP8 safetensors files from ComfyUI and Black Forest Labs: joins each weight with its scale."""

from __future__ import annotations

import math
from typing import Any

import torch

from ..errors import InputError
from ..strict_json import parse_json
from .files import MODEL_PREFIXES, without_model_prefix
from .stored import Stored

_WEIGHT_SCALES = ("weight_scale", "scale_weight")
# Input scales are calibrated per tensor; ours are computed per token as the layer runs.
_SIDE_KEYS = (*_WEIGHT_SCALES, "input_scale", "scale_input", "comfy_quant", "scaled_fp8")
_PLAIN_FP8 = "float8_e4m3fn"


def fp8_tensors(tensors: dict[str, Stored], metadata: dict[str, str], file: str) -> dict[str, Stored]:
    def refuse(layer: str, kind: str) -> InputError:
        return InputError(
            f"{file} stores {layer} as {kind}, and only float8_e4m3fn with one scale per tensor or row is supported. "
            "Use an e4m3fn file of this model, or FP8Config() on the original checkpoint."
        )

    declared = _declared_layers(tensors, metadata, file)
    for layer, settings in declared.items():
        if settings.get("format", _PLAIN_FP8) != _PLAIN_FP8:
            raise refuse(layer, str(settings["format"]))
    marker = next((t for name, t in tensors.items() if name.rpartition(".")[2] == "scaled_fp8"), None)
    all_weight_only = marker is not None and math.prod(marker.shape) == 2

    # Rounded with a scale and read without it, a weight is thousands of times too large.
    scaled_models = {_model_of(name) for name in tensors if name.rpartition(".")[2] in _WEIGHT_SCALES}

    result = {}
    for name, stored in tensors.items():
        layer, _, last = name.rpartition(".")
        if last in _SIDE_KEYS:
            continue
        scale = next((tensors[k] for key in _WEIGHT_SCALES if (k := f"{layer}.{key}") in tensors), None)
        is_matrix = last == "weight" and len(stored.shape) == 2
        if last == "weight" and scale is not None:
            if undeclared := _other_format(stored, scale):
                raise refuse(layer, undeclared)
        elif stored.format != "F8_E4M3" or not is_matrix:
            if stored.format == "F8_E5M2" and is_matrix:
                raise refuse(layer, "float8_e5m2")
            result[name] = stored
            continue
        elif layer in declared or _model_of(layer) in scaled_models:
            raise InputError(f"{file} holds scaled FP8 but has no scale for {layer}. Use the original upload.")
        weight_only = all_weight_only or bool(declared.get(layer, {}).get("full_precision_matrix_mult"))
        result[name] = _with_scales(stored, scale, weight_only)
    return without_model_prefix(result)


def _model_of(name: str) -> str:
    """In an all-in-one file, one model may have scales and another none."""
    return next((prefix for prefix in (*MODEL_PREFIXES, "text_encoders.") if name.startswith(prefix)), "")


def _other_format(weight: Stored, scale: Stored) -> str | None:
    if weight.format != "F8_E4M3":
        return {"U8": "nvfp4", "I8": "int8", "F8_E5M2": "float8_e5m2"}.get(weight.format, f"scaled {weight.format}")
    if scale.format in ("U8", "F8_E8M0"):
        return "mxfp8"
    per_row = scale.shape in ((weight.rows,), (weight.rows, 1))
    return None if per_row or math.prod(scale.shape) == 1 else "block-scaled FP8"


def _with_scales(weight: Stored, scale: Stored | None, weight_only: bool) -> Stored:
    def read_bytes(start: int, stop: int) -> torch.Tensor:
        return weight.read_rows(start, stop).view(torch.uint8).reshape(stop - start, -1)

    def read_scales(start: int, stop: int) -> torch.Tensor:
        scales = torch.ones(1) if scale is None else scale.read().float().flatten()
        return scales.expand(weight.rows)[start:stop].clone(memory_format=torch.contiguous_format)

    matrix = (weight.rows, math.prod(weight.shape[1:]))
    return Stored("FP8", matrix, read_bytes, read_scales, weight_only, weight.extent_of).reshaped(weight.shape)


def _declared_layers(tensors: dict[str, Stored], metadata: dict[str, str], file: str) -> dict[str, dict[str, Any]]:
    """Each layer's format, from the header and from `comfy_quant` tensors, under the tensors' own prefix."""
    try:
        listed = parse_json(metadata.get("_quantization_metadata", "{}"), "its header").get("layers", {})
        prefix = "model.diffusion_model."
        layers = {
            (prefix + layer if f"{prefix}{layer}.weight" in tensors else layer): (
                {"format": settings} if isinstance(settings, str) else dict(settings)
            )
            for layer, settings in listed.items()
        }
        for name, stored in tensors.items():
            if name.endswith(".comfy_quant"):
                layers[name.removesuffix(".comfy_quant")] = dict(parse_json(stored.read().numpy().tobytes(), name))
    except (ValueError, TypeError, AttributeError) as error:
        raise InputError(f"{file} has unreadable quantization metadata ({error}). Download it again.") from error
    return layers
