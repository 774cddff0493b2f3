"""Rounds a weight's rows to 8 bits, to the very bytes of the torch reference, so that every machine makes the same.

`quantize_tokens` does not: it fuses a product with its rounding. It is also compiled for each width, and this once.
"""

from __future__ import annotations

import torch

from .rotation import rotate, rotated
from .rows import RowCode, finish_rows, load_row, round_to, row_scales, store_scale
from .runtime import Operation, jit, tl

_BLOCK, _WARPS = 2048, 8


def _reference(rows: torch.Tensor, dtype: torch.dtype, rotation: int) -> tuple[torch.Tensor, torch.Tensor]:
    values, scales = finish_rows(rows.float(), rows.dtype, RowCode(dtype, rotation))
    return values.view(torch.uint8), scales.flatten()


@jit
def _to_e4m3(values: tl.tensor) -> tl.tensor:
    """In integers, since older GPUs have no such conversion, or one that rounds twice."""
    size = tl.minimum(tl.abs(values), 448.0)
    bits = size.to(tl.int32, bitcast=True)
    normal = (bits + (bits >> 20 & 1) + (0x7FFFF - (120 << 23))) >> 20
    subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 15  # There a float's last bit is worth 2^-9.
    return tl.where(size < 0.015625, subnormal, normal) | (values.to(tl.int32, bitcast=True) >> 24 & 128)


@jit
def weight_rounding_kernel(
    out: tl.tensor, scales: tl.tensor, rows: tl.tensor, width: tl.tensor,
    IS_INT8: tl.constexpr, ROTATION: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * width
    peaks = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, width, BLOCK):
        values = rotate(load_row(rows + row, start + tl.arange(0, BLOCK), width), ROTATION)
        peaks = tl.maximum(peaks, tl.abs(values), tl.PropagateNan.ALL)
    factor = store_scale(scales, peaks, tl.int8 if IS_INT8 else tl.uint8)
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        values = rotate(load_row(rows + row, columns, width), ROTATION) * factor
        codes = round_to(values, tl.int8) if IS_INT8 else _to_e4m3(values)
        tl.store(out + row + columns, codes.to(tl.uint8), mask=columns < width)


def _launch(rows: torch.Tensor, dtype: torch.dtype, rotation: int) -> tuple[torch.Tensor, torch.Tensor]:
    rows = (rows if rows.itemsize in (2, 4) else rows.float()).contiguous()
    out, scales = rows.new_empty(rows.shape, dtype=torch.uint8), rows.new_empty(len(rows), dtype=torch.float32)
    weight_rounding_kernel[(len(rows),)](
        out, scales, rows, rows.shape[1], dtype == torch.int8, rotation, _BLOCK,
        num_warps=_WARPS, enable_fp_fusion=False,
    )  # fmt: skip
    return out, scales


def _scales_reference(rows: torch.Tensor, dtype: torch.dtype, rotation: int) -> torch.Tensor:
    return row_scales(rotated(rows.float(), rotation), dtype).flatten()


round_weight = Operation("round_weight", _reference, _launch)
weight_scales = Operation("weight_scales", _scales_reference, lambda *arguments: _launch(*arguments)[1])
