"""The product of two 8-bit matrices, with a scale for each row of either and the bias in its epilogue.

The portable form takes any shape and layout, and INT8 or E4M3. Large INT8 products on Hopper take a persistent form
that loads by TMA. Sums of integers are exact, so the form and the tiles never change an INT8 result.

`rows` is [..., depth], and `weight` holds bytes of the same type, whatever its own dtype: each view costs the host.
"""

from __future__ import annotations

from typing import Any

import torch

from . import tiles
from .launcher import OPTIONS, Launcher
from .runtime import jit, tl

TMA_TILE = tiles.Tile(128, 256, 128, warps=8, stages=4)
# Outputs. Below about four tiles for each multiprocessor, the portable form is as fast, and cheaper to launch.
_FEWEST_FOR_TMA = 2**24


def reference(
    rows: torch.Tensor,
    row_scales: torch.Tensor,
    weight: torch.Tensor,
    weight_scales: torch.Tensor,
    bias: torch.Tensor | None,
    dtype: torch.dtype,
) -> torch.Tensor:
    with torch.autocast(rows.device.type, enabled=False):
        out = (rows.float() @ weight.view(rows.dtype).float().t()) * row_scales * weight_scales.view(1, -1)
    return (out if bias is None else out + bias).to(dtype)


@jit
def _corner(
    index: tl.tensor, tokens: tl.tensor, width: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Tiles go down a band of 16 before they go across, so that those in flight share their operands in L2."""
    per_band = 16 * tl.cdiv(width, COLUMNS)
    top = index // per_band * 16
    height = tl.minimum(tl.cdiv(tokens, ROWS) - top, 16)
    return (top + index % per_band % height) * ROWS, index % per_band // height * COLUMNS


@jit
def _scaled(
    total: tl.tensor, top: tl.tensor, left: tl.tensor,
    x_scales: tl.tensor, scales: tl.tensor, bias: tl.tensor, tokens: tl.tensor, width: tl.tensor,
) -> tl.tensor:  # fmt: skip
    rows, columns = top + tl.arange(0, total.shape[0]), left + tl.arange(0, total.shape[1])
    values = total.to(tl.float32) * tl.load(x_scales + rows, mask=rows < tokens, other=0.0)[:, None]
    values *= tl.load(scales + columns, mask=columns < width, other=0.0)[None, :]
    if bias is not None:
        values += tl.load(bias + columns, mask=columns < width, other=0.0).to(tl.float32)[None, :]
    return values


@jit(do_not_specialize=["tokens", "size_class"])
def portable_kernel(
    out: tl.tensor, x: tl.tensor, weight: tl.tensor, x_scales: tl.tensor, scales: tl.tensor, bias: tl.tensor,
    tokens: tl.tensor, width: tl.tensor, depth: tl.tensor, size_class: tl.tensor,
    RAGGED: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """`size_class` only tells Triton's tuner which row counts share a choice of tiles."""
    top, left = _corner(tl.program_id(0), tokens, width, ROWS, COLUMNS)
    rows, columns, steps = top + tl.arange(0, ROWS), left + tl.arange(0, COLUMNS), tl.arange(0, STEP)
    # Past the edge the last row is read again, which keeps masks out of the loop.
    x += tl.minimum(rows, tokens - 1).to(tl.int64)[:, None] * depth + steps[None, :]
    weight = weight.to(x.dtype) + tl.minimum(columns, width - 1).to(tl.int64)[:, None] * depth + steps[None, :]
    total = tl.zeros((ROWS, COLUMNS), tl.int32 if x.dtype.element_ty == tl.int8 else tl.float32)
    for start in range(0, depth, STEP):
        if RAGGED:
            inputs = tl.load(x + start, mask=steps[None, :] < depth - start, other=0.0)
            weights = tl.load(weight + start, mask=steps[None, :] < depth - start, other=0.0)
        else:
            inputs, weights = tl.load(x + start), tl.load(weight + start)
        # Loaded as [STEP, COLUMNS], the weights would spill registers on sm_86 and sm_89 from Triton 3.8 on.
        total = tl.dot(inputs, weights.T, total, out_dtype=total.dtype)
    values = _scaled(total, top, left, x_scales, scales, bias, tokens, width).to(out.dtype.element_ty)
    inside = (rows < tokens)[:, None] & (columns < width)[None, :]
    tl.store(out + rows.to(tl.int64)[:, None] * width + columns[None, :], values, mask=inside)


@jit(do_not_specialize=["tokens"])
def tma_kernel(
    out: tl.tensor, x: tl.tensor, weight: tl.tensor, x_scales: tl.tensor, scales: tl.tensor, bias: tl.tensor,
    tokens: tl.tensor, width: tl.tensor, depth: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    count = tl.cdiv(tokens, ROWS) * tl.cdiv(width, COLUMNS)
    for index in tl.range(tl.program_id(0), count, tl.num_programs(0), flatten=True):
        top, left = _corner(index, tokens, width, ROWS, COLUMNS)
        total = tl.zeros((ROWS, COLUMNS), tl.int32)
        for step in range(tl.cdiv(depth, STEP)):
            total = tl.dot(x.load([top, step * STEP]), weight.load([left, step * STEP]).T, total, out_dtype=tl.int32)
        # Storing half a tile at a time leaves shared memory for a fourth stage of loads.
        halves = tl.split(tl.permute(tl.reshape(total, (ROWS, 2, COLUMNS // 2)), (0, 2, 1)))
        for half in tl.static_range(2):
            start = left + half * (COLUMNS // 2)
            values = _scaled(halves[half], top, start, x_scales, scales, bias, tokens, width)
            out.store([top, start], values.to(out.dtype))


_launcher = Launcher(portable_kernel)
_chosen: dict[tuple[Any, ...], tiles.Tile] = {}


def launch_portable(out: torch.Tensor, x: torch.Tensor, *others: torch.Tensor | None) -> None:
    width, depth = out.shape[-1], x.shape[-1]
    tokens = out.numel() // width
    size_class = tiles.size_class(tokens)
    arguments = (out, x, *others, tokens, width, depth, size_class, depth % tiles.LONGEST_STEP != 0)
    if (tile := tiles.measured(out.device, tokens * width)) is None:
        key = (out.device, x.dtype, width, depth, size_class)
        tile = _chosen[key] = _chosen.get(key) or tiles.fastest(portable_kernel, arguments, tokens, width)
    rows, columns, step, warps, stages = tile
    _launcher((-(-tokens // rows) * -(-width // columns), 1, 1), warps, *arguments, rows, columns, step, stages=stages)


def launch_tma(
    programs: int, out: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, *others: torch.Tensor | None
) -> None:
    from triton.tools.tensor_descriptor import TensorDescriptor

    (width, depth), (rows, columns, step, warps, stages) = weight.shape, TMA_TILE
    tokens = out.numel() // width
    tma_kernel[(programs,)](
        TensorDescriptor(out, [tokens, width], [width, 1], [rows, columns // 2]),
        TensorDescriptor(x, [tokens, depth], [depth, 1], [rows, step]),
        TensorDescriptor(weight.view(x.dtype), [width, depth], [depth, 1], [columns, step]),
        *others, tokens, width, depth, rows, columns, step, num_warps=warps, num_stages=stages, **OPTIONS,
    )  # fmt: skip


def _suits_tma(out: torch.Tensor, x: torch.Tensor, weight: torch.Tensor) -> bool:
    return (
        out.numel() >= _FEWEST_FOR_TMA
        and tiles.is_hopper(out.device)
        and (x.dtype, out.itemsize) == (torch.int8, 2)
        and all(each.data_ptr() % 16 == each.shape[-1] * each.itemsize % 16 == 0 for each in (out, x, weight))
    )


def launch(
    rows: torch.Tensor,
    row_scales: torch.Tensor,
    weight: torch.Tensor,
    weight_scales: torch.Tensor,
    bias: torch.Tensor | None,
    dtype: torch.dtype,
) -> torch.Tensor:
    (*tokens, depth), (width, weight_depth) = rows.shape, weight.shape
    if depth != weight_depth or (bias is not None and bias.numel() != width):
        raise ValueError(f"A weight of shape {(width, weight_depth)} does not fit its input or its bias.")
    out = torch.empty(*tokens, width, dtype=dtype, device=rows.device)
    rows, weight = rows.contiguous(), weight.contiguous()
    others = row_scales.contiguous(), weight_scales.contiguous(), None if bias is None else bias.contiguous()
    if _suits_tma(out, rows, weight):
        launch_tma(tiles.multiprocessors(out.device), out, rows, weight, *others)
    elif out.numel():
        launch_portable(out, rows, weight, *others)
    return out
