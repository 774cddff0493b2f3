"""RMSNorm and rotary embedding of one projection, a whole token at a time.

It serves what `rope.py`'s tiles of a few heads cannot: a norm across the heads, a table for each head, and RoPE
of only a head's first channels.

`x` is [batch, tokens, heads, head size]. `weight` spans a head or the whole row, and the norm spans as much. The tables
are [batch or 1, tokens, heads or 1, n]. With `halves` 0, adjacent channels turn together and n is the head size.
Otherwise each of the first `halves` channels turns with the one `halves` further, and only as many entries are read.
"""

from __future__ import annotations

from typing import Any

import torch

from .gradients import first_order, pull_back, require_frozen
from .launcher import Launcher
from .rows import row_index, row_offset, strided, whole_row_tiling
from .runtime import Operation, jit, tl


def _turned(values: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, halves: int) -> torch.Tensor:
    if not halves:
        return values * cos + torch.stack([-values[..., 1::2], values[..., 0::2]], -1).flatten(-2) * sin
    first, second, rest = values.split([halves, halves, values.shape[3] - 2 * halves], -1)
    cos, sin = cos[..., :halves], sin[..., :halves]
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1)


def _reference(
    x: torch.Tensor, weight: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, eps: float, halves: int
) -> torch.Tensor:
    values = x.float().reshape(*x.shape[:2], -1, len(weight))
    values = (values * torch.rsqrt(values.square().mean(-1, keepdim=True) + eps) * weight).view(x.shape)
    return _turned(values, cos, sin, halves).to(x.dtype).contiguous()


@jit
def _floats(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointers, mask=mask, other=0.0).to(tl.float32)


@jit
def row_rope_kernel(
    out: tl.tensor, weight: tl.tensor, x: tl.tensor, x_batch: tl.tensor, x_token: tl.tensor,
    cosine: tl.tensor, sine: tl.tensor, table_batch: tl.tensor, table_token: tl.tensor, table_head: tl.tensor,
    EPS: tl.constexpr, ACROSS: tl.constexpr, HALF: tl.constexpr,
    HEADS: tl.constexpr, SIZE: tl.constexpr, GROUP: tl.constexpr,
) -> None:  # fmt: skip
    heads = tl.arange(0, GROUP)[:, None]
    channels = tl.arange(0, SIZE)[None, :] + heads * 0
    columns, inside = heads * SIZE + channels, heads < HEADS
    x += row_offset(x_batch, x_token) + columns
    weight += columns if ACROSS else channels
    table = row_offset(table_batch, table_token) + heads.to(tl.int64) * table_head + channels
    values = _floats(x, inside)
    squares = tl.sum(values * values, 1)[:, None]
    factor = tl.rsqrt((tl.sum(squares) / HEADS if ACROSS else squares) / SIZE + EPS)
    values *= _floats(weight, inside)
    if HALF > 0:
        turns, is_first = inside & (channels < 2 * HALF), channels < HALF
        back = (channels >= HALF).to(tl.int32) * HALF  # With `where`, Triton 3.9 would load value by value.
        gap, table = HALF - 2 * back, table - back
        turned = _floats(x + gap, turns) * _floats(weight + gap, turns) * _floats(sine + table, turns)
        values = tl.where(turns, values * _floats(cosine + table, turns) + tl.where(is_first, -turned, turned), values)
    else:
        even, odd = tl.split(tl.reshape(values, (GROUP, SIZE // 2, 2)))
        turned = tl.reshape(tl.join(-odd, even), (GROUP, SIZE))
        values = values * _floats(cosine + table, inside) + turned * _floats(sine + table, inside)
    tl.store(out + row_index() * (HEADS * SIZE) + columns, (values * factor).to(out.dtype.element_ty), mask=inside)


_launcher = Launcher(row_rope_kernel)


def _launch(
    x: torch.Tensor, weight: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, eps: float, halves: int
) -> torch.Tensor:
    batch, tokens, heads, size = x.shape
    if len(weight) not in (size, heads * size) or 2 * halves > size or cos.shape[3] < (halves or size):
        raise ValueError(f"A norm or a rotary table does not fit {heads} heads of size {size}.")
    if cos.stride() != sin.stride() or cos.stride(3) != 1:
        cos, sin = cos.contiguous(), sin.contiguous()
    cos, sin = (table.expand(batch, tokens, heads, -1) for table in (cos, sin))
    out, (block, _) = x.new_empty(x.shape), whole_row_tiling(heads * size)
    _launcher(
        (tokens, batch, 1), max(block // 4096, 2),
        out, weight, *strided(x.flatten(2), (batch, tokens, heads * size)), cos, sin, *cos.stride()[:3],
        eps, len(weight) != size, halves, heads, size, block // size,
    )  # fmt: skip
    return out


row_rope = Operation("row_rope", _reference, _launch)


def _backward_reference(
    gradient: torch.Tensor,
    x: torch.Tensor,
    weight: torch.Tensor | None,
    cos: torch.Tensor,
    sin: torch.Tensor | None,
    eps: float,
    halves: int,
) -> torch.Tensor:
    """It serves `rope.py` too. So there may be no norm, and without `sin` the table holds (cos, sin) pairs."""
    if sin is None:
        cos, sin = cos[..., 0::2].repeat_interleave(2, -1), cos[..., 1::2].repeat_interleave(2, -1)
    if weight is None:
        return pull_back(lambda x: _turned(x, cos, sin, halves), gradient, x)[0]
    return pull_back(lambda x: _reference(x, weight, cos, sin, eps, halves), gradient, x)[0]


@jit
def rope_backward_kernel(
    out: tl.tensor, weight: tl.tensor, gradient: tl.tensor, gradient_batch: tl.tensor, gradient_token: tl.tensor,
    gradient_head: tl.tensor, x: tl.tensor, x_batch: tl.tensor, x_token: tl.tensor,
    cosine: tl.tensor, sine: tl.tensor, table_batch: tl.tensor, table_token: tl.tensor, table_head: tl.tensor,
    EPS: tl.constexpr, ACROSS: tl.constexpr, HALF: tl.constexpr,
    HEADS: tl.constexpr, SIZE: tl.constexpr, GROUP: tl.constexpr,
) -> None:  # fmt: skip
    heads = tl.program_id(2) * GROUP + tl.arange(0, GROUP)[:, None]
    channels = tl.arange(0, SIZE)[None, :] + heads * 0
    columns, inside = heads * SIZE + channels, heads < HEADS
    gradient += row_offset(gradient_batch, gradient_token) + heads.to(tl.int64) * gradient_head + channels
    table = row_offset(table_batch, table_token) + heads.to(tl.int64) * table_head + channels
    values = _floats(gradient, inside)
    if HALF > 0:
        turns, back = inside & (channels < 2 * HALF), (channels >= HALF).to(tl.int32) * HALF
        turned = _floats(gradient + (HALF - 2 * back), turns) * _floats(sine + (table - back), turns)
        turned = tl.where(channels < HALF, turned, -turned)
        values = tl.where(turns, values * _floats(cosine + (table - back), turns) + turned, values)
    else:
        even, odd = tl.split(tl.reshape(values, (GROUP, SIZE // 2, 2)))
        even_cos, odd_cos = tl.split(tl.reshape(_floats(cosine + table, inside), (GROUP, SIZE // 2, 2)))
        if sine is None:
            even_sin, odd_sin, odd_cos = odd_cos, odd_cos, even_cos
        else:
            even_sin, odd_sin = tl.split(tl.reshape(_floats(sine + table, inside), (GROUP, SIZE // 2, 2)))
        values = tl.reshape(tl.join(even * even_cos + odd * odd_sin, odd * odd_cos - even * even_sin), (GROUP, SIZE))
    if weight is not None:
        values *= _floats(weight + (columns if ACROSS else channels), inside)
        inputs = _floats(x + row_offset(x_batch, x_token) + columns, inside)
        squares, along = tl.sum(inputs * inputs, 1)[:, None], tl.sum(values * inputs, 1)[:, None]
        factor = tl.rsqrt((tl.sum(squares) / HEADS if ACROSS else squares) / SIZE + EPS)
        values = (values - inputs * ((tl.sum(along) / HEADS if ACROSS else along) / SIZE * factor * factor)) * factor
    tl.store(out + row_index() * (HEADS * SIZE) + columns, values.to(out.dtype.element_ty), mask=inside)


_backward_launcher = Launcher(rope_backward_kernel)


def _launch_backward(
    gradient: torch.Tensor,
    x: torch.Tensor,
    weight: torch.Tensor | None,
    cos: torch.Tensor,
    sin: torch.Tensor | None,
    eps: float,
    halves: int,
) -> torch.Tensor:
    batch, tokens, heads, size = x.shape
    if cos.stride(3) != 1 or (sin is not None and cos.stride() != sin.stride()):
        cos, sin = cos.contiguous(), None if sin is None else sin.contiguous()
    gradient = gradient if gradient.stride(3) == 1 else gradient.contiguous()
    across = weight is not None and len(weight) != size
    out, group = x.new_empty(x.shape), whole_row_tiling(heads)[0] if across else 8
    _backward_launcher(
        (tokens, batch, -(-heads // group)), min(max(group * size // 1024, 2), 16),
        out, weight, gradient, *gradient.stride()[:3], *strided(x.flatten(2), (batch, tokens, heads * size)),
        cos, sin, *cos.expand(batch, tokens, heads, -1).stride()[:3], eps, across, halves, heads, size, group,
    )  # fmt: skip
    return out


rope_backward = Operation("rope_backward", _backward_reference, _launch_backward)


class _RowRope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> torch.Tensor:
        x, weight, cos, sin, *ctx.settings = arguments
        require_frozen("a norm's weight", weight)
        require_frozen("the rotary embedding", cos, sin)
        ctx.save_for_backward(x, weight, cos, sin)
        return row_rope.run(*arguments)

    @first_order
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
        return (rope_backward.run(gradient, *ctx.saved_tensors, *ctx.settings),)


row_rope.differentiably = _RowRope.apply
