"""`x + gate * update`, where the update may pass an RMSNorm first and the sum may be clipped to float16's range.

With `index`, each token takes that row of the gate.
"""

from __future__ import annotations

from typing import Any

import torch

from .gradients import by_table_row, first_order, pull_back, require_frozen
from .launcher import Launcher
from .norm import through_rms
from .rows import load_row, picked, picked_offset, row_index, row_offset, strided, table_shape, whole_row_tiling
from .runtime import Operation, jit, tl

_FEW_ROWS = 8


def _reference(
    x: torch.Tensor,
    update: torch.Tensor,
    gate: torch.Tensor | None,
    norm_weight: torch.Tensor | None,
    eps: float,
    clip: bool,
    index: torch.Tensor | None = None,
) -> torch.Tensor:
    values = update.float()
    if norm_weight is not None:
        values = values * torch.rsqrt(values.square().mean(-1, keepdim=True) + eps) * norm_weight
    if gate is not None:
        values = values * picked(gate, index)
    values = values + x
    return (values.clamp(-65504, 65504) if clip else values).to(x.dtype).contiguous()


@jit
def residual_kernel(
    out: tl.tensor, norm_weight: tl.tensor, index: tl.tensor,
    x: tl.tensor, x_batch: tl.tensor, x_token: tl.tensor,
    update: tl.tensor, update_batch: tl.tensor, update_token: tl.tensor,
    gate: tl.tensor, gate_batch: tl.tensor, gate_token: tl.tensor,
    EPS: tl.constexpr, CLIP: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    columns = tl.arange(0, BLOCK)
    values = load_row(update + row_offset(update_batch, update_token), columns, WIDTH)
    stream = load_row(x + row_offset(x_batch, x_token), columns, WIDTH)
    if norm_weight is not None:
        values *= tl.rsqrt(tl.sum(values * values) / WIDTH + EPS) * load_row(norm_weight, columns, WIDTH)
    if gate is not None:
        values *= load_row(gate + picked_offset(gate_batch, gate_token, index), columns, WIDTH)
    values += stream
    if CLIP:
        values = tl.clamp(values, -65504.0, 65504.0, propagate_nan=tl.PropagateNan.ALL)
    tl.store(out + row_index() * WIDTH + columns, values.to(out.dtype.element_ty), mask=columns < WIDTH)


_launcher = Launcher(residual_kernel)


def _launch(
    x: torch.Tensor,
    update: torch.Tensor,
    gate: torch.Tensor | None,
    norm_weight: torch.Tensor | None,
    eps: float,
    clip: bool,
    index: torch.Tensor | None = None,
) -> torch.Tensor:
    batch, tokens, width = x.shape
    out = x.new_empty(x.shape)
    (block, warps), rows = whole_row_tiling(width), table_shape(x, gate, index)
    _launcher(
        (tokens, batch, 1), warps,
        out, norm_weight, index, *strided(x, x.shape), *strided(update, x.shape), *strided(gate, rows),
        eps, clip, width, block,
    )  # fmt: skip
    return out


gated_residual = Operation("gated_residual", _reference, _launch)


def _backward_reference(
    gradient: torch.Tensor,
    update: torch.Tensor | None,
    gate: torch.Tensor | None,
    norm_weight: torch.Tensor | None,
    eps: float,
    index: torch.Tensor | None,
    with_share: bool,
) -> list[torch.Tensor]:
    """The update's gradient, and `with_share` each token's share in the gate's. Only that and a norm need `update`."""
    zeros = torch.zeros_like(gradient, dtype=torch.float32)
    update = zeros if update is None else update.float()
    found = pull_back(lambda update: _reference(zeros, update, gate, norm_weight, eps, False, index), gradient, update)
    if with_share:
        found.append(gradient * _reference(zeros, update, None, norm_weight, eps, False))
    return [each.to(gradient.dtype).contiguous() for each in found]


@jit
def residual_backward_kernel(
    out: tl.tensor, gate_share: tl.tensor, norm_weight: tl.tensor, index: tl.tensor,
    gradient: tl.tensor, gradient_batch: tl.tensor, gradient_token: tl.tensor,
    update: tl.tensor, update_batch: tl.tensor, update_token: tl.tensor,
    gate: tl.tensor, gate_batch: tl.tensor, gate_token: tl.tensor,
    EPS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    columns = tl.arange(0, BLOCK)
    dtype: tl.constexpr = out.dtype.element_ty
    target, inside = row_index() * WIDTH + columns, columns < WIDTH
    values = load_row(gradient + row_offset(gradient_batch, gradient_token), columns, WIDTH)
    if update is not None:
        added = load_row(update + row_offset(update_batch, update_token), columns, WIDTH)
    if norm_weight is not None:
        factor = tl.rsqrt(tl.sum(added * added) / WIDTH + EPS)
        added *= factor
        values *= load_row(norm_weight, columns, WIDTH)
    if gate_share is not None:
        tl.store(gate_share + target, (values * added).to(dtype), mask=inside)
    if gate is not None:
        values *= load_row(gate + picked_offset(gate_batch, gate_token, index), columns, WIDTH)
    if norm_weight is not None:
        values = through_rms(values, added, factor, WIDTH)
    tl.store(out + target, values.to(dtype), mask=inside)


_backward_launcher = Launcher(residual_backward_kernel)


def _launch_backward(
    gradient: torch.Tensor,
    update: torch.Tensor | None,
    gate: torch.Tensor | None,
    norm_weight: torch.Tensor | None,
    eps: float,
    index: torch.Tensor | None,
    with_share: bool,
) -> list[torch.Tensor]:
    batch, tokens, width = shape = gradient.shape
    found, (block, warps) = [gradient.new_empty(shape) for _ in range(1 + with_share)], whole_row_tiling(width)
    _backward_launcher(
        (tokens, batch, 1), warps, found[0], found[1] if with_share else None, norm_weight, index,
        *strided(gradient, shape), *strided(update, shape), *strided(gate, table_shape(gradient, gate, index)),
        eps, width, block,
    )  # fmt: skip
    return found


residual_backward = Operation("residual_backward", _backward_reference, _launch_backward)


class _GatedResidual(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> torch.Tensor:
        _, update, gate, norm_weight, ctx.eps, clip, index = arguments
        require_frozen("a norm's weight", norm_weight)
        out = gated_residual.run(*arguments)
        needs_update = norm_weight is not None or ctx.needs_input_grad[2]
        tensors = update if needs_update else None, gate, norm_weight, index, out.abs() == 65504 if clip else None
        # Checkpointing recomputes a block up to the last tensor that is saved. If a few rows are all that is needed,
        # and are kept out of its sight, it stops before the block's last product.
        ctx.kept = None if needs_update or clip or (gate is not None and gate.shape[1] > _FEW_ROWS) else tensors
        if ctx.kept is None:
            ctx.save_for_backward(*tensors)
        return out

    @first_order
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
        (update, gate, norm_weight, index, clipped), for_gate = ctx.kept or ctx.saved_tensors, ctx.needs_input_grad[2]
        if clipped is not None:
            gradient = gradient.masked_fill(clipped, 0)
        if gate is None and norm_weight is None:
            return gradient, gradient
        found = residual_backward.run(gradient, update, gate, norm_weight, ctx.eps, index, for_gate)
        return gradient, found[0], by_table_row(found[1], gate.shape, index) if for_gate else None


gated_residual.differentiably = _GatedResidual.apply
