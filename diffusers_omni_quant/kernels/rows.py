"""What the kernels that work on one token at a time share: addressing, and rounding a row to 8 bits.

They take [batch, tokens, width] tensors with any outer strides, and run one program per token. A kernel that can
quantize takes the fields of a `RowCode` as its last arguments, and returns (values, scales).
"""

from __future__ import annotations

from typing import NamedTuple

import torch

from .rotation import rotated
from .runtime import jit, tl

PEAKS = {torch.float8_e4m3fn: 448.0, torch.int8: 127.0}
SMALLEST_PEAK = 1e-30  # A row of zeros gets a scale whose reciprocal is still finite.


class RowCode(NamedTuple):
    """How rows enter a product: rotated in runs of `rotation` columns, then scaled to the peak of `dtype`."""

    dtype: torch.dtype | None
    rotation: int = 1


UNQUANTIZED = RowCode(None)  # Such rows keep their dtype, and their scales are empty.
E4M3 = RowCode(torch.float8_e4m3fn)


def finish_rows(values: torch.Tensor, dtype: torch.dtype, code: RowCode) -> tuple[torch.Tensor, torch.Tensor]:
    """The torch reference of a kernel's last step: rows of floats to `dtype`, or to `code` with a scale each."""
    if code.dtype is None:
        return values.to(dtype, copy=True).contiguous(), values.new_empty(0)
    values = rotated(values, code.rotation)
    scales = row_scales(values, code.dtype)
    return rounded(values, scales, code.dtype), scales


def row_scales(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return values.abs().amax(-1, keepdim=True).float().clamp_min(SMALLEST_PEAK) * (1 / PEAKS[dtype])


def rounded(values: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    scaled = (values * scales.reciprocal()).clamp_(-PEAKS[dtype], PEAKS[dtype])
    return (scaled if dtype.is_floating_point else scaled.round_()).to(dtype).contiguous()


def empty_rows(like: torch.Tensor, width: int, dtype: torch.dtype | None) -> tuple[torch.Tensor, torch.Tensor]:
    (batch, tokens, _), device = like.shape, like.device
    values = torch.empty(batch, tokens, width, dtype=dtype or like.dtype, device=device)
    return values, torch.empty(*(0,) if dtype is None else (batch, tokens, 1), dtype=torch.float32, device=device)


def strided(x: torch.Tensor | None, shape: tuple[int, ...]) -> tuple[torch.Tensor | None, int, int]:
    """A kernel argument: the tensor, and its batch and token strides, which are 0 where it broadcasts to `shape`."""
    if x is None:
        return None, 0, 0
    batch_stride, token_stride, column_stride = x.stride()
    if column_stride != 1:
        x = x.contiguous()
        batch_stride, token_stride, _ = x.stride()
    batch, tokens, width = x.shape
    if batch not in (1, shape[0]) or tokens not in (1, shape[1]) or width != shape[2]:
        raise ValueError(f"A tensor of shape {tuple(x.shape)} does not broadcast to {tuple(shape)}.")
    return x, batch_stride if batch > 1 else 0, token_stride if tokens > 1 else 0


def table_shape(x: torch.Tensor, table: torch.Tensor | None, index: torch.Tensor | None) -> tuple[int, ...]:
    """The shape that a modulation broadcasts to. With `index`, it has the rows among which each token picks one."""
    if index is None or table is None:
        return x.shape
    if index.shape != x.shape[1:2] or not index.is_contiguous():
        raise ValueError(f"An index of shape {tuple(index.shape)} does not list the tokens of {tuple(x.shape)}.")
    return x.shape[0], table.shape[1], x.shape[2]


def picked(table: torch.Tensor, index: torch.Tensor | None) -> torch.Tensor:
    return table if index is None else table[:, index.long()]


def whole_row_tiling(width: int) -> tuple[int, int]:
    """Block size and warps for a kernel that holds a row in one block."""
    block = 1 << (width - 1).bit_length()
    return block, min(max(block // 1024, 1), 16)


@jit
def row_offset(batch_stride: tl.tensor, token_stride: tl.tensor) -> tl.tensor:
    return tl.program_id(1).to(tl.int64) * batch_stride + tl.program_id(0).to(tl.int64) * token_stride


@jit
def picked_offset(batch_stride: tl.tensor, token_stride: tl.tensor, index: tl.tensor) -> tl.tensor:
    token = tl.program_id(0) if index is None else tl.load(index + tl.program_id(0))
    return tl.program_id(1).to(tl.int64) * batch_stride + token.to(tl.int64) * token_stride


@jit
def row_index() -> tl.tensor:
    return tl.program_id(1).to(tl.int64) * tl.num_programs(0) + tl.program_id(0)


@jit
def load_row(start: tl.tensor, columns: tl.tensor, width: tl.tensor) -> tl.tensor:
    return tl.load(start + columns, mask=columns < width, other=0.0).to(tl.float32)


@jit
def store_scale(scales: tl.tensor, magnitudes: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Store this row's scale, as `row_scales` gives it, and return the factor that brings the row into range."""
    # INT8 has no NaN, so the scale has to carry it. Among integers, its bits are the greatest.
    peak = tl.max(magnitudes.to(tl.int32, bitcast=True)).to(tl.float32, bitcast=True)
    scale = tl.maximum(peak, 1e-30, tl.PropagateNan.ALL) * (1 / (127.0 if dtype == tl.int8 else 448.0))
    tl.store(scales + row_index(), scale)
    return tl.div_rn(1.0, scale)


@jit
def round_to(values: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    if dtype == tl.int8:
        # Adding 1.5 * 2^23 leaves the nearest integer in the low bits, and spares the scarce conversion units.
        values = (values + 12582912.0).to(tl.int32, bitcast=True)
    return values.to(dtype)
