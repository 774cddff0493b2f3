"""Rounds the queries, keys and values of 8-bit attention, and lays them out in tiles of keys.

- A vector that all keys share changes no softmax, so it is taken out, and 8 bits are spent on the differences. Any
  vector is correct, so the mean of a sample serves. Values keep theirs: an attention sink's is near zero, and exact.
- Queries and keys are rotated. A query has a scale for each head.
- A tile's keys form four sets, which take pairs of keys in turn. A set has one scale, and a tile's values have one.
- A key that is masked or past the end is stored as the mean, whose score never exceeds all others, and has no value.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch.nn import functional

from ..launcher import Launcher
from ..rotation import rotate, rotated
from ..rows import PEAKS, SMALLEST_PEAK, round_to
from ..runtime import jit, tl

KEYS = 128
_ROTATION = 64
_QUERIES_PER_PROGRAM, _KEY_WARPS = 32, 8
_SAMPLED_TOKENS = 64


class Operands(NamedTuple):
    """Each but the last starts with [batch, heads]."""

    queries: torch.Tensor
    query_scales: torch.Tensor
    """With a key's scale, it makes an integer score a power of two."""
    keys: torch.Tensor
    key_scales: torch.Tensor
    values: torch.Tensor
    """Each tile is transposed, since 8-bit products sum along adjacent bytes."""
    value_units: torch.Tensor
    """The base-2 logarithms of the tiles' scales."""
    unseen: torch.Tensor
    """For each sample, how many of the tiles' keys are masked or past the end."""


def _mean(key: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
    if mask is None:
        return key[:, :: max(key.shape[1] // _SAMPLED_TOKENS, 1)].mean(1, keepdim=True, dtype=torch.float32)
    # Every few of the keys that are seen, since a fixed sample might hold none of them.
    count = mask.sum(1, keepdim=True)
    ranks = torch.arange(_SAMPLED_TOKENS, device=key.device) * count // _SAMPLED_TOKENS
    tokens = torch.searchsorted(mask.cumsum(1), ranks, right=True).clamp_max(key.shape[1] - 1)
    return key[torch.arange(len(key), device=key.device)[:, None], tokens].mean(1, keepdim=True, dtype=torch.float32)


def as_rounded(x: torch.Tensor, shared: int | tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """`x` as `dtype` holds it, with one scale along the `shared` dimensions."""
    peak = PEAKS.get(dtype, PEAKS[torch.float8_e4m3fn])
    scale = x.abs().amax(shared, keepdim=True).clamp_min(SMALLEST_PEAK) / peak
    scaled = (x / scale).clamp_(-peak, peak)
    return (scaled.to(dtype).float() if dtype.is_floating_point else scaled.round_()) * scale


def reference(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor | None, value_dtype: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
    """The rounded queries, keys and values in float32, the last two in whole tiles, and which keys are seen."""
    padding = -key.shape[1] % KEYS
    seen = functional.pad(key.new_ones(1, key.shape[1], dtype=torch.bool) if mask is None else mask, (0, padding))
    keys, values = (
        functional.pad(x, (0, 0, 0, 0, 0, padding)).where(seen[:, :, None, None], 0)
        for x in (key - _mean(key, mask), value.float())
    )
    return (
        as_rounded(rotated(query.float(), _ROTATION), -1, torch.int8),
        as_rounded(rotated(keys, _ROTATION).unflatten(1, (-1, KEYS // 8, 4, 2)), (2, 4, 6), torch.int8).flatten(1, 4),
        as_rounded(values.unflatten(1, (-1, KEYS)), (2, 4), value_dtype).flatten(1, 2),
        seen,
    )


@jit
def _load_tile(
    x: tl.tensor, batch_stride: tl.tensor, token_stride: tl.tensor, tokens: tl.tensor, inside: tl.tensor,
    SIZE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    start = tl.program_id(2).to(tl.int64) * batch_stride + tl.program_id(1) * SIZE
    offsets = start + tokens.to(tl.int64)[:, None] * token_stride + tl.arange(0, SIZE)[None, :]
    return tl.load(x + offsets, mask=inside[:, None], other=0.0).to(tl.float32)


@jit
def _peak_bits(rows: tl.tensor) -> tl.tensor:
    """INT8 has no NaN, so the scale has to carry it. Among integers, its bits are the greatest."""
    return tl.max(tl.abs(rows).to(tl.int32, bitcast=True), 1)


@jit
def _int8_scales(peak_bits: tl.tensor) -> tl.tensor:
    return tl.maximum(peak_bits.to(tl.float32, bitcast=True), 1e-30, tl.PropagateNan.ALL) * (1 / 127.0)


@jit(do_not_specialize=["count"])
def key_kernel(
    keys: tl.tensor, key_scales: tl.tensor, values: tl.tensor, value_units: tl.tensor,
    key_mean: tl.tensor, mask: tl.tensor,
    key: tl.tensor, key_batch: tl.tensor, key_token: tl.tensor,
    value: tl.tensor, value_batch: tl.tensor, value_token: tl.tensor,
    count: tl.tensor, ROTATION: tl.constexpr, SIZE: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    head = tl.program_id(2).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)
    tile, places, channels = head * tl.num_programs(0) + tl.program_id(0), tl.arange(0, KEYS), tl.arange(0, SIZE)
    tokens = tl.program_id(0) * KEYS + places
    seen = tokens < count
    if mask is not None:
        seen &= tl.load(mask + tl.program_id(2) * count + tokens, mask=seen, other=0) != 0

    rows = _load_tile(key, key_batch, key_token, tokens, seen, SIZE) - tl.load(key_mean + head * SIZE + channels)
    rows = rotate(tl.where(seen[:, None], rows, 0.0), ROTATION)
    scales = _int8_scales(tl.max(tl.max(tl.reshape(_peak_bits(rows), (KEYS // 8, 4, 2)), 2), 0))
    codes = tl.reshape(rows, (KEYS // 8, 4, 2 * SIZE)) * (1 / scales)[None, :, None]
    codes = round_to(tl.reshape(codes, (KEYS, SIZE)), tl.int8)
    tl.store(keys + tile * (KEYS * SIZE) + places[:, None] * SIZE + channels[None, :], codes)
    tl.store(key_scales + tile * 4 + tl.arange(0, 4), scales)

    rows = _load_tile(value, value_batch, value_token, tokens, seen, SIZE)
    scale = tl.maximum(tl.max(tl.abs(rows)), 1e-30) * (1 / 448.0)
    rounded = (rows * (1 / scale)).to(values.dtype.element_ty)
    if rounded.dtype.primitive_bitwidth == 8:  # Two pairs of a set are adjacent, as `weigh` gives their probabilities.
        rounded = tl.reshape(tl.permute(tl.reshape(rounded, (KEYS // 16, 2, 4, 2 * SIZE)), (0, 2, 1, 3)), (KEYS, SIZE))
    tl.store(values + tile * (KEYS * SIZE) + places[:, None] + channels[None, :] * KEYS, rounded)
    tl.store(value_units + tile, tl.log2(scale))


@jit(do_not_specialize=["count"])
def query_kernel(
    queries: tl.tensor, query_scales: tl.tensor, greatest_key_scales: tl.tensor,
    query: tl.tensor, query_batch: tl.tensor, query_token: tl.tensor,
    count: tl.tensor, GROUP: tl.constexpr, ROTATION: tl.constexpr, SIZE: tl.constexpr, QUERIES: tl.constexpr,
) -> None:  # fmt: skip
    head = tl.program_id(2).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)
    tokens = tl.program_id(0) * QUERIES + tl.arange(0, QUERIES)
    inside, places = tokens < count, head * count + tokens
    rows = rotate(_load_tile(query, query_batch, query_token, tokens, inside, SIZE), ROTATION)
    scales = _int8_scales(_peak_bits(rows))
    codes = round_to(rows * (1 / scales)[:, None], tl.int8)
    tl.store(queries + places[:, None] * SIZE + tl.arange(0, SIZE)[None, :], codes, mask=inside[:, None])
    # Where one integer step would more than double a weight, the best key takes all. Float32 holds scores up to there.
    limit = 1 / tl.load(greatest_key_scales + head // GROUP)
    scales = tl.minimum(scales * (SIZE**-0.5 * 1.4426950409), limit, tl.PropagateNan.ALL)
    tl.store(query_scales + places, scales, mask=inside)


_pack_keys, _pack_queries = Launcher(key_kernel), Launcher(query_kernel)


def _strided(x: torch.Tensor) -> tuple[torch.Tensor, int, int]:
    x = x if x.stride()[2:] == (x.shape[3], 1) else x.contiguous()
    return x, x.stride(0), x.stride(1)


def pack(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor | None, value_dtype: torch.dtype
) -> Operands:
    (batch, count, heads, size), (_, key_count, key_heads, _) = query.shape, key.shape
    tiles = -(-key_count // KEYS)
    mask = None if mask is None else mask.expand(batch, key_count).contiguous()
    unseen = query.new_full((batch,), tiles * KEYS - key_count, dtype=torch.int64)
    packed = Operands(
        query.new_empty((batch, heads, count, size), dtype=torch.int8),
        query.new_empty((batch, heads, count), dtype=torch.float32),
        query.new_empty((batch, key_heads, tiles * KEYS, size), dtype=torch.int8),
        query.new_empty((batch, key_heads, tiles * 4), dtype=torch.float32),
        query.new_empty((batch, key_heads, tiles * size, KEYS), dtype=value_dtype),
        query.new_empty((batch, key_heads, tiles), dtype=torch.float32),
        unseen if mask is None else unseen + (~mask).sum(1),
    )
    _pack_keys(
        (tiles, key_heads, batch), _KEY_WARPS, *packed[2:6], _mean(key, mask).contiguous(), mask,
        *_strided(key), *_strided(value), key_count, _ROTATION, size, KEYS,
    )  # fmt: skip
    _pack_queries(
        (-(-count // _QUERIES_PER_PROGRAM), heads, batch), 4, *packed[:2], packed.key_scales.amax(2),
        *_strided(query), count, heads // key_heads, _ROTATION, size, _QUERIES_PER_PROGRAM,
    )  # fmt: skip
    return packed
