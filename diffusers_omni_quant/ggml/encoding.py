"""Turns a dense matrix into packed rows."""

from __future__ import annotations

import torch

from ..common.errors import InputError
from .feedback import Feedback
from .formats import FORMATS, row_bytes

ENCODABLE = tuple(name for name, layout in FORMATS.items() if layout.fit is not None)

# Weights per step. A step holds about six float32 copies of them and makes several hundred launches.
CPU_CHUNK = 2**18
ACCELERATOR_CHUNK = 2**23


@torch.no_grad()
def encode(
    weight: torch.Tensor, ggml_type: str, feedback: Feedback | None = None, *, wait: bool = True, chunk: int = 0
) -> torch.Tensor:
    """Float `[rows, columns]` to uint8 `[rows, row_bytes]`, on the same device.

    Without `feedback`, each weight gets the nearest value of its grid. Without `wait`, weights that are not finite
    raise nothing, and give scales that are not finite. `chunk` is the number of weights in a step.
    """
    layout = FORMATS.get(ggml_type)
    if layout is None or layout.fit is None or layout.pack is None:
        raise ValueError(f"There is no encoder for {ggml_type!r}. Choose from {', '.join(ENCODABLE)}.")
    if weight.ndim != 2 or not weight.is_floating_point():
        raise ValueError(f"Expected a matrix of floats, not {weight.dtype} of shape {tuple(weight.shape)}.")
    packed = weight.new_empty((len(weight), row_bytes(ggml_type, weight.shape[1])), dtype=torch.uint8)
    if weight.numel() == 0 or weight.is_meta:
        return packed

    finite, grids = weight.new_ones((), dtype=torch.bool), []
    step = max(1, (chunk or (CPU_CHUNK if weight.is_cpu else ACCELERATOR_CHUNK)) // weight.shape[1])
    targets = [rows.view(-1, layout.block_bytes) for rows in packed.split(step)]
    for rows, target in zip(weight.split(step), targets, strict=True):
        blocks = rows.reshape(-1, layout.block_size).float()
        finite &= blocks.isfinite().all()
        if feedback is None:
            grid = layout.fit(blocks, None)
            target.copy_(layout.pack(grid.nearest(blocks), *grid.fields))
        else:
            grids.append(layout.fit(blocks, feedback.importance.repeat(len(rows)).view_as(blocks)))
    if not wait and feedback is None:
        return packed.masked_fill_(~finite, 0xFF)
    if not finite:  # Asked last, because reading it waits for the device.
        raise InputError("The weight holds NaN or infinite values, which no block type can store.")
    if feedback is not None:  # It goes column by column, so it takes all the rows at once.
        for codes, grid, target in zip(feedback.round(weight, grids).split(step), grids, targets, strict=True):
            target.copy_(layout.pack(codes.reshape(-1, layout.block_size), *grid.fields))
    return packed
