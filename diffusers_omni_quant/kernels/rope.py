"""RMSNorm per head and rotary embedding of queries and keys, with the streams of a joint attention concatenated.

Each list has one entry per stream. Projections are [batch, tokens, heads * head size]. A stream's table is a pair
of [batch or 1, tokens, head size] tables `cosines` and `sines`; if `sines` is empty, `cosines` holds complex
numbers as (cos, sin) pairs. The result is [query, key], and the joined value too if `values` is not empty.

Keys may have fewer heads than queries. With no weights there is no norm. Adjacent channels turn together, or
with `halves` each channel and the one half a head further, as in language models.
"""

from __future__ import annotations

from typing import Any

import torch

from .gradients import first_order, require_frozen
from .launcher import Launcher
from .row_rope import rope_backward
from .rows import row_offset, strided
from .runtime import Operation, jit, tl

HEADS_PER_PROGRAM = 8
WARPS = 2


def _reference(
    like: torch.Tensor,
    queries: list[torch.Tensor],
    keys: list[torch.Tensor],
    values: list[torch.Tensor],
    query_weights: list[torch.Tensor],
    key_weights: list[torch.Tensor],
    cosines: list[torch.Tensor],
    sines: list[torch.Tensor],
    eps: float,
    halves: bool,
) -> list[torch.Tensor]:
    head_size = cosines[0].shape[2]

    def roped(x: torch.Tensor, weights: list[torch.Tensor], stream: int) -> torch.Tensor:
        x = x.float().unflatten(-1, (-1, head_size))
        if weights:
            x = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weights[stream]
        cos = cosines[stream][:, :, None]
        if sines:
            sin = sines[stream][:, :, None]
        else:
            cos, sin = cos[..., 0::2].repeat_interleave(2, -1), cos[..., 1::2].repeat_interleave(2, -1)
        if halves:
            turned = torch.cat([-x[..., head_size // 2 :], x[..., : head_size // 2]], -1)
        else:
            turned = torch.stack([-x[..., 1::2], x[..., 0::2]], -1).flatten(-2)
        return (x * cos + turned * sin).to(like.dtype)

    joined = [
        torch.cat([roped(x, weights, stream) for stream, x in enumerate(streams)], 1).contiguous()
        for streams, weights in ((queries, query_weights), (keys, key_weights))
    ]
    return [*joined, torch.cat(values, 1).unflatten(-1, (-1, head_size)).contiguous()] if values else joined


@jit
def _norm_and_turn(
    x: tl.tensor, weight: tl.tensor, channels: tl.tensor, cos: tl.tensor, sin: tl.tensor,
    EPS: tl.constexpr, SIZE: tl.constexpr, HALVES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    x = x.to(tl.float32)
    if weight is not None:
        x *= tl.rsqrt(tl.sum(x * x, 1) / SIZE + EPS)[:, None] * tl.load(weight + channels).to(tl.float32)
    if HALVES:
        first, second = tl.split(tl.permute(tl.reshape(x, (x.shape[0], 2, SIZE // 2)), (0, 2, 1)))
        turned = tl.reshape(tl.permute(tl.join(-second, first), (0, 2, 1)), x.shape)
    else:
        even, odd = tl.split(tl.reshape(x, (x.shape[0], SIZE // 2, 2)))
        turned = tl.reshape(tl.join(-odd, even), x.shape)
    return x * cos + turned * sin


@jit(do_not_specialize=["first_token", "all_tokens"])
def rope_kernel(
    query_out: tl.tensor, key_out: tl.tensor, value_out: tl.tensor, query_weight: tl.tensor, key_weight: tl.tensor,
    query: tl.tensor, query_batch: tl.tensor, query_token: tl.tensor,
    key: tl.tensor, key_batch: tl.tensor, key_token: tl.tensor,
    value: tl.tensor, value_batch: tl.tensor, value_token: tl.tensor,
    cosine: tl.tensor, cosine_batch: tl.tensor, cosine_token: tl.tensor,
    sine: tl.tensor, sine_batch: tl.tensor, sine_token: tl.tensor,
    first_token: tl.tensor, all_tokens: tl.tensor,
    EPS: tl.constexpr, HALVES: tl.constexpr,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, SIZE: tl.constexpr, GROUP: tl.constexpr,
) -> None:  # fmt: skip
    heads = tl.program_id(2) * GROUP + tl.arange(0, GROUP)[:, None]
    # Per-channel vectors are loaded at the tile's full shape, so that no layout conversion is needed.
    channels = tl.arange(0, SIZE)[None, :] + heads * 0
    columns, inside, inside_keys = heads * SIZE + channels, heads < HEADS, heads < KEY_HEADS
    row = tl.program_id(1).to(tl.int64) * all_tokens + first_token + tl.program_id(0)
    target, key_target = row * (HEADS * SIZE) + columns, row * (KEY_HEADS * SIZE) + columns

    queries = tl.load(query + row_offset(query_batch, query_token) + columns, mask=inside, other=0.0)
    keys = tl.load(key + row_offset(key_batch, key_token) + columns, mask=inside_keys, other=0.0)
    cos = tl.load(cosine + row_offset(cosine_batch, cosine_token) + channels).to(tl.float32)
    if sine is not None:
        sin = tl.load(sine + row_offset(sine_batch, sine_token) + channels).to(tl.float32)
    else:
        real, imaginary = tl.split(tl.reshape(cos, (GROUP, SIZE // 2, 2)))
        cos = tl.reshape(tl.join(real, real), (GROUP, SIZE))
        sin = tl.reshape(tl.join(imaginary, imaginary), (GROUP, SIZE))
    queries = _norm_and_turn(queries, query_weight, channels, cos, sin, EPS, SIZE, HALVES)
    keys = _norm_and_turn(keys, key_weight, channels, cos, sin, EPS, SIZE, HALVES)
    if value is not None:
        values = tl.load(value + row_offset(value_batch, value_token) + columns, mask=inside_keys)
        tl.store(value_out + key_target, values, mask=inside_keys)
    tl.store(query_out + target, queries.to(query_out.dtype.element_ty), mask=inside)
    tl.store(key_out + key_target, keys.to(key_out.dtype.element_ty), mask=inside_keys)


_launcher = Launcher(rope_kernel)


def _launch(
    like: torch.Tensor,
    queries: list[torch.Tensor],
    keys: list[torch.Tensor],
    values: list[torch.Tensor],
    query_weights: list[torch.Tensor],
    key_weights: list[torch.Tensor],
    cosines: list[torch.Tensor],
    sines: list[torch.Tensor],
    eps: float,
    halves: bool,
) -> list[torch.Tensor]:
    (batch, _, width), key_width, size = like.shape, keys[0].shape[2], cosines[0].shape[2]
    if key_width > width or any(weight.shape != (size,) for weight in (*query_weights, *key_weights)):
        raise ValueError(f"The keys are wider than the queries, or a norm does not fit heads of size {size}.")
    heads, key_heads, all_tokens = width // size, key_width // size, sum(query.shape[1] for query in queries)
    counts = (heads, key_heads, key_heads) if values else (heads, key_heads)
    outputs = [like.new_empty((batch, all_tokens, count, size)) for count in counts]
    first_token = 0
    for stream, query in enumerate(queries):
        tokens = query.shape[1]
        key_shape, table = (batch, tokens, key_heads * size), (batch, tokens, size)
        _launcher(
            (tokens, batch, -(-heads // HEADS_PER_PROGRAM)), WARPS, outputs[0], outputs[1], outputs[-1],
            query_weights[stream] if query_weights else None, key_weights[stream] if key_weights else None,
            *strided(query, (batch, tokens, heads * size)), *strided(keys[stream], key_shape),
            *strided(values[stream] if values else None, key_shape),
            *strided(cosines[stream], table), *strided(sines[stream] if sines else None, table),
            first_token, all_tokens, eps, halves, heads, key_heads, size, HEADS_PER_PROGRAM,
        )  # fmt: skip
        first_token += tokens
    return outputs


norm_rope = Operation("norm_rope", _reference, _launch)


class _NormRope(torch.autograd.Function):
    """Autograd does not look into lists, so the projections are given once more, one by one."""

    @staticmethod
    def forward(ctx: Any, arguments: tuple[Any, ...], *projections: torch.Tensor) -> tuple[torch.Tensor, ...]:
        _, queries, keys, _, query_weights, key_weights, cosines, sines, ctx.eps, ctx.halves = arguments
        require_frozen("a norm's weight", *query_weights, *key_weights)
        require_frozen("the rotary embedding", *cosines, *sines)
        lacking, ctx.lengths = [None] * len(queries), [query.shape[1] for query in queries]
        weights = *(query_weights or lacking), *(key_weights or lacking)
        ctx.save_for_backward(*queries, *keys, *weights, *cosines, *(sines or lacking))
        return tuple(norm_rope.run(*arguments))

    @first_order
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[Any, ...]:
        saved, count = ctx.saved_tensors, len(ctx.lengths)
        parts = [part for gradient in gradients for part in gradient.split_with_sizes(ctx.lengths, 1)]
        tables = [None if table is None else table[:, :, None] for table in saved[4 * count :]]
        halves = parts[0].shape[3] // 2 if ctx.halves else 0
        for at in range(2 * count):
            x, weight, table = saved[at].view(parts[at].shape), saved[2 * count + at], tables[at % count :: count]
            parts[at] = rope_backward.run(parts[at], x, weight, *table, ctx.eps, halves)
        return None, *(part.flatten(2) for part in parts)


def _differentiably(*arguments: Any, halves: bool) -> tuple[torch.Tensor, ...]:
    return _NormRope.apply((*arguments, halves), *arguments[1], *arguments[2], *arguments[3])


norm_rope.differentiably = _differentiably
