"""The product of two 8-bit matrices, with a scale for each row of either and the bias in its epilogue.

The portable form takes any shape and layout, and INT8 or E4M3. Large products on Hopper take the form in
`scaled_gemm_hopper.py`. Sums of integers are exact, so the form and the tiles never change an INT8 result.

`rows` is [..., depth], and `weight` holds bytes of the same type, whatever its own dtype: each view costs CPU time.
With `hidden` of [..., rank] and `up` of [width, rank], the epilogue also adds `hidden @ up.T`, which is an adapter's
second half. The output is then written once, and rounded once.
"""

from __future__ import annotations

import functools
from typing import Any

import torch

from . import tiles
from .launcher import Launcher
from .runtime import failure, jit, note_failure, tl
from .tiles import corner

HOPPER_FORM = "The Hopper form of the 8-bit product"
# Outputs. Below about two tiles for each multiprocessor, the portable form is as fast, and cheaper to launch.
_FEWEST_FOR_HOPPER = 2**23
_HIGHEST_RANK = 256  # In the portable form's epilogue, whose loop is unrolled.


def reference(
    rows: torch.Tensor,
    row_scales: torch.Tensor,
    weight: torch.Tensor,
    weight_scales: torch.Tensor,
    bias: torch.Tensor | None,
    dtype: torch.dtype,
    hidden: torch.Tensor | None = None,
    up: torch.Tensor | None = None,
) -> torch.Tensor:
    with torch.autocast(rows.device.type, enabled=False):
        out = (rows.float() @ weight.view(rows.dtype).float().t()) * row_scales * weight_scales.view(1, -1)
        if hidden is not None and up is not None:
            out = out + hidden.float() @ up.float().t()
    return (out if bias is None else out + bias).to(dtype)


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


@jit
def _updated(
    values: tl.tensor, top: tl.tensor, left: tl.tensor,
    hidden: tl.tensor, up: tl.tensor, hidden_token: tl.tensor, tokens: tl.tensor, width: tl.tensor, RANK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    if RANK > 0:
        step: tl.constexpr = 16 if RANK <= 16 else 32 if RANK <= 32 else 64
        hidden += tl.minimum(top + tl.arange(0, values.shape[0]), tokens - 1).to(tl.int64)[:, None] * hidden_token
        up += tl.minimum(left + tl.arange(0, values.shape[1]), width - 1)[:, None] * RANK
        for start in tl.static_range(0, RANK, step):
            ranks = start + tl.arange(0, step)[None, :]
            inputs = tl.load(hidden + ranks, mask=ranks < RANK, other=0.0)
            values = tl.dot(inputs, tl.load(up + ranks, mask=ranks < RANK, other=0.0).T, values)
    return values


@jit(do_not_specialize=["tokens", "size_class"])
def portable_kernel(
    out: tl.tensor, x: tl.tensor, weight: tl.tensor, x_scales: tl.tensor, scales: tl.tensor, bias: tl.tensor,
    hidden: tl.tensor, up: tl.tensor, hidden_token: tl.tensor, RANK: tl.constexpr,
    tokens: tl.tensor, width: tl.tensor, depth: tl.tensor, size_class: tl.tensor,
    RAGGED: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """`size_class` only tells Triton's tuner which row counts share a choice of tiles."""
    top, left = corner(tl.program_id(0), tokens, width, ROWS, COLUMNS)
    rows, columns, steps = top + tl.arange(0, ROWS), left + tl.arange(0, COLUMNS), tl.arange(0, STEP)
    # Past the edge the last row is read again, which keeps masks out of the loop.
    x += tl.minimum(rows, tokens - 1).to(tl.int64)[:, None] * depth + steps[None, :]
    weight = weight.to(x.dtype) + tl.minimum(columns, width - 1).to(tl.int64)[:, None] * depth + steps[None, :]
    total = tl.zeros((ROWS, COLUMNS), tl.int32 if x.dtype.element_ty == tl.int8 else tl.float32)
    tl.assume(depth > 0)  # A way around the loop would spill registers on sm_120.
    for start in range(0, depth, STEP):
        if RAGGED:
            inputs = tl.load(x + start, mask=steps[None, :] < depth - start, other=0.0)
            weights = tl.load(weight + start, mask=steps[None, :] < depth - start, other=0.0)
        else:
            inputs, weights = tl.load(x + start), tl.load(weight + start)
        # Loaded as [STEP, COLUMNS], the weights would spill registers on sm_86 and sm_89 from Triton 3.8 on.
        total = tl.dot(inputs, weights.T, total, out_dtype=total.dtype)
    values = _scaled(total, top, left, x_scales, scales, bias, tokens, width)
    values = _updated(values, top, left, hidden, up, hidden_token, tokens, width, RANK).to(out.dtype.element_ty)
    inside = (rows < tokens)[:, None] & (columns < width)[None, :]
    tl.store(out + rows.to(tl.int64)[:, None] * width + columns[None, :], values, mask=inside)


_launcher = Launcher(portable_kernel)
_chosen: dict[tuple[Any, ...], tiles.Tile] = {}


def launch_portable(
    out: torch.Tensor, x: torch.Tensor, weight: torch.Tensor,
    x_scales: torch.Tensor, scales: torch.Tensor, bias: torch.Tensor | None,
    hidden: torch.Tensor | None = None, up: torch.Tensor | None = None,
) -> None:  # fmt: skip
    width, depth = weight.shape
    tokens = out.numel() // width
    size_class = tiles.size_class(tokens)
    stride, rank = (0, 0) if hidden is None else (hidden.stride(0), hidden.shape[1])
    arguments = (
        out, x, weight, x_scales, scales, bias, hidden, up, stride, rank,
        tokens, width, depth, size_class, depth % tiles.LONGEST_STEP != 0,
    )  # fmt: skip
    if (tile := tiles.measured(out.device, tokens, width)) is None:
        key = (out.device, x.dtype, width, depth, size_class, rank)
        tile = _chosen[key] = _chosen.get(key) or tiles.fastest(portable_kernel, arguments, tokens, width)
    rows, columns, step, warps, stages = tile
    _launcher((-(-tokens // rows) * -(-width // columns), 1, 1), warps, *arguments, rows, columns, step, stages=stages)


@functools.cache
def _hopper_form() -> Any:
    from . import scaled_gemm_hopper

    return scaled_gemm_hopper


def _suits_hopper(out: torch.Tensor, x: torch.Tensor, weight: torch.Tensor) -> bool:
    return (
        out.numel() >= _FEWEST_FOR_HOPPER
        and tiles.is_hopper(out.device)
        and out.itemsize == 2
        and failure(HOPPER_FORM) is None
        and all(each.data_ptr() % 16 == each.shape[-1] * each.itemsize % 16 == 0 for each in (out, x, weight))
    )


def _as_rows(out: torch.Tensor, hidden: torch.Tensor, up: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    (*tokens, rank), (width, up_rank) = hidden.shape, up.shape
    if out.shape != (*tokens, width) or rank != up_rank:
        raise ValueError(f"An adapter's matrix of shape {(width, up_rank)} does not fit its input or its layer.")
    rows = hidden.reshape(-1, rank)
    return rows if rows.stride(1) == 1 else rows.contiguous(), up.contiguous()


def add_update(out: torch.Tensor, hidden: torch.Tensor | None, up: torch.Tensor | None) -> torch.Tensor:
    """In a pass of its own, for what no epilogue takes."""
    if hidden is not None and up is not None:
        out.view(-1, out.shape[-1]).addmm_(hidden.reshape(-1, hidden.shape[-1]), up.t())
    return out


def launch(
    rows: torch.Tensor,
    row_scales: torch.Tensor,
    weight: torch.Tensor,
    weight_scales: torch.Tensor,
    bias: torch.Tensor | None,
    dtype: torch.dtype,
    hidden: torch.Tensor | None = None,
    up: torch.Tensor | None = None,
) -> torch.Tensor:
    (*tokens, depth), (width, weight_depth) = rows.shape, weight.shape
    if not 0 < depth == weight_depth or (bias is not None and bias.numel() != width):
        raise ValueError(f"A weight of shape {(width, weight_depth)} does not fit its input or its bias.")
    out = torch.empty(*tokens, width, dtype=dtype, device=rows.device)
    rows, weight = rows.contiguous(), weight.contiguous()
    if not out.numel():
        return out
    if hidden is not None and up is not None:
        hidden, up = _as_rows(out, hidden, up)
    others = row_scales.contiguous(), weight_scales.contiguous(), None if bias is None else bias.contiguous()
    if _suits_hopper(out, rows, weight):
        try:
            _hopper_form().launch(tiles.multiprocessors(out.device), out, rows, weight, *others, hidden, up)
            return out
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # Gluon is experimental, and a release may change it.
            note_failure(HOPPER_FORM, error)
    # Tensor cores would round a float32 adapter.
    if up is not None and up.shape[1] <= _HIGHEST_RANK and dtype.itemsize == 2:
        launch_portable(out, rows, weight, *others, hidden, up)
        return out
    launch_portable(out, rows, weight, *others)
    return add_update(out, hidden, up)
