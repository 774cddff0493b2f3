"""`x + gate * update`, where the update may pass an RMSNorm first and the sum may be clipped to float16's range.

With `index`, each token takes that row of the gate.
"""

from __future__ import annotations

import torch

from .launcher import Launcher
from .rows import load_row, picked, picked_offset, row_index, row_offset, strided, table_shape, whole_row_tiling
from .runtime import Operation, jit, tl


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
