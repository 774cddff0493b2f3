"""RMSNorm and rotary embedding of one projection, a whole token at a time.

It serves what `rope.py`'s tiles of a few heads cannot: a norm across the heads, a table for each head, and RoPE
of only a head's first channels.

`x` is [batch, tokens, heads, head size]. `weight` spans a head or the whole row, and the norm spans as much. The tables
are [batch or 1, tokens, heads or 1, n]. With `halves` 0, adjacent channels turn together and n is the head size.
Otherwise each of the first `halves` channels turns with the one `halves` further, and only as many entries are read.
"""

from __future__ import annotations

import torch

from .launcher import Launcher
from .rows import row_index, row_offset, strided, whole_row_tiling
from .runtime import Operation, jit, tl


def _reference(
    x: torch.Tensor, weight: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, eps: float, halves: int
) -> torch.Tensor:
    values = x.float().reshape(*x.shape[:2], -1, len(weight))
    values = (values * torch.rsqrt(values.square().mean(-1, keepdim=True) + eps) * weight).view(x.shape)
    if halves:
        first, second, rest = values.split([halves, halves, x.shape[3] - 2 * halves], -1)
        cos, sin = cos[..., :halves], sin[..., :halves]
        values = torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1)
    else:
        values = values * cos + torch.stack([-values[..., 1::2], values[..., 0::2]], -1).flatten(-2) * sin
    return values.to(x.dtype).contiguous()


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
