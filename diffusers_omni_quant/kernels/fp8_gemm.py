"""The FP8 matrix product with a scale per token and per output row, and whether a device can run it."""

from __future__ import annotations

import functools

import torch

from .activate import quantize_tokens
from .runtime import Operation

ALIGNMENT = 16  # Both of a weight's dimensions must be multiples of this.
_FEW_ROWS = 256


def _reference(
    rows: torch.Tensor,
    row_scales: torch.Tensor,
    weight: torch.Tensor,
    weight_scales: torch.Tensor,
    bias: torch.Tensor | None,
    dtype: torch.dtype,
) -> torch.Tensor:
    out = (rows.float() @ weight.view(torch.float8_e4m3fn).float().t()) * row_scales * weight_scales
    return (out if bias is None else out + bias).to(dtype)


def _launch(
    rows: torch.Tensor,
    row_scales: torch.Tensor,
    weight: torch.Tensor,
    weight_scales: torch.Tensor,
    bias: torch.Tensor | None,
    dtype: torch.dtype,
) -> torch.Tensor:
    # bfloat16 is the one output type that every build's row-wise product has, and it cannot overflow early.
    inner_bias = bias if dtype == torch.bfloat16 else None
    columns, column_scales = weight.view(torch.float8_e4m3fn).t(), weight_scales.view(1, -1)
    try:
        out = torch._scaled_mm(rows, columns, row_scales, column_scales, inner_bias, None, torch.bfloat16, True)
    except RuntimeError:
        # Some cuBLAS releases have no algorithm for certain weights against few rows.
        count = rows.shape[0]
        if count > _FEW_ROWS:
            raise
        padding = (0, 0, 0, 2 * _FEW_ROWS - count)
        rows = torch.nn.functional.pad(rows.view(torch.uint8), padding).view(rows.dtype)
        row_scales = torch.nn.functional.pad(row_scales, padding)
        out = torch._scaled_mm(rows, columns, row_scales, column_scales, inner_bias, None, torch.bfloat16, True)[:count]
    if dtype == torch.bfloat16:
        return out
    return out.to(dtype) if bias is None else torch.add(out, bias, out=out.new_empty(out.shape, dtype=dtype))


fp8_gemm = Operation("fp8_gemm", _reference, _launch)


@functools.cache
def has_fp8_units(device: torch.device) -> bool:
    # ROCm reports capabilities on another scale, and its FP8 units use another encoding.
    return device.type == "cuda" and torch.version.hip is None and torch.cuda.get_device_capability(device) >= (8, 9)


@functools.cache
def _probe(device: torch.device) -> None:
    """Run one small product, so that a build which cannot is found out before a layer relies on it."""
    ones = torch.ones(2 * _FEW_ROWS, 64, device=device)
    values, scales = quantize_tokens.reference(ones)
    fp8_gemm.run(values, scales, values.view(torch.uint8), scales.flatten(), None, torch.bfloat16)


@torch.compiler.assume_constant_result
def fp8_obstacle(device: torch.device) -> str | None:
    """Why activations stay unquantized on `device`, or None if FP8 products run there."""
    if not has_fp8_units(device):
        return f"no FP8 units on {device}"
    _probe(device)
    return quantize_tokens.obstacle(device) or fp8_gemm.obstacle(device)
