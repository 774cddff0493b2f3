"""Unpacks rows of narrow codes that have a scale for each group of columns.

A row holds, end to end: its own table of float32 levels, if it has one; its group scales; and one or two planes of
codes. A plane of width w has column k in byte k // (8 / w), lowest bits first. The second holds the codes' high bits.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch

from .activate import tiling
from .launcher import Launcher
from .rotation import rotate
from .rows import RowCode, finish_rows, round_to, row_index, store_scale
from .runtime import Operation, jit, tl

PLANES = {3: (2, 1), 4: (4, 0), 5: (4, 1), 6: (4, 2), 8: (8, 0)}
_SCALE_BYTES = {"": 0, "e4m3": 1, "e8m0": 1, "f32": 4}
_BYTE_FLOATS = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}
_RUNS = 128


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


def _operand_reference(
    packed: torch.Tensor,
    row_scales: torch.Tensor,
    bits: int,
    levels: str,
    scales: str,
    group: int,
    dtype: torch.dtype,
    rotation: int,
) -> tuple[torch.Tensor, torch.Tensor]:
    values = reference(packed, row_scales, bits, levels, scales, group, torch.float32)
    values, new_scales = finish_rows(values, dtype, RowCode(dtype, rotation))
    return values, new_scales.view(-1)


@jit
def _load_plane(start: tl.tensor, runs: tl.tensor, COLUMNS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    places = runs * (2 * WIDTH) + tl.arange(0, 2 * WIDTH)[None, :]
    data = tl.load(start + places, mask=places < COLUMNS * WIDTH // 8, other=0).to(tl.int32)
    fields = data[:, :, None] >> tl.arange(0, 8 // WIDTH)[None, None, :] * WIDTH
    return tl.reshape(fields & (1 << WIDTH) - 1, (runs.shape[0], 16))


@jit
def _small_floats(codes: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """Their bits are moved into a wider float, whose exponent is then corrected. No FP8 unit is needed."""
    if KIND == "e4m3":
        bits, factor = (codes << 24 >> 4) & ~0x78000000, 2.0**120
    elif KIND == "e5m2":
        bits, factor = (codes << 8).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32), 1.0
    else:
        bits, factor = codes * 0x10400000 & ~0x7E3FFFFF, 2.0**126
    return bits.to(tl.float32, bitcast=True) * factor


@jit
def _load_runs(row: tl.tensor, runs: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    """Level times group scale, for `[n, 1]` runs of 16 columns. A run stays in one thread, and has one scale."""
    columns: tl.constexpr = LAYOUT.columns
    inside = runs * 16 < columns
    codes = _load_plane(row + LAYOUT.codes_start, runs, columns, LAYOUT.low)
    if LAYOUT.high > 0:
        high_start: tl.constexpr = LAYOUT.codes_start + columns * LAYOUT.low // 8
        codes |= _load_plane(row + high_start, runs, columns, LAYOUT.high) << LAYOUT.low
    if LAYOUT.levels == "table":
        values = tl.load(row.to(tl.pointer_type(tl.float32)) + codes)
    elif LAYOUT.levels == "centred":
        values = (codes - (1 << (LAYOUT.low + LAYOUT.high - 1))).to(tl.float32)
    else:
        values = _small_floats(codes, tl.constexpr(LAYOUT.levels))
    scales, groups = row + LAYOUT.scales_start, runs * 16 // LAYOUT.group
    if LAYOUT.scales == "f32":
        values *= tl.load(scales.to(tl.pointer_type(tl.float32)) + groups, mask=inside, other=0.0)
    elif LAYOUT.scales == "e8m0":
        values *= (tl.load(scales + groups, mask=inside, other=0).to(tl.int32) << 23).to(tl.float32, bitcast=True)
    elif LAYOUT.scales == "e4m3":
        values *= _small_floats(tl.load(scales + groups, mask=inside, other=0).to(tl.int32), "e4m3")
    return values


@jit
def _store_runs(row: tl.tensor, runs: tl.tensor, values: tl.tensor, COLUMNS: tl.constexpr) -> None:
    columns = runs * 16 + tl.arange(0, 16)[None, :]
    tl.store(row + columns, round_to(values, row.dtype.element_ty), mask=columns < COLUMNS)


@jit
def unpack_kernel(
    out: tl.tensor, packed: tl.tensor, row_scales: tl.tensor, LAYOUT: tl.constexpr, RUNS: tl.constexpr
) -> None:
    row, runs = tl.program_id(0).to(tl.int64), tl.program_id(1) * RUNS + tl.arange(0, RUNS)[:, None]
    values = _load_runs(packed + row * LAYOUT.row_bytes, runs, LAYOUT)
    if row_scales is not None:
        values *= tl.load(row_scales + row)
    if out.dtype.element_ty == tl.int8:
        values = tl.minimum(tl.maximum(values, -127.0), 127.0)
    _store_runs(out + row * LAYOUT.columns, runs, values, LAYOUT.columns)


@jit
def operand_kernel(
    out: tl.tensor, new_scales: tl.tensor, packed: tl.tensor, row_scales: tl.tensor,
    ROTATION: tl.constexpr, LAYOUT: tl.constexpr, RUNS: tl.constexpr,
) -> None:  # fmt: skip
    """The row waits in registers until its peak is known."""
    chunks: tl.constexpr = (LAYOUT.columns + 16 * RUNS - 1) // (16 * RUNS)
    row = row_index()
    row_scale, peaks, held = tl.load(row_scales + row), tl.zeros((RUNS,), tl.float32), ()
    for chunk in tl.static_range(chunks):
        runs = chunk * RUNS + tl.arange(0, RUNS)[:, None]
        values = rotate(_load_runs(packed + row * LAYOUT.row_bytes, runs, LAYOUT) * row_scale, ROTATION)
        peaks = tl.maximum(peaks, tl.max(tl.abs(values), 1))
        held += ((runs, values),)  # type: ignore[assignment]
    factor = store_scale(new_scales, peaks, out.dtype.element_ty)
    for chunk in tl.static_range(chunks):
        _store_runs(out + row * LAYOUT.columns, held[chunk][0], held[chunk][1] * factor, LAYOUT.columns)


_launcher, _operand_launcher = Launcher(unpack_kernel), Launcher(operand_kernel)


class _Layout(NamedTuple):
    columns: int
    row_bytes: int
    scales_start: int
    codes_start: int
    low: int
    high: int
    levels: str
    scales: str
    group: int


@functools.cache
def layout_of(row_bytes: int, bits: int, levels: str, scales: str, group: int) -> _Layout:
    packing = Packing(bits, levels, scales, group)
    columns = packing.columns(row_bytes)
    starts = packing.table_bytes, packing.codes_start(columns)
    return _Layout(columns, row_bytes, *starts, *PLANES[bits], levels, scales, group)


def _launch(
    packed: torch.Tensor,
    row_scales: torch.Tensor | None,
    bits: int,
    levels: str,
    scales: str,
    group: int,
    dtype: torch.dtype,
) -> torch.Tensor:
    layout = layout_of(packed.shape[1], bits, levels, scales, group)
    out, factors = packed.new_empty((len(packed), layout.columns), dtype=dtype), row_scales
    factors = None if factors is None else factors.contiguous()
    grid = len(packed), -(-layout.columns // (16 * _RUNS)), 1
    _launcher(grid, _RUNS // 32, out, packed.contiguous(), factors, layout, _RUNS)
    return out


def _launch_operand(
    packed: torch.Tensor,
    row_scales: torch.Tensor,
    bits: int,
    levels: str,
    scales: str,
    group: int,
    dtype: torch.dtype,
    rotation: int,
) -> tuple[torch.Tensor, torch.Tensor]:
    layout, rows = layout_of(packed.shape[1], bits, levels, scales, group), len(packed)
    out, new_scales = packed.new_empty((rows, layout.columns), dtype=dtype), row_scales.new_empty(rows)
    _, warps = tiling(layout.columns, quantize=True)
    _operand_launcher(
        (rows, 1, 1), warps, out, new_scales, packed.contiguous(), row_scales.contiguous(), rotation, layout, 32 * warps
    )
    return out, new_scales


unpack = Operation("unpack", reference, _launch)
unpack_operand = Operation("unpack_operand", _operand_reference, _launch_operand)
