"""Quantized safetensors files: finds each layer's format, by what the file declares or what its tensors show."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from ...common.errors import InputError
from ...ggml.header import MAX_TENSORS
from ..sources import File
from . import modelopt
from .limits import MAX_MARKER_BYTES, check_limit, parse_bounded
from .prefixes import aligned, under, without_prefix
from .repacking import PRE_QUANT_SCALE, READERS, Layer, UnsupportedError
from .stored import Checkpoint, Stored

_SPELLINGS = {"scale_weight": "weight_scale"}
_SCALES = ("weight_scale", "weight_scale_inv", "weight_s_channel")
# Input scales are calibrated per tensor; ours are computed per token as the layer runs.
_UNUSED = ("input_scale", "scale_input", "comfy_quant", "scaled_fp8")
_SIDE_KEYS = (*_SCALES, *_SPELLINGS, *_UNUSED, "weight_scale_2", "weight_s_rel", "weight_codebook", PRE_QUANT_SCALE)
_UNSUPPORTED = ("weight_correction", "weight_zeros")
_DECODING_KEYS = ("format", "convrot", "convrot_groupsize", "group_size", "quarot")
_FP8 = {"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2"}
_MODELOPT, _UNTOLD = "ModelOpt's nvfp4", "nvfp4 with nothing to tell ComfyUI's layout from ModelOpt's"


def is_side_tensor(name: str) -> bool:
    return name.rpartition(".")[2] in (*_SIDE_KEYS, *_UNSUPPORTED) or name.endswith("comfy_attention.config")


def has_scales(names: Iterable[str]) -> bool:
    return any(name.endswith((*_SCALES, *_SPELLINGS)) for name in names)


def model_in(file: Checkpoint, prefix: str) -> Checkpoint:
    """The model that a file holds under `prefix`. What the file's other models are stored as does not matter."""
    tensors = published_tensors(file.tensors, file.metadata, file.name, next(iter(file.files), None), prefix)
    return replace(file, tensors=without_prefix(prefix, tensors))


def published_tensors(
    whole: dict[str, Stored], metadata: dict[str, str], file: str, source: File | None = None, prefix: str = ""
) -> dict[str, Stored]:
    """The tensors under `prefix`, from `source`. Each weight comes back joined with its side tensors."""
    tensors = under(prefix, whole)
    declared, result = _declared_layers(tensors, whole.keys() - tensors.keys(), metadata, file), {}
    sides: dict[str, dict[str, Stored]] = {}
    for name, stored in tensors.items():
        layer, _, last = name.rpartition(".")
        if is_side_tensor(name):
            sides.setdefault(layer, {})[_SPELLINGS.get(last, last)] = stored
        else:
            result[name] = stored
    marker = next((parts["scaled_fp8"] for parts in sides.values() if "scaled_fp8" in parts), None)
    defaults = {"full_precision_matrix_mult": marker is not None and math.prod(marker.shape) == 2}
    is_scaled = any(key in parts for parts in sides.values() for key in _SCALES)
    grids = {name: p["weight_scale"] for name, p in sides.items() if {"weight_scale", "weight_scale_2"} <= p.keys()}
    is_marked = any(declared.get(layer, {}).get("format") for layer in grids)
    nvfp4 = _nvfp4_layout(list(grids.values()), is_marked, metadata, file, source) if grids else _UNTOLD

    for name, weight in result.items():
        layer, _, last = name.rpartition(".")
        parts, settings = sides.get(layer, {}), defaults | declared.get(layer, {})
        has_scale, is_integer = any(key in parts for key in _SCALES), weight.format in ("I8", "U8")
        is_fp8_matrix = weight.format in _FP8 and len(weight.shape) == 2
        if last != "weight" or not (has_scale or is_integer or is_fp8_matrix or PRE_QUANT_SCALE in parts):
            continue
        # Rounded with a scale and read without it, a weight is thousands of times too large.
        if not has_scale and (is_scaled or is_integer or layer in declared):
            raise InputError(f"{file} holds scaled weights but has no scale for {layer}. Use the original upload.")
        kind = str(settings.get("format") or _evident_format(weight, parts, settings, nvfp4))
        kind = nvfp4 if kind == "nvfp4" and grids else kind
        if kind == _UNTOLD:
            raise InputError(
                f"{file} stores {layer} as {kind}. If it was published with a hf_quant_config.json or a config.json, "
                "put that beside it."
            )
        try:
            if kind not in READERS:
                raise UnsupportedError(f"which is none of {', '.join(READERS)}")
            if extra := next((key for key in _UNSUPPORTED if key in parts), None):
                raise UnsupportedError(f"with a {extra}, which is not supported")
            result[name] = READERS[kind](Layer(weight, parts, settings))
            if PRE_QUANT_SCALE in parts and result[name].input_scale is None:
                raise UnsupportedError(f"with a {PRE_QUANT_SCALE}, which only nvfp4 may have")
        except UnsupportedError as error:
            raise InputError(f"{file} stores {layer} as {kind}, {error}. Use another file of this model.") from error
    return result


def _nvfp4_layout(
    grids: list[Stored], is_marked: bool, metadata: dict[str, str], file: str, source: File | None
) -> str:
    """One layout holds for a whole file. ModelOpt can write ComfyUI's markers, and leaves its nibbles as they are."""
    has_config = modelopt.has_config_in_header(metadata, file)
    if is_marked and not has_config:
        return "nvfp4"
    if any(map(modelopt.is_unpadded, grids)):
        return _MODELOPT
    if is_marked:
        return "nvfp4 under both ComfyUI's markers and ModelOpt's config, whose layouts differ"
    # Black Forest Labs' exports say no more than this in their header.
    if not (
        has_config
        or metadata.get("quantization") == "nvfp4"
        or (source is not None and modelopt.has_config_beside(source))
    ):
        return _UNTOLD
    return "ModelOpt's nvfp4 with scales that look swizzled" if modelopt.look_swizzled(grids) else _MODELOPT


def _evident_format(weight: Stored, parts: dict[str, Stored], settings: dict[str, Any], nvfp4: str) -> str:
    if "weight_scale_inv" in parts:
        return "block-scaled FP8"
    if weight.format == "U8" and "weight_scale_2" in parts:
        return nvfp4
    if weight.format == "I8" and settings.keys() & {"convrot", "per_row"}:  # The markers of ComfyUI-INT8-Fast.
        return "int8_tensorwise"
    return _FP8.get(weight.format, f"unlabelled {weight.format}")


def _declared_layers(
    tensors: dict[str, Stored], others: set[str], metadata: dict[str, str], file: str
) -> dict[str, dict[str, Any]]:
    """Each layer's settings, from its `comfy_quant` tensor and its entry in the header together."""
    markers = {name: stored for name, stored in tensors.items() if name.endswith(".comfy_quant")}
    try:
        check_limit(sum(math.prod(each.shape) for each in markers.values()), MAX_MARKER_BYTES, "bytes of markers")
        header = parse_bounded(metadata.get("_quantization_metadata", "{}"), "its header").get("layers", {})
        check_limit(len(header), MAX_TENSORS, "layers in its header")
        listed = {layer: _flat(settings) for layer, settings in header.items() if f"{layer}.weight" not in others}
        layers = {
            name.removesuffix(".comfy_quant"): _flat(parse_bounded(stored.read().numpy().tobytes(), name))
            for name, stored in markers.items()
        }
    except (ValueError, TypeError, AttributeError) as error:
        raise InputError(f"{file} has unreadable quantization metadata ({error}). Download it again.") from error
    for name, layer in aligned(listed, [n.removesuffix(".weight") for n in tensors if n.endswith(".weight")]).items():
        marker, entry = layers.get(layer, {}), listed[name]
        if key := next((key for key in _DECODING_KEYS if _contradict(key, marker, entry)), None):
            raise InputError(
                f"{file} contradicts itself: the {key} of {layer} is {entry[key]!r:.40} in its header and "
                f"{marker[key]!r:.40} in its marker. Use the original upload."
            )
        layers[layer] = marker | entry
    return layers


def _flat(settings: Any) -> dict[str, Any]:
    given = {"format": settings} if isinstance(settings, str) else dict(settings.get("params", {})) | settings
    return {key: value for key, value in given.items() if value is not None}


def _contradict(key: str, first: dict[str, Any], second: dict[str, Any]) -> bool:
    if key not in first or key not in second or first[key] == second[key]:
        return False
    # A format may have several labels.
    return key != "format" or READERS.get(str(first[key]), 1) is not READERS.get(str(second[key]), 2)
