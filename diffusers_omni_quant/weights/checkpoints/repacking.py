"""Gathers a published layer's tensors into the rows of one of our formats. Every value stays exactly as it is."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from ...common.errors import InputError
from ...formats import FORMATS
from ...formats.int8 import rotation_suffix
from ...kernels.rotation import GROUPS
from .stored import RowReader, Stored

_FLOATS, _BYTES = ("F32", "F16", "BF16"), ("F8_E4M3", "U8")
_ROWS_AT_ONCE = 1024
PRE_QUANT_SCALE = "pre_quant_scale"


class UnsupportedError(Exception):
    """Its text continues "stores the layer as that format, "."""


def _bytes(values: torch.Tensor) -> torch.Tensor:
    return values.reshape(len(values), -1).contiguous().view(torch.uint8)


def unswizzled(scales: torch.Tensor) -> torch.Tensor:
    """From cuBLAS's order: tiles of 128 rows by 4 groups, within which rows that are 32 apart lie side by side."""
    return scales.view(-1, scales.shape[1] // 4, 32, 4, 4).permute(0, 3, 2, 1, 4).reshape(scales.shape)


@dataclass
class Layer:
    weight: Stored
    parts: dict[str, Stored]
    settings: dict[str, Any]

    def columns(self, dtypes: tuple[str, ...], bits: int = 8) -> int:
        if self.weight.format not in dtypes or (len(self.weight.shape) != 2 and bits != 8):
            raise UnsupportedError(f"but its weight is {self.weight.format} of shape {self.weight.shape}")
        return math.prod(self.weight.shape[1:]) * 8 // bits

    def part(self, name: str, dtypes: tuple[str, ...], *shapes: tuple[int, ...]) -> Stored:
        if (found := self.parts.get(name)) is None:
            raise UnsupportedError(f"but has no {name} for it")
        if found.format not in dtypes or found.shape not in shapes:
            raise UnsupportedError(f"but its {name} is {found.format} of shape {found.shape}, not {shapes[0]}")
        return found

    def codes(self, start: int, stop: int) -> torch.Tensor:
        return _bytes(self.weight.read_rows(start, stop))

    def rotation(self, columns: int, is_rotated: bool = True) -> str:
        group = self.settings.get("convrot_groupsize", 256) if is_rotated else 1
        if group not in GROUPS or columns % group or self.settings.get("quarot"):
            raise UnsupportedError(f"with a rotation of {group!r} columns, which is not supported at its width")
        return rotation_suffix(columns, int(group))

    def packed(self, format: str, columns: int, row_scale: str | None, *pieces: RowReader) -> Stored:
        """Each row is the pieces' bytes end to end, or else the file's own."""
        rows = self.weight.rows
        try:
            row_bytes = FORMATS[format].row_bytes(columns)
        except ValueError as error:
            raise UnsupportedError(f"but {error}") from error
        scale = self.part(row_scale, _FLOATS, (rows,), (rows, 1), (), (1,), (1, 1)) if row_scale else None

        def read_scales(start: int, stop: int) -> torch.Tensor:
            scales = torch.ones(1) if scale is None else scale.read().float().flatten()
            return scales.expand(rows)[start:stop].clone(memory_format=torch.contiguous_format)

        def read_rows(start: int, stop: int) -> torch.Tensor:
            data = torch.empty(stop - start, row_bytes, dtype=torch.uint8)
            for first in range(start, stop, _ROWS_AT_ONCE):
                last = min(first + _ROWS_AT_ONCE, stop)
                data[first - start : last - start] = torch.cat([_bytes(read(first, last)) for read in pieces], 1)
            return data

        weight_only, extent_of = bool(self.settings.get("full_precision_matrix_mult")), self.weight.extent_of
        if pieces:
            return Stored(format, (rows, columns), read_rows, read_scales, weight_only)
        whole = Stored(format, (rows, columns), self.codes, read_scales, weight_only, extent_of)
        return whole.reshaped(self.weight.shape)

    def swizzled_scales(self, dtypes: tuple[str, ...], groups: int) -> RowReader:
        scales = self.part("weight_scale", dtypes, (-(-self.weight.rows // 128) * 128, -(-groups // 4) * 4))

        def read(start: int, stop: int) -> torch.Tensor:
            top = start // 128 * 128
            data = _bytes(scales.read_rows(top, -(-stop // 128) * 128))
            return unswizzled(data)[start - top : stop - top, :groups]

        return read


def _fp8(layer: Layer) -> Stored:
    """Some files label E5M2 as E4M3, so the dtype decides."""
    format, scale = "FP8" if layer.weight.format == "F8_E4M3" else "FP8_E5M2", "weight_scale"
    return layer.packed(format, layer.columns(("F8_E4M3", "F8_E5M2")), scale if scale in layer.parts else None)


def _block_fp8(layer: Layer) -> Stored:
    columns = layer.columns(("F8_E4M3",))
    scales = layer.part("weight_scale_inv", _FLOATS, (-(-layer.weight.rows // 128), -(-columns // 128)))

    def read_scales(start: int, stop: int) -> torch.Tensor:
        return scales.read().float()[torch.arange(start, stop) // 128]

    return layer.packed("FP8_BLOCKS", columns, None, read_scales, layer.codes)


def _mxfp8(layer: Layer) -> Stored:
    columns = layer.columns(("F8_E4M3",))
    scales = layer.swizzled_scales(("U8", "F8_E8M0"), columns // 32)
    return replace(layer.packed("MXFP8", columns, None, scales, layer.codes), padded_to=(32, 32))


def _nvfp4(layer: Layer, columns: int, scales: RowReader, codes: RowReader) -> Stored:
    if PRE_QUANT_SCALE not in layer.parts:
        return layer.packed("NVFP4_SCALED", columns, "weight_scale_2", scales, codes)
    factors = layer.part(PRE_QUANT_SCALE, _FLOATS, (columns,))

    def read_factors(start: int, stop: int) -> torch.Tensor:
        if not (values := factors.read_rows(start, stop).float()).isfinite().all():
            raise InputError(f"A {PRE_QUANT_SCALE} in the file is not finite. Download it again.")
        return values

    stored = layer.packed("NVFP4_AWQ", columns, "weight_scale_2", scales, codes)
    return replace(stored, input_scale=Stored("F32", (columns,), read_factors))


def _comfy_nvfp4(layer: Layer) -> Stored:
    def low_nibble_first(start: int, stop: int) -> torch.Tensor:
        codes = layer.codes(start, stop)
        return codes << 4 | codes >> 4

    columns = layer.columns(("U8",), 4)
    scales = layer.swizzled_scales(_BYTES, columns // 16)
    return replace(_nvfp4(layer, columns, scales, low_nibble_first), padded_to=(16, 16))


def _modelopt_nvfp4(layer: Layer) -> Stored:
    columns = layer.columns(("U8",), 4)
    scales = layer.part("weight_scale", _BYTES, (layer.weight.rows, columns // 16))
    return _nvfp4(layer, columns, scales.read_rows, layer.codes)


def _int8(layer: Layer) -> Stored:
    columns = layer.columns(("I8",))
    return layer.packed("INT8" + layer.rotation(columns, bool(layer.settings.get("convrot"))), columns, "weight_scale")


def _w4a4(layer: Layer) -> Stored:
    def centred(start: int, stop: int) -> torch.Tensor:
        return layer.codes(start, stop) ^ 0x88  # From two's complement.

    columns = layer.columns(("I8", "U8"), 4)
    return layer.packed("W4A4" + layer.rotation(columns), columns, "weight_scale", centred)


def _a8(bits: int, layer: Layer) -> Stored:
    columns, group = layer.columns(("I8", "U8"), bits), layer.settings.get("group_size", 16)
    if not isinstance(group, int) or group < 16 or group % 16 or columns % group:
        raise UnsupportedError(f"in groups of {group!r}, and only multiples of 16 that divide its width are supported")
    scales = layer.part("weight_s_rel", (*_BYTES, "F32"), (layer.weight.rows, columns // group))
    has_table = bits == 3 or (bits == 4 and "weight_codebook" in layer.parts)
    table = layer.part("weight_codebook", _FLOATS, (2**bits,)) if has_table else None

    def read_table(start: int, stop: int) -> torch.Tensor:
        return (torch.arange(-8.0, 8.0) if table is None else table.read().float()).expand(stop - start, -1)

    def read_scales(start: int, stop: int) -> torch.Tensor:
        values = scales.read_rows(start, stop)
        return (values if scales.format == "F32" else _bytes(values)).repeat_interleave(group // 16, 1)

    format = f"W{bits}A8{'_F32' if scales.format == 'F32' else ''}{layer.rotation(columns)}"
    return layer.packed(format, columns, "weight_s_channel", *[read_table] * (bits < 5), read_scales, layer.codes)


# By ComfyUI's names, where it has them.
READERS: dict[str, Callable[[Layer], Stored]] = {
    "float8_e4m3fn": _fp8,
    "float8_e5m2": _fp8,
    "float8_e4m3fn_rowwise": _fp8,  # convert_to_quant's label. Its scales multiply, as the others do.
    "fp8": _fp8,  # ModelOpt's label.
    "block-scaled FP8": _block_fp8,
    "mxfp8": _mxfp8,
    "nvfp4": _comfy_nvfp4,
    "ModelOpt's nvfp4": _modelopt_nvfp4,
    "int8_tensorwise": _int8,
    "convrot_w4a4": _w4a4,
    "w3a8_int8": functools.partial(_a8, 3),
    "asym_w4a8_int8": functools.partial(_a8, 4),
    "w5a8_int8": functools.partial(_a8, 5),
    "w6a8_int8": functools.partial(_a8, 6),
}
