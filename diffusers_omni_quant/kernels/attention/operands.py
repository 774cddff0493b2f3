"""Rounds the queries, keys and values of 8-bit attention, and lays them out in blocks of keys.

- A vector that all keys share changes no softmax, so it is taken out, and 8 bits are spent on the differences. Any
  vector is correct, so the mean of a sample serves. Values keep theirs: an attention sink's is near zero, and exact.
- Queries and keys are rotated. A query has a scale for each head.
- A block's keys form four sets, which take pairs of keys in turn. A set has one scale, and a block's values have one.
- A key that is masked or past the end is stored as the mean, whose score never exceeds all others, and has no value.
- With an `order`, tokens are read in it, and the blocks' summaries follow the keys: each one's mean key and mean value.
  The order covers the queries, which are the last keys. The keys before them go last.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch.nn import functional

from ..launcher import Launcher
from ..rotation import rotate, rotated
from ..rows import PEAKS, SMALLEST_PEAK, round_to
from ..runtime import jit, tl

BLOCK = 64
ROTATION = 64
WARPS = 4
_SAMPLED_TOKENS = 64
_LOWEST_BIAS = -1000.0  # Models write numbers such as -10000 for a key that is masked.


class Operands(NamedTuple):
    """Each but `unseen` starts with [batch, heads]."""

    queries: torch.Tensor
    query_scales: torch.Tensor
    """With a key's scale, it makes an integer score a power of two."""
    keys: torch.Tensor
    values: torch.Tensor
    """Each block is transposed, since 8-bit products sum along adjacent bytes."""
    scales: torch.Tensor
    """[blocks, 2, 4]. For each set, its keys' scale, and the base-2 logarithm of the block's values' scale."""
    greatest: torch.Tensor
    """Of either of those, in the head."""
    unseen: torch.Tensor
    """For each sample, how many of the blocks' keys are masked or past the end, and have no bias to say so."""
    key_biases: torch.Tensor | None
    bias_factors: torch.Tensor | None


def key_blocks(count: int) -> int:
    """Kernels take blocks in pairs."""
    return 2 * -(-count // (2 * BLOCK))


def split_mask(mask: torch.Tensor | None) -> tuple[torch.Tensor | None, torch.Tensor | None]:
    """Which keys are seen, and for an additive mask their biases, of which the greatest is zero."""
    if mask is None or mask.dtype == torch.bool:
        return mask, None
    biases = mask.float() - mask.amax(1, keepdim=True)
    return biases > _LOWEST_BIAS, biases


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


def in_order(x: torch.Tensor, order: torch.Tensor | None) -> torch.Tensor:
    """Of [batch, tokens, heads, any]."""
    if order is None:
        return x
    index = order.repeat_interleave(x.shape[2] // order.shape[1], 1).mT[..., None].long()
    before, own = x.split([x.shape[1] - order.shape[2], order.shape[2]], 1)
    return torch.cat([own.take_along_dim(index, 1), before], 1)


def in_blocks(x: torch.Tensor, filling: float = 0) -> torch.Tensor:
    return functional.pad(x, (0, 0, 0, 0, 0, key_blocks(x.shape[1]) * BLOCK - x.shape[1]), value=filling)


def centred(key: torch.Tensor, value: torch.Tensor, seen: torch.Tensor | None) -> list[torch.Tensor]:
    both = [key - _mean(key, seen), value.float()]
    return both if seen is None else [x.where(seen[:, :, None, None], 0) for x in both]


def rounded_queries(query: torch.Tensor) -> torch.Tensor:
    return as_rounded(rotated(query.float(), ROTATION), -1, torch.int8)


def rounded_blocks(keys: torch.Tensor, values: torch.Tensor, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    return (
        as_rounded(rotated(keys, ROTATION).unflatten(1, (-1, BLOCK // 8, 4, 2)), (2, 4, 6), torch.int8).flatten(1, 4),
        as_rounded(values.unflatten(1, (-1, BLOCK)), (2, 4), dtype).flatten(1, 2),
    )


@jit
def _load_block(
    x: tl.tensor, batch_stride: tl.tensor, token_stride: tl.tensor, tokens: tl.tensor, inside: tl.tensor,
    SIZE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    start = tl.program_id(2).to(tl.int64) * batch_stride + tl.program_id(1) * SIZE
    offsets = start + tokens.to(tl.int64)[:, None] * token_stride + tl.arange(0, SIZE)[None, :]
    return tl.load(x + offsets, mask=inside[:, None], other=0.0).to(tl.float32)


@jit
def _store_mean(means: tl.tensor, rows: tl.tensor) -> None:
    """Into [batch, blocks, heads, head size]. A block that is not full is never summarized, only ranked."""
    if means is not None:
        row = (tl.program_id(2).to(tl.int64) * tl.num_programs(0) + tl.program_id(0)) * tl.num_programs(1)
        channels = tl.arange(0, rows.shape[1])
        tl.store(means + (row + tl.program_id(1)) * rows.shape[1] + channels, tl.sum(rows, 0) * (1 / rows.shape[0]))


@jit
def _peak_bits(rows: tl.tensor) -> tl.tensor:
    """INT8 has no NaN, so the scale has to carry it. Among integers, its bits are the greatest."""
    return tl.max(tl.abs(rows).to(tl.int32, bitcast=True), 1)


@jit
def _int8_scales(peak_bits: tl.tensor) -> tl.tensor:
    return tl.maximum(peak_bits.to(tl.float32, bitcast=True), 1e-30, tl.PropagateNan.ALL) * (1 / 127.0)


@jit(do_not_specialize=["count", "ordered", "first", "stored"])
def key_kernel(
    keys: tl.tensor, values: tl.tensor, block_scales: tl.tensor, key_biases: tl.tensor,
    key_means: tl.tensor, value_means: tl.tensor,
    centre: tl.tensor, mask: tl.tensor, biases: tl.tensor, order: tl.tensor,
    key: tl.tensor, key_batch: tl.tensor, key_token: tl.tensor,
    value: tl.tensor, value_batch: tl.tensor, value_token: tl.tensor,
    count: tl.tensor, ordered: tl.tensor, first: tl.tensor, stored: tl.tensor,
    ROTATION: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Fills a head's `stored` blocks from the `first` on."""
    head = tl.program_id(2).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)
    block, places, channels = head * stored + first + tl.program_id(0), tl.arange(0, BLOCK), tl.arange(0, SIZE)
    tokens = tl.program_id(0) * BLOCK + places
    seen = tokens < count
    if order is not None:
        own = tl.load(order + head * ordered + tokens, mask=tokens < ordered, other=0)
        tokens = tl.where(tokens < ordered, own + count - ordered, tokens - ordered)
    if mask is not None:
        seen &= tl.load(mask + tl.program_id(2) * count + tokens, mask=seen, other=0) != 0
    if biases is not None:
        added = tl.load(biases + tl.program_id(2) * count + tokens, mask=seen, other=-float("inf")) * 1.4426950409
        tl.store(key_biases + block * BLOCK + places, added.to(tl.float16))

    rows = _load_block(key, key_batch, key_token, tokens, seen, SIZE)
    if centre is not None:
        rows = tl.where(seen[:, None], rows - tl.load(centre + head * SIZE + channels), 0.0)
    _store_mean(key_means, rows)
    rows = rotate(rows, ROTATION)
    scales = _int8_scales(tl.max(tl.max(tl.reshape(_peak_bits(rows), (BLOCK // 8, 4, 2)), 2), 0))
    codes = tl.reshape(rows, (BLOCK // 8, 4, 2 * SIZE)) * (1 / scales)[None, :, None]
    codes = round_to(tl.reshape(codes, (BLOCK, SIZE)), tl.int8)
    tl.store(keys + block * (BLOCK * SIZE) + places[:, None] * SIZE + channels[None, :], codes)
    tl.store(block_scales + block * 8 + tl.arange(0, 4), scales)

    rows = _load_block(value, value_batch, value_token, tokens, seen, SIZE)
    _store_mean(value_means, rows)
    scale = tl.maximum(tl.max(tl.abs(rows)), 1e-30) * (1 / 448.0)
    rounded = (rows * (1 / scale)).to(values.dtype.element_ty)
    if rounded.dtype.primitive_bitwidth == 8:  # Two pairs of a set are adjacent, as `weigh` gives their probabilities.
        rounded = tl.permute(tl.reshape(rounded, (BLOCK // 16, 2, 4, 2 * SIZE)), (0, 2, 1, 3)).reshape(BLOCK, SIZE)
    tl.store(values + block * (BLOCK * SIZE) + places[:, None] + channels[None, :] * BLOCK, rounded)
    tl.store(block_scales + block * 8 + tl.arange(4, 8), tl.log2(scale))


@jit(do_not_specialize=["count"])
def query_kernel(
    queries: tl.tensor, query_scales: tl.tensor, query_means: tl.tensor, greatest: tl.tensor,
    order: tl.tensor, query: tl.tensor, query_batch: tl.tensor, query_token: tl.tensor,
    count: tl.tensor, SHARING: tl.constexpr, ROTATION: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    head = tl.program_id(2).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)
    tokens = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside, places = tokens < count, head * count + tokens
    if order is not None:
        tokens = tl.load(order + head // SHARING * count + tokens, mask=inside, other=0)
    rows = _load_block(query, query_batch, query_token, tokens, inside, SIZE)
    _store_mean(query_means, rows)
    rows = rotate(rows, ROTATION)
    scales = _int8_scales(_peak_bits(rows))
    codes = round_to(rows * (1 / scales)[:, None], tl.int8)
    tl.store(queries + places[:, None] * SIZE + tl.arange(0, SIZE)[None, :], codes, mask=inside[:, None])
    # Where one integer step would more than double a weight, the best key takes all. Float32 holds scores up to there.
    limit = 1 / tl.load(greatest + head // SHARING * 2)
    scales = tl.minimum(scales * (SIZE**-0.5 * 1.4426950409), limit, tl.PropagateNan.ALL)
    tl.store(query_scales + places, scales, mask=inside)


_pack_keys, _pack_queries = Launcher(key_kernel), Launcher(query_kernel)


def _strided(x: torch.Tensor) -> tuple[torch.Tensor, int, int]:
    x = x if x.stride()[2:] == (x.shape[3], 1) else x.contiguous()
    return x, x.stride(0), x.stride(1)


def block_scores(query_means: torch.Tensor, key_means: torch.Tensor) -> torch.Tensor:
    key_means = key_means.repeat_interleave(query_means.shape[2] // key_means.shape[2], 2)
    return query_means.transpose(1, 2) @ key_means.permute(0, 2, 3, 1)


def pack(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor | None, value_dtype: torch.dtype,
    bias_factors: torch.Tensor | None = None, order: torch.Tensor | None = None,
) -> tuple[Operands, torch.Tensor | None]:  # fmt: skip
    """With an `order`, also gives the score of each block of keys for each block of queries."""
    (batch, count, heads, size), (_, key_count, key_heads, _) = query.shape, key.shape
    own, blocks = -(-count // BLOCK), key_blocks(key_count)
    stored = blocks if order is None else blocks + key_blocks(blocks)
    seen, biases = split_mask(None if mask is None else mask.expand(batch, key_count).contiguous())
    unseen = query.new_full((batch,), blocks * BLOCK - key_count if biases is None else 0, dtype=torch.int64)
    if bias_factors is not None:
        bias_factors = in_order(bias_factors[:, :, None, None].expand(batch, count, heads, 1), order)
    packed = Operands(
        query.new_empty((batch, heads, count, size), dtype=torch.int8),
        query.new_empty((batch, heads, count), dtype=torch.float32),
        query.new_empty((batch, key_heads, stored * BLOCK, size), dtype=torch.int8),
        query.new_empty((batch, key_heads, stored * size, BLOCK), dtype=value_dtype),
        query.new_empty((batch, key_heads, stored, 2, 4), dtype=torch.float32),
        query.new_empty((batch, key_heads, 2), dtype=torch.float32),
        unseen + (~seen).sum(1) if seen is not None and biases is None else unseen,
        None if biases is None else query.new_empty((batch, key_heads, stored * BLOCK), dtype=torch.float16),
        None if bias_factors is None else bias_factors[..., 0].mT.float().contiguous(),
    )
    query_means = key_means = value_means = None
    if order is not None:
        query_means = query.new_empty((batch, own, heads, size), dtype=torch.float32)
        key_means, value_means = query.new_empty((2, batch, blocks, key_heads, size), dtype=torch.float32)
    _pack_keys(
        (blocks, key_heads, batch), WARPS, *packed[2:5], packed.key_biases, key_means, value_means,
        _mean(key, seen).contiguous(), seen, biases, order, *_strided(key), *_strided(value),
        key_count, count, 0, stored, ROTATION, size, BLOCK,
    )  # fmt: skip
    if key_means is not None and value_means is not None:
        _pack_keys(
            (stored - blocks, key_heads, batch), WARPS, *packed[2:5], *[None] * 7,
            *_strided(key_means), *_strided(value_means), blocks, 0, blocks, stored, ROTATION, size, BLOCK,
        )  # fmt: skip
    torch.amax(packed.scales, (2, 4), out=packed.greatest)
    _pack_queries(
        (own, heads, batch), WARPS, *packed[:2], query_means, packed.greatest, order,
        *_strided(query), count, heads // key_heads, ROTATION, size, BLOCK,
    )  # fmt: skip
    return packed, None if query_means is None or key_means is None else block_scores(query_means, key_means)
