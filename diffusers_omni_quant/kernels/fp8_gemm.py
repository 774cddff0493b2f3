"""The FP8 matrix product, by torch where it has a sound one, and whether a device can run it."""

from __future__ import annotations

import functools
import sys

import torch

from ..common.private import private
from . import scaled_gemm, tiles
from .activate import quantize_tokens
from .rows import E4M3
from .runtime import Operation, note_failure

ALIGNMENT = 16  # Both of a weight's dimensions must be multiples of this.
_FEW_ROWS = 256
_SHALLOW = 4096
_scaled_mm = private(torch, "_scaled_mm", "torch's FP8 product")


def torch_product(
    rows: torch.Tensor,
    row_scales: torch.Tensor,
    weight: torch.Tensor,
    weight_scales: torch.Tensor,
    bias: torch.Tensor | None,
    dtype: torch.dtype,
) -> torch.Tensor:
    # bfloat16 is the one output type that every build's row-wise product has, and it cannot overflow early.
    inner_bias = bias if dtype == torch.bfloat16 else None
    columns, column_scales = weight.view(rows.dtype).t(), weight_scales.view(1, -1)
    shape = (*rows.shape[:-1], weight.shape[0])
    rows, row_scales = rows.view(-1, rows.shape[-1]), row_scales.view(-1, 1)
    try:
        out = _scaled_mm(rows, columns, row_scales, column_scales, inner_bias, None, torch.bfloat16, True)
    except RuntimeError:
        # Some cuBLAS releases have no algorithm for certain weights against few rows.
        count = rows.shape[0]
        if count > _FEW_ROWS:
            raise
        padding = (0, 0, 0, 2 * _FEW_ROWS - count)
        rows = torch.nn.functional.pad(rows.view(torch.uint8), padding).view(rows.dtype)
        row_scales = torch.nn.functional.pad(row_scales, padding)
        out = _scaled_mm(rows, columns, row_scales, column_scales, inner_bias, None, torch.bfloat16, True)[:count]
    out = out.view(shape)
    if dtype == torch.bfloat16:
        return out
    return out.to(dtype) if bias is None else torch.add(out, bias, out=out.new_empty(out.shape, dtype=dtype))


@functools.cache
def has_torch_product(device: torch.device) -> bool:
    # torch builds no row-wise product for Windows, and on sm_89 that of torch 2.11 ignores the current stream.
    if _scaled_mm is None or sys.platform == "win32" or torch.cuda.get_device_capability(device) == (8, 9):
        return False
    values, scales = quantize_tokens.reference(torch.ones(2 * _FEW_ROWS, 64, device=device), *E4M3)
    try:
        torch_product(values, scales, values, scales, None, torch.bfloat16)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        note_failure("torch's FP8 product", error)
        return False
    return True


def _launch(
    rows: torch.Tensor,
    row_scales: torch.Tensor,
    weight: torch.Tensor,
    weight_scales: torch.Tensor,
    bias: torch.Tensor | None,
    dtype: torch.dtype,
    hidden: torch.Tensor | None = None,
    up: torch.Tensor | None = None,
) -> torch.Tensor:
    width, depth = weight.shape
    # A small product takes the GPU less time than a call to cuBLAS takes the CPU, and ours is as fast there.
    is_small = row_scales.numel() * width <= tiles.FEW_OUTPUTS and depth <= _SHALLOW
    is_faster = (is_small or width <= tiles.THIN or up is not None) and tiles.is_hopper(rows.device)
    if is_faster or width % ALIGNMENT or not has_torch_product(rows.device):
        return scaled_gemm.launch(rows, row_scales, weight, weight_scales, bias, dtype, hidden, up)
    return scaled_gemm.add_update(torch_product(rows, row_scales, weight, weight_scales, bias, dtype), hidden, up)


fp8_gemm = Operation("fp8_gemm", scaled_gemm.reference, _launch)


@functools.cache
def _hardware_obstacle(device: torch.device) -> str | None:
    if device.type == "cuda" and torch.version.hip is not None:
        return "this package has no FP8 product for AMD GPUs"
    has_units = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9)
    return None if has_units else f"no FP8 units on {device}"


@torch.compiler.assume_constant_result
def fp8_obstacle(device: torch.device) -> str | None:
    """Why activations stay unquantized on `device`, or None if FP8 products run there."""
    return _hardware_obstacle(device) or quantize_tokens.obstacle(device) or fp8_gemm.obstacle(device)
