"""Attention with INT8 queries and keys, values in E4M3 or float16, and a float32 softmax.

Tensors are [batch, tokens, heads, head size]. Keys and values may have fewer heads, and `mask` is [batch or 1, keys].

- A vector that all keys share changes no softmax, so it is taken out, and 8 bits are spent on the differences. Any
  vector is correct, so the mean of a sample serves. Values keep theirs: an attention sink's is near zero, and exact.
- Queries and keys are rotated, and have a scale for each token and head.
- Each tile of keys has a scale for its values, and for each query one for its probabilities. Far keys therefore never
  round to zero, nothing overflows float16, and the tiles are summed in float32, which FP8 units alone do not do.
"""

from __future__ import annotations

import math

import torch
from torch.nn import functional

from .launcher import Launcher
from .rotation import rotate
from .rows import SMALLEST_PEAK, RowCode, finish_rows, round_to
from .runtime import Operation, jit, tl

HEAD_SIZES = (64, 128)
QUERIES, KEYS, WARPS, STAGES = 128, 64, 8, 3
_CODE = RowCode(torch.int8, 64)
_SAMPLED_TOKENS = 512
_SCORES_AT_ONCE = 2**24  # In the reference.


def _mean(x: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
    step = max(x.shape[1] // _SAMPLED_TOKENS, 1)
    if mask is None:
        return x[:, ::step].mean(1, keepdim=True, dtype=torch.float32).contiguous()
    counted = mask[:, ::step, None, None]
    total = (x[:, ::step] * counted).sum(1, keepdim=True, dtype=torch.float32)
    return (total / counted.sum(1, keepdim=True).clamp_min(1)).contiguous()


def _bias(key: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
    """[batch, keys in whole tiles]: minus infinity for those that are masked or past the end."""
    bias = key.new_zeros(key.shape[:2], dtype=torch.float32)
    bias = bias if mask is None else bias.masked_fill_(~mask, -math.inf)
    return functional.pad(bias, (0, -key.shape[1] % KEYS), value=-math.inf)


def _rounded_tiles(x: torch.Tensor, peak: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    scale = peak.clamp_min(SMALLEST_PEAK) / 448
    return (x / scale).clamp_(-448, 448).to(dtype).float() * scale


def _reference(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor | None, value_dtype: torch.dtype
) -> torch.Tensor:
    if query.untyped_storage().device.type == "meta":
        return query.new_empty(query.shape)
    (batch, _, heads, size), bias = query.shape, _bias(key, mask)
    group, padding = heads // key.shape[2], (0, 0, 0, 0, 0, bias.shape[1] - key.shape[1])
    queries, keys = (torch.mul(*finish_rows(x, x.dtype, _CODE)) for x in (query.float(), key - _mean(key, mask)))
    values = (functional.pad(value.float(), padding) * (bias == 0)[:, :, None, None]).unflatten(1, (-1, KEYS))
    values = _rounded_tiles(values, values.abs().amax((2, 4), keepdim=True), value_dtype).flatten(1, 2)
    keys, values = (x.repeat_interleave(group, 2) for x in (functional.pad(keys, padding), values))
    outputs = []
    for part in queries.split(max(_SCORES_AT_ONCE // (batch * heads * keys.shape[1]), 1), 1):
        scores = torch.einsum("bqhd,bkhd->bhqk", part, keys) * size**-0.5 + bias[:, None, None]
        tiles = scores.softmax(-1).unflatten(-1, (-1, KEYS))
        weights = _rounded_tiles(tiles, tiles.amax(-1, keepdim=True), value_dtype).flatten(-2)
        outputs.append(torch.einsum("bhqk,bkhd->bqhd", weights, values))
    has_keys = (bias == 0).any(1)[:, None, None, None]
    return torch.where(has_keys, torch.cat(outputs, 1), 0).to(query.dtype).contiguous()


@jit
def _load_tile(
    x: tl.tensor,
    batch_stride: tl.tensor,
    token_stride: tl.tensor,
    tokens: tl.tensor,
    count: tl.tensor,
    SIZE: tl.constexpr,
) -> tl.tensor:
    start = tl.program_id(2).to(tl.int64) * batch_stride + tl.program_id(1) * SIZE
    offsets = start + tokens.to(tl.int64)[:, None] * token_stride + tl.arange(0, SIZE)[None, :]
    return tl.load(x + offsets, mask=tokens[:, None] < count, other=0.0).to(tl.float32)


@jit
def _to_int8(rows: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    rows = rotate(rows, 64)
    # INT8 has no NaN, so the scale has to carry it. Among integers, its bits are the greatest.
    peaks = tl.max(tl.abs(rows).to(tl.int32, bitcast=True), 1).to(tl.float32, bitcast=True)
    scales = tl.maximum(peaks, 1e-30, tl.PropagateNan.ALL) * (1 / 127.0)
    return round_to(rows * (1 / scales)[:, None], tl.int8), scales


@jit(do_not_specialize=["key_tokens"])
def packing_kernel(
    keys: tl.tensor, key_scales: tl.tensor, values: tl.tensor, value_scales: tl.tensor,
    key_mean: tl.tensor, key_bias: tl.tensor,
    key: tl.tensor, key_batch: tl.tensor, key_token: tl.tensor,
    value: tl.tensor, value_batch: tl.tensor, value_token: tl.tensor,
    key_tokens: tl.tensor, SIZE: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """One tile of one head. Its values are stored transposed, since 8-bit products sum along adjacent bytes."""
    head = tl.program_id(2).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)
    tile, places, channels = head * tl.num_programs(0) + tl.program_id(0), tl.arange(0, KEYS), tl.arange(0, SIZE)
    tokens = tl.program_id(0) * KEYS + places

    rows = _load_tile(key, key_batch, key_token, tokens, key_tokens, SIZE)
    codes, scales = _to_int8(rows - tl.load(key_mean + head * SIZE + channels)[None, :])
    tl.store(keys + tile * (KEYS * SIZE) + places[:, None] * SIZE + channels[None, :], codes)
    tl.store(key_scales + tile * KEYS + places, scales)

    rows = _load_tile(value, value_batch, value_token, tokens, key_tokens, SIZE)
    is_seen = tl.load(key_bias + tl.program_id(2) * tl.num_programs(0) * KEYS + tokens) == 0
    rows = tl.where(is_seen[:, None], rows, 0.0)
    scale = tl.maximum(tl.max(tl.abs(rows)), 1e-30) * (1 / 448.0)
    rounded = (rows * (1 / scale)).to(values.dtype.element_ty)
    tl.store(values + tile * (KEYS * SIZE) + places[:, None] + channels[None, :] * KEYS, rounded)
    tl.store(value_scales + tile, scale)


@jit(do_not_specialize=["query_tokens", "tiles"])
def attention_kernel(
    out: tl.tensor, query: tl.tensor, query_batch: tl.tensor, query_token: tl.tensor,
    keys: tl.tensor, key_scales: tl.tensor, values: tl.tensor, value_scales: tl.tensor,
    key_bias: tl.tensor, query_tokens: tl.tensor, tiles: tl.tensor,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, SIZE: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    batch, places, channels = tl.program_id(2).to(tl.int64), tl.arange(0, KEYS), tl.arange(0, SIZE)
    head, tokens = (
        batch * KEY_HEADS + tl.program_id(1) // (HEADS // KEY_HEADS),
        tl.program_id(0) * QUERIES + tl.arange(0, QUERIES),
    )
    queries, scales = _to_int8(_load_tile(query, query_batch, query_token, tokens, query_tokens, SIZE))
    scales *= SIZE**-0.5 * 1.4426950409  # Scores are powers of two.

    first = head * tiles
    keys += first * (KEYS * SIZE) + places[None, :] * SIZE + channels[:, None]
    values += first * (KEYS * SIZE) + places[:, None] + channels[None, :] * KEYS
    key_scales += first * KEYS + places
    key_bias += batch * tiles * KEYS + places
    # Peaks leave out the query's scale, so that a score less its peak is exact however large both are.
    peak, mass = tl.full((QUERIES,), -1e38, tl.float32), tl.zeros((QUERIES,), tl.float32)
    total = tl.zeros((QUERIES, SIZE), tl.float32)
    for tile in range(tiles):
        scores = tl.dot(queries, tl.load(keys + tile * (KEYS * SIZE)), out_dtype=tl.int32).to(tl.float32)
        scores = scores * tl.load(key_scales + tile * KEYS)[None, :] + tl.load(key_bias + tile * KEYS)[None, :]
        own_peak = tl.maximum(tl.max(scores, 1), -1e38)
        weights = tl.exp2((scores - own_peak[:, None]) * scales[:, None] + 8.807)  # Just under 448 at the peak.
        new_peak = tl.maximum(peak, own_peak)
        kept, added = tl.exp2((peak - new_peak) * scales), tl.exp2((own_peak - new_peak) * scales)
        part = tl.dot(weights.to(values.dtype.element_ty), tl.load(values + tile * (KEYS * SIZE)))
        total = total * kept[:, None] + part * (added * tl.load(value_scales + first + tile))[:, None]
        peak, mass = new_peak, mass * kept + tl.sum(weights, 1) * added

    rows = (batch * query_tokens + tokens) * HEADS + tl.program_id(1)
    result = tl.where(mass[:, None] == 0, 0.0, total / mass[:, None]).to(out.dtype.element_ty)
    tl.store(out + rows[:, None] * SIZE + channels[None, :], result, mask=tokens[:, None] < query_tokens)


_pack, _attend = Launcher(packing_kernel), Launcher(attention_kernel)


def _strided(x: torch.Tensor) -> tuple[torch.Tensor, int, int]:
    x = x if x.stride()[2:] == (x.shape[3], 1) else x.contiguous()
    return x, x.stride(0), x.stride(1)


def _launch(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor | None, value_dtype: torch.dtype
) -> torch.Tensor:
    (batch, count, heads, size), (_, key_count, key_heads, _) = query.shape, key.shape
    if key.shape != value.shape or (len(key), key.shape[3]) != (batch, size) or heads % key_heads:
        raise ValueError(f"Keys of shape {tuple(key.shape)} do not fit their queries or their values.")
    tiles, bias, out = -(-key_count // KEYS), _bias(key, mask), query.new_empty(query.shape)
    packed = [
        query.new_empty((batch, key_heads, tiles, length), dtype=dtype)
        for length, dtype in (
            (KEYS * size, torch.int8),
            (KEYS, torch.float32),
            (KEYS * size, value_dtype),
            (1, torch.float32),
        )
    ]
    _pack(
        (tiles, key_heads, batch), 4, *packed, _mean(key, mask), bias,
        *_strided(key), *_strided(value), key_count, size, KEYS,
    )  # fmt: skip
    _attend(
        (-(-count // QUERIES), heads, batch), WARPS, out, *_strided(query), *packed, bias,
        count, tiles, heads, key_heads, size, QUERIES, KEYS, stages=STAGES,
    )  # fmt: skip
    return out


int8_attention = Operation("int8_attention", _reference, _launch)
