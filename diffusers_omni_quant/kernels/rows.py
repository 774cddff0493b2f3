"""What the kernels that work on one token at a time share: addressing, and the FP8 scale of a row.

They take [batch, tokens, width] tensors with any outer strides, and run one program per token.
A kernel that can quantize returns (values, scales); with quantization off, the scales are empty.
"""

from __future__ import annotations

import torch

from .runtime import jit, tl

FP8_MAX = 448.0
SMALLEST_PEAK = 1e-30  # A row of zeros gets a scale whose reciprocal is still finite.


def finish_rows(values: torch.Tensor, dtype: torch.dtype, quantize: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """The torch reference of a kernel's last step: float32 rows to `dtype`, or to E4M3 with a scale each."""
    if not quantize:
        return values.to(dtype, copy=True).contiguous(), values.new_empty(0)
    scales = row_scales(values)
    scaled = (values * scales.reciprocal()).clamp_(-FP8_MAX, FP8_MAX)
    return scaled.to(torch.float8_e4m3fn).contiguous(), scales


def row_scales(values: torch.Tensor) -> torch.Tensor:
    return values.abs().amax(-1, keepdim=True).float().clamp_min(SMALLEST_PEAK) * (1 / FP8_MAX)


def empty_rows(like: torch.Tensor, width: int, quantize: bool) -> tuple[torch.Tensor, torch.Tensor]:
    (batch, tokens, _), device = like.shape, like.device
    values = torch.empty(batch, tokens, width, dtype=torch.float8_e4m3fn if quantize else like.dtype, device=device)
    scales_shape = (batch, tokens, 1) if quantize else (0,)
    return values, torch.empty(*scales_shape, dtype=torch.float32, device=device)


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


def whole_row_tiling(width: int) -> tuple[int, int]:
    """Block size and warps for a kernel that holds a row in one block."""
    block = 1 << (width - 1).bit_length()
    return block, min(max(block // 1024, 1), 16)


@jit
def row_offset(batch_stride: tl.tensor, token_stride: tl.tensor) -> tl.tensor:
    return tl.program_id(1).to(tl.int64) * batch_stride + tl.program_id(0).to(tl.int64) * token_stride


@jit
def row_index() -> tl.tensor:
    return tl.program_id(1).to(tl.int64) * tl.num_programs(0) + tl.program_id(0)


@jit
def load_row(start: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.load(start + columns, mask=columns < WIDTH, other=0.0).to(tl.float32)


@jit
def store_scale(scales: tl.tensor, peak: tl.tensor) -> tl.tensor:
    """Store this row's scale, as `row_scales` gives it, and return the factor that brings the row into range."""
    scale = tl.maximum(peak, 1e-30) * (1 / 448.0)
    tl.store(scales + row_index(), scale)
    return tl.div_rn(1.0, scale)
