"""RMSNorm per head and rotary embedding of queries and keys, with the streams of a joint attention concatenated.

Each list has one entry per stream. Projections are [batch, tokens, heads * head size]. A stream's rotation is a pair
of [batch or 1, tokens, head size] tables `cosines` and `sines`; if `sines` is empty, `cosines` holds complex
numbers as (cos, sin) pairs. The result is [query, key], and the joined value too if `values` is not empty.
"""

from __future__ import annotations

import torch

from .launcher import Launcher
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
) -> list[torch.Tensor]:
    head_size = query_weights[0].shape[0]

    def rotate(x: torch.Tensor, weight: torch.Tensor, stream: int) -> torch.Tensor:
        x = x.float().unflatten(-1, (-1, head_size))
        x = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight
        cos = cosines[stream][:, :, None]
        if sines:
            sin = sines[stream][:, :, None]
        else:
            cos, sin = cos[..., 0::2].repeat_interleave(2, -1), cos[..., 1::2].repeat_interleave(2, -1)
        turned = torch.stack([-x[..., 1::2], x[..., 0::2]], -1).flatten(-2)
        return (x * cos + turned * sin).to(like.dtype)

    joined = [
        torch.cat([rotate(x, weights[stream], stream) for stream, x in enumerate(streams)], 1).contiguous()
        for streams, weights in ((queries, query_weights), (keys, key_weights))
    ]
    return [*joined, torch.cat(values, 1).unflatten(-1, (-1, head_size)).contiguous()] if values else joined


@jit
def _rotate(
    x: tl.tensor, weight: tl.tensor, cos: tl.tensor, sin: tl.tensor, EPS: tl.constexpr, SIZE: tl.constexpr
) -> tl.tensor:
    x = x.to(tl.float32)
    x *= tl.rsqrt(tl.sum(x * x, 1) / SIZE + EPS)[:, None] * weight.to(tl.float32)
    even, odd = tl.split(tl.reshape(x, (x.shape[0], SIZE // 2, 2)))
    return x * cos + tl.reshape(tl.join(-odd, even), x.shape) * sin


@jit(do_not_specialize=["first_token", "all_tokens"])
def rope_kernel(
    query_out: tl.tensor, key_out: tl.tensor, value_out: tl.tensor, query_weight: tl.tensor, key_weight: tl.tensor,
    query: tl.tensor, query_batch: tl.tensor, query_token: tl.tensor,
    key: tl.tensor, key_batch: tl.tensor, key_token: tl.tensor,
    value: tl.tensor, value_batch: tl.tensor, value_token: tl.tensor,
    cosine: tl.tensor, cosine_batch: tl.tensor, cosine_token: tl.tensor,
    sine: tl.tensor, sine_batch: tl.tensor, sine_token: tl.tensor,
    first_token: tl.tensor, all_tokens: tl.tensor,
    EPS: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr, GROUP: tl.constexpr,
) -> None:  # fmt: skip
    heads = tl.program_id(2) * GROUP + tl.arange(0, GROUP)[:, None]
    # Per-channel vectors are loaded at the tile's full shape, so that no layout conversion is needed.
    channels = tl.arange(0, SIZE)[None, :] + heads * 0
    columns, inside = heads * SIZE + channels, heads < HEADS
    target = (tl.program_id(1).to(tl.int64) * all_tokens + first_token + tl.program_id(0)) * (HEADS * SIZE) + columns

    queries = tl.load(query + row_offset(query_batch, query_token) + columns, mask=inside, other=0.0)
    keys = tl.load(key + row_offset(key_batch, key_token) + columns, mask=inside, other=0.0)
    cos = tl.load(cosine + row_offset(cosine_batch, cosine_token) + channels).to(tl.float32)
    if sine is not None:
        sin = tl.load(sine + row_offset(sine_batch, sine_token) + channels).to(tl.float32)
    else:
        real, imaginary = tl.split(tl.reshape(cos, (GROUP, SIZE // 2, 2)))
        cos = tl.reshape(tl.join(real, real), (GROUP, SIZE))
        sin = tl.reshape(tl.join(imaginary, imaginary), (GROUP, SIZE))
    queries = _rotate(queries, tl.load(query_weight + channels), cos, sin, EPS, SIZE)
    keys = _rotate(keys, tl.load(key_weight + channels), cos, sin, EPS, SIZE)
    if value is not None:
        values = tl.load(value + row_offset(value_batch, value_token) + columns, mask=inside)
        tl.store(value_out + target, values, mask=inside)
    tl.store(query_out + target, queries.to(query_out.dtype.element_ty), mask=inside)
    tl.store(key_out + target, keys.to(key_out.dtype.element_ty), mask=inside)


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
) -> list[torch.Tensor]:
    batch, _, width = like.shape
    head_size = query_weights[0].shape[0]
    heads, all_tokens = width // head_size, sum(query.shape[1] for query in queries)
    outputs = [like.new_empty((batch, all_tokens, heads, head_size)) for _ in range(3 if values else 2)]
    first_token = 0
    for stream, query in enumerate(queries):
        shape, table = (batch, query.shape[1], width), (batch, query.shape[1], head_size)
        _launcher(
            (query.shape[1], batch, -(-heads // HEADS_PER_PROGRAM)), WARPS,
            outputs[0], outputs[1], outputs[-1], query_weights[stream], key_weights[stream],
            *strided(query, shape), *strided(keys[stream], shape), *strided(values[stream] if values else None, shape),
            *strided(cosines[stream], table), *strided(sines[stream] if sines else None, table),
            first_token, all_tokens, eps, heads, head_size, HEADS_PER_PROGRAM,
        )  # fmt: skip
        first_token += query.shape[1]
    return outputs


norm_rope = Operation("norm_rope", _reference, _launch)
