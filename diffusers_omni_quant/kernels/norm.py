"""LayerNorm or RMSNorm, then `* (1 + scale) + shift`, quantized per token if asked.

With `index`, each token takes that row of the scale and the shift.
"""

from __future__ import annotations

from typing import Any

import torch

from .gradients import by_table_row, first_order, of_rows, pull_back, require_frozen, with_carrier
from .launcher import Launcher
from .rotation import rotate, rotated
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


def _backward_reference(
    gradient: torch.Tensor,
    x: torch.Tensor,
    weight: torch.Tensor | None,
    scale: torch.Tensor | None,
    eps: float,
    center: bool,
    rotation: int,
    index: torch.Tensor | None,
    with_shares: bool,
) -> list[torch.Tensor]:
    """The gradient of `x`, and `with_shares` each token's share in those of the scale and the shift."""
    gradient = rotated(gradient.float(), rotation)
    found = pull_back(lambda x: _reference(x, weight, scale, None, eps, center, None, 1, index)[0], gradient, x)
    if with_shares:
        normed = _reference(x.float(), weight, None, None, eps, center, None, 1)[0]
        found += [each.to(x.dtype).contiguous() for each in (gradient * normed, gradient)]
    return found


@jit
def through_rms(gradient: tl.tensor, normed: tl.tensor, factor: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """The gradient of a row, from that of `normed`, which is the row times `factor`."""
    return (gradient - normed * (tl.sum(gradient * normed) / WIDTH)) * factor


@jit
def norm_backward_kernel(
    out: tl.tensor, scale_share: tl.tensor, shift_share: tl.tensor, weight: tl.tensor, index: tl.tensor,
    gradient: tl.tensor, gradient_batch: tl.tensor, gradient_token: tl.tensor,
    x: tl.tensor, x_batch: tl.tensor, x_token: tl.tensor,
    scale: tl.tensor, scale_batch: tl.tensor, scale_token: tl.tensor,
    EPS: tl.constexpr, CENTER: tl.constexpr, ROTATION: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    columns = tl.arange(0, BLOCK)
    dtype: tl.constexpr = out.dtype.element_ty
    target, inside = row_index() * WIDTH + columns, columns < WIDTH
    normed = load_row(x + row_offset(x_batch, x_token), columns, WIDTH)
    values = rotate(load_row(gradient + row_offset(gradient_batch, gradient_token), columns, WIDTH), ROTATION)
    if CENTER:
        normed = tl.where(inside, normed - tl.sum(normed) / WIDTH, 0.0)
    factor = tl.rsqrt(tl.sum(normed * normed) / WIDTH + EPS)
    normed *= factor
    if shift_share is not None:
        tl.store(shift_share + target, values.to(dtype), mask=inside)
    if weight is not None:
        values *= load_row(weight, columns, WIDTH)
    if scale_share is not None:
        tl.store(scale_share + target, (values * normed).to(dtype), mask=inside)
    if scale is not None:
        values *= 1 + load_row(scale + picked_offset(scale_batch, scale_token, index), columns, WIDTH)
    if CENTER:
        values -= tl.sum(values) / WIDTH
    tl.store(out + target, through_rms(values, normed, factor, WIDTH).to(dtype), mask=inside)


_backward_launcher = Launcher(norm_backward_kernel)


def _launch_backward(
    gradient: torch.Tensor,
    x: torch.Tensor,
    weight: torch.Tensor | None,
    scale: torch.Tensor | None,
    eps: float,
    center: bool,
    rotation: int,
    index: torch.Tensor | None,
    with_shares: bool,
) -> list[torch.Tensor]:
    batch, tokens, width = shape = x.shape
    found, (block, warps) = [x.new_empty(shape) for _ in range(3 if with_shares else 1)], whole_row_tiling(width)
    _backward_launcher(
        (tokens, batch, 1), min(2 * warps, 16), *(found if with_shares else (found[0], None, None)), weight, index,
        *strided(gradient, shape), *strided(x, shape), *strided(scale, table_shape(x, scale, index)),
        eps, center, rotation, width, block,
    )  # fmt: skip
    return found


norm_backward = Operation("norm_backward", _backward_reference, _launch_backward)


class _NormModulate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[torch.Tensor, ...]:
        x, weight, scale, shift, eps, center, dtype, rotation, index = arguments
        require_frozen("a norm's weight", weight)
        ctx.save_for_backward(x, weight, scale, index)
        ctx.settings, ctx.shift_shape = (eps, center, rotation if dtype else 1), None if shift is None else shift.shape
        return with_carrier(ctx, *norm_modulate.run(*arguments), x.dtype)

    @first_order
    def backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        (x, weight, scale, index), (for_scale, for_shift) = ctx.saved_tensors, ctx.needs_input_grad[2:4]
        found = norm_backward.run(of_rows(gradients), x, weight, scale, *ctx.settings, index, for_scale or for_shift)
        return (
            found[0],
            None,
            by_table_row(found[1], scale.shape, index) if for_scale else None,
            by_table_row(found[2], ctx.shift_shape, index) if for_shift else None,
        )


norm_modulate.differentiably = _NormModulate.apply
