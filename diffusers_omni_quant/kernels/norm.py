"""LayerNorm or RMSNorm, then `* (1 + scale) + shift`, quantized per token if asked.

With `index`, each token takes that row of the scale and the shift.
"""

from __future__ import annotations

import torch

from .launcher import Launcher
from .rotation import rotate
from .rows import (
    RowCode,
    empty_rows,
    finish_rows,
    load_row,
    picked,
    picked_offset,
    round_to,
    row_index,
    row_offset,
    store_scale,
    strided,
    table_shape,
    whole_row_tiling,
)
from .runtime import Operation, jit, tl


def _reference(
    x: torch.Tensor,
    weight: torch.Tensor | None,
    scale: torch.Tensor | None,
    shift: torch.Tensor | None,
    eps: float,
    center: bool,
    dtype: torch.dtype | None,
    rotation: int,
    index: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    values = x.float()
    if center:
        values = values - values.mean(-1, keepdim=True)
    values = values * torch.rsqrt(values.square().mean(-1, keepdim=True) + eps)
    if weight is not None:
        values = values * weight
    if scale is not None:
        values = values * (1 + picked(scale, index).float())
    if shift is not None:
        values = values + picked(shift, index)
    return finish_rows(values, x.dtype, RowCode(dtype, rotation))


@jit
def norm_kernel(
    out: tl.tensor, scales: tl.tensor, weight: tl.tensor, index: tl.tensor,
    x: tl.tensor, x_batch: tl.tensor, x_token: tl.tensor,
    scale: tl.tensor, scale_batch: tl.tensor, scale_token: tl.tensor,
    shift: tl.tensor, shift_batch: tl.tensor, shift_token: tl.tensor,
    EPS: tl.constexpr, CENTER: tl.constexpr, ROTATION: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    columns = tl.arange(0, BLOCK)
    values = load_row(x + row_offset(x_batch, x_token), columns, WIDTH)
    if CENTER:
        values = tl.where(columns < WIDTH, values - tl.sum(values) / WIDTH, 0.0)
    values *= tl.rsqrt(tl.sum(values * values) / WIDTH + EPS)
    if weight is not None:
        values *= load_row(weight, columns, WIDTH)
    if scale is not None:
        values *= 1 + load_row(scale + picked_offset(scale_batch, scale_token, index), columns, WIDTH)
    if shift is not None:
        values += load_row(shift + picked_offset(shift_batch, shift_token, index), columns, WIDTH)
    dtype: tl.constexpr = out.dtype.element_ty
    if dtype.primitive_bitwidth == 8:
        values = rotate(values, ROTATION)
        values *= store_scale(scales, tl.abs(values), dtype)
    tl.store(out + row_index() * WIDTH + columns, round_to(values, dtype), mask=columns < WIDTH)


_launcher = Launcher(norm_kernel)


def _launch(
    x: torch.Tensor,
    weight: torch.Tensor | None,
    scale: torch.Tensor | None,
    shift: torch.Tensor | None,
    eps: float,
    center: bool,
    dtype: torch.dtype | None,
    rotation: int,
    index: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    batch, tokens, width = x.shape
    out, scales = empty_rows(x, width, dtype)
    (block, warps), rows = whole_row_tiling(width), table_shape(x, scale, index)
    _launcher(
        (tokens, batch, 1), warps,
        out, scales, weight, index, *strided(x, x.shape), *strided(scale, rows), *strided(shift, rows),
        eps, center, rotation, width, block,
    )  # fmt: skip
    return out, scales


norm_modulate = Operation("norm_modulate", _reference, _launch)
