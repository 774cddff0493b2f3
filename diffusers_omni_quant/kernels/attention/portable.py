"""8-bit attention's form for any GPU with INT8 units."""

from __future__ import annotations

import torch

from ..launcher import Launcher
from ..runtime import jit, tl
from .operands import BLOCK, Operands
from .routing import Routes
from .softmax import change_unit, normalizer, shift_of, weigh

# Queries of a program, warps and stages, by the values' dtype: what fits a consumer card.
DENSE_TILES = {torch.float8_e4m3fn: (128, 8, 3), torch.float16: (128, 8, 2)}
SPARSE_TILE = BLOCK, 4, 2


@jit
def _add_tile(
    state: tl.tuple, own: tl.tuple, head: tl.tuple, blocks: tl.tuple, biases: tl.tensor, BLOCK: tl.constexpr
) -> tl.tuple:
    total, masses, unit, top = state
    codes, query_scales = own
    keys, values, scales, greatest = head
    size: tl.constexpr = codes.shape[1]
    places, channels, sets = tl.arange(0, 2 * BLOCK), tl.arange(0, size), tl.arange(0, 4)[None, :]
    starts = tl.where(places < BLOCK, blocks[0], blocks[1]) * (BLOCK * size)
    first, second = scales + blocks[0] * 8, scales + blocks[1] * 8
    factors = query_scales[:, None] * tl.load(first + sets), query_scales[:, None] * tl.load(second + sets)
    shifts = shift_of(tl.load(first + 4), greatest), shift_of(tl.load(second + 4), greatest)
    tile = tl.load(keys + (starts + places % BLOCK * size)[None, :] + channels[:, None])
    scores = tl.dot(codes, tile, out_dtype=tl.int32)
    weights, sums, own_unit = weigh(scores, factors, shifts, biases, values.dtype.element_ty)
    part = tl.dot(weights, tl.load(values + (starts + places % BLOCK)[:, None] + channels[None, :] * BLOCK))
    kept, unit, top = change_unit(unit, own_unit, top)
    return total * kept[:, None] + part, masses * kept[:, None] + sums, unit, top


@jit(do_not_specialize=["count", "tiles", "summary_tiles"])
def attention_kernel(
    out: tl.tensor, queries: tl.tensor, query_scales: tl.tensor, keys: tl.tensor, values: tl.tensor,
    scales: tl.tensor, greatest: tl.tensor, unseen: tl.tensor, key_biases: tl.tensor, bias_factors: tl.tensor,
    order: tl.tensor, lists: tl.tensor, lengths: tl.tensor, summary_biases: tl.tensor,
    count: tl.tensor, tiles: tl.tensor, summary_tiles: tl.tensor,
    HEADS: tl.constexpr, SHARING: tl.constexpr, SIZE: tl.constexpr, QUERIES: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """`SHARING` heads have the same keys."""
    batch, places, channels = tl.program_id(2).to(tl.int64), tl.arange(0, 2 * BLOCK), tl.arange(0, SIZE)
    head, tokens = batch * HEADS + tl.program_id(1), tl.program_id(0) * QUERIES + tl.arange(0, QUERIES)
    rows = head * count + tl.minimum(tokens, count - 1)
    own = tl.load(queries + rows[:, None] * SIZE + channels[None, :]), tl.load(query_scales + rows)
    first = head // SHARING * 2 * (tiles + summary_tiles)
    value_unit = tl.load(greatest + head // SHARING * 2 + 1)
    stored = keys + first * (BLOCK * SIZE), values + first * (BLOCK * SIZE), scales + first * 8, value_unit
    lowest = tl.full((QUERIES,), -1e30, tl.float32)
    state = tl.zeros((QUERIES, SIZE), tl.float32), tl.zeros((QUERIES, 4), tl.float32), lowest, lowest

    route, length = head * tl.num_programs(0) + tl.program_id(0), tiles
    if lists is not None:
        length = tl.load(lengths + route)
    for tile in range(length):
        blocks = 2 * tile, 2 * tile + 1
        if lists is not None:
            pair = tl.load(lists + route * tiles + tile)
            blocks = pair & 0xFFFF, pair >> 16
        biases = None
        if key_biases is not None:
            columns = tl.where(places < BLOCK, blocks[0], blocks[1]) * BLOCK + places % BLOCK
            biases = tl.load(key_biases + first * BLOCK + columns).to(tl.float32)[None, :]
            if bias_factors is not None:
                biases = tl.where(biases < -1e30, biases, biases * tl.load(bias_factors + rows)[:, None])
        state = _add_tile(state, own, stored, blocks, biases, BLOCK)
    if lists is not None:
        for tile in range(summary_tiles):
            skipped = tl.load(summary_biases + (route * summary_tiles + tile) * (2 * BLOCK) + places).to(tl.float32)
            state = _add_tile(state, own, stored, (2 * (tiles + tile), 2 * (tiles + tile) + 1), skipped[None, :], BLOCK)

    total = state[0] * normalizer(state[1], state[2], tl.load(unseen + batch))[:, None] * tl.exp2(value_unit)
    inside = tokens < count
    if order is not None:
        tokens = tl.load(order + head // SHARING * count + tokens, mask=inside)
    target = out + ((batch * count + tokens) * HEADS + tl.program_id(1))[:, None] * SIZE + channels[None, :]
    tl.store(target, total.to(out.dtype.element_ty), mask=inside[:, None])


_launcher = Launcher(attention_kernel)


def launch(out: torch.Tensor, packed: Operands, routes: Routes) -> None:
    batch, count, heads, size = out.shape
    queries, warps, stages = DENSE_TILES[packed.values.dtype] if routes.lists is None else SPARSE_TILE
    _launcher(
        (-(-count // queries), heads, batch), warps, out, *packed, *routes, count, *routes.tiles(packed),
        heads, heads // packed.keys.shape[1], size, queries, BLOCK, stages=stages,
    )  # fmt: skip
