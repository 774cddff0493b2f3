"""Unpacks rows of narrow codes that have a scale for each group of columns.

A row holds, end to end: its own table of float32 levels, if it has one; its group scales; and one or two planes of
codes. A plane of width w has column k in byte k // (8 / w), lowest bits first. The second holds the codes' high bits.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

from .launcher import Launcher
from .runtime import Operation, jit, tl

PLANES = {3: (2, 1), 4: (4, 0), 5: (4, 1), 6: (4, 2), 8: (8, 0)}
_SCALE_BYTES = {"": 0, "e4m3": 1, "e8m0": 1, "f32": 4}
_BYTE_FLOATS = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}
_BLOCK, _WARPS = 1024, 4


class Packing(NamedTuple):
    bits: int
    levels: str
    """What a code stands for: "e4m3", "e5m2", "e2m1", an entry of the row's "table", or itself "centred" on zero."""
    scales: str = ""
    group: int = 16

    @property
    def table_bytes(self) -> int:
        return 4 << self.bits if self.levels == "table" else 0

    def codes_start(self, columns: int) -> int:
        return self.table_bytes + columns // self.group * _SCALE_BYTES[self.scales]

    def row_bytes(self, columns: int) -> int:
        return self.codes_start(columns) + columns * self.bits // 8

    def columns(self, row_bytes: int) -> int:
        return (row_bytes - self.table_bytes) * self.group // (self.row_bytes(self.group) - self.table_bytes)


def _plane(data: torch.Tensor, width: int) -> torch.Tensor:
    shifts = torch.arange(0, 8, width, dtype=torch.uint8, device=data.device)
    return (data[..., None] >> shifts & (1 << width) - 1).flatten(1)


def _floats(data: torch.Tensor, kind: str) -> torch.Tensor:
    if kind in _BYTE_FLOATS:
        return data.view(_BYTE_FLOATS[kind]).float()
    if kind == "e8m0":  # As in ComfyUI, 0 stands for zero.
        return (data.int() << 23).view(torch.float32)
    if kind == "e2m1":  # The same bits in E5M2 are worth 2^-14 as much.
        return _floats((data & 8) << 4 | (data & 7) << 1, "e5m2") * 2**14
    return data.clone(memory_format=torch.contiguous_format).view(torch.float32)


def reference(
    packed: torch.Tensor,
    row_scales: torch.Tensor | None,
    bits: int,
    levels: str,
    scales: str,
    group: int,
    dtype: torch.dtype,
) -> torch.Tensor:
    """Level times group scale times row scale. For int8 that is rounded, and takes no row scales."""
    packing, (low, high) = Packing(bits, levels, scales, group), PLANES[bits]
    columns = packing.columns(packed.shape[1])
    start = packing.codes_start(columns)
    codes = _plane(packed[:, start : start + columns * low // 8], low)
    if high:
        codes = codes | _plane(packed[:, start + columns * low // 8 :], high) << low
    if levels == "table":
        values = _floats(packed[:, : packing.table_bytes], "f32").gather(1, codes.long())
    else:
        values = codes.float() - (1 << bits - 1) if levels == "centred" else _floats(codes, levels)
    if scales:
        values = values * _floats(packed[:, packing.table_bytes : start], scales).repeat_interleave(group, 1)
    if row_scales is not None:
        values = values * row_scales[:, None]
    return (values.round().clamp(-127, 127) if dtype == torch.int8 else values).to(dtype)


@jit
def _load_plane(start: tl.tensor, columns: tl.tensor, inside: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    data = tl.load(start + columns // (8 // WIDTH), mask=inside, other=0).to(tl.int32)
    return (data >> (columns % (8 // WIDTH) * WIDTH)) & ((1 << WIDTH) - 1)


@jit
def _small_floats(codes: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """By way of float16, so that no FP8 unit is needed."""
    if KIND == "e4m3":
        half, factor = (codes & 128) << 8 | (codes & 127) << 7, 256.0
    elif KIND == "e5m2":
        half, factor = codes << 8, 1.0
    else:
        half, factor = (codes & 8) << 12 | (codes & 7) << 9, 16384.0
    return half.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32) * factor


@jit
def unpack_kernel(
    out: tl.tensor, packed: tl.tensor, row_scales: tl.tensor, width: tl.constexpr, ROW_BYTES: tl.constexpr,
    SCALES_START: tl.constexpr, CODES_START: tl.constexpr, LOW: tl.constexpr, HIGH: tl.constexpr,
    LEVELS: tl.constexpr, SCALES: tl.constexpr, GROUP: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    start, inside = packed + row * ROW_BYTES, columns < width
    codes = _load_plane(start + CODES_START, columns, inside, LOW)
    if HIGH > 0:
        codes |= _load_plane(start + CODES_START + width * LOW // 8, columns, inside, HIGH) << LOW
    if LEVELS == "table":
        values = tl.load(start.to(tl.pointer_type(tl.float32)) + codes)
    elif LEVELS == "centred":
        values = (codes - (1 << (LOW + HIGH - 1))).to(tl.float32)
    else:
        values = _small_floats(codes, LEVELS)
    if SCALES == "f32":
        scales = (start + SCALES_START).to(tl.pointer_type(tl.float32))
        values *= tl.load(scales + columns // GROUP, mask=inside, other=0.0)
    elif SCALES == "e8m0":
        values *= (_load_plane(start + SCALES_START, columns // GROUP, inside, 8) << 23).to(tl.float32, bitcast=True)
    elif SCALES == "e4m3":
        values *= _small_floats(_load_plane(start + SCALES_START, columns // GROUP, inside, 8), SCALES)
    if row_scales is not None:
        values *= tl.load(row_scales + row)
    if out.dtype.element_ty == tl.int8:  # Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
        values = (tl.minimum(tl.maximum(values, -127.0), 127.0) + 12582912.0).to(tl.int32, bitcast=True)
    tl.store(out + row * width + columns, values.to(out.dtype.element_ty), mask=inside)


_launcher = Launcher(unpack_kernel)


def constants(packing: Packing, columns: int) -> tuple[int | str, ...]:
    places = packing.row_bytes(columns), packing.table_bytes, packing.codes_start(columns)
    return columns, *places, *PLANES[packing.bits], packing.levels, packing.scales, packing.group, _BLOCK


def _launch(
    packed: torch.Tensor,
    row_scales: torch.Tensor | None,
    bits: int,
    levels: str,
    scales: str,
    group: int,
    dtype: torch.dtype,
) -> torch.Tensor:
    packing = Packing(bits, levels, scales, group)
    rows, columns = len(packed), packing.columns(packed.shape[1])
    out, factors = packed.new_empty((rows, columns), dtype=dtype), row_scales
    factors = None if factors is None else factors.contiguous()
    _launcher((rows, -(-columns // _BLOCK), 1), _WARPS, out, packed.contiguous(), factors, *constants(packing, columns))
    return out


unpack = Operation("unpack", reference, _launch)
