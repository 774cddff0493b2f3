"""8-bit attention's form for Hopper, in Triton's Gluon. Importing it needs Triton.

A tile's softmax takes about as long as its two products. Here groups of four warps work on queries of their own and
never wait for each other, so that one's products run during another's softmax. One more warp fetches the tiles into
a ring. In sparse attention each group has its own blocks of keys, and so its own ring and its own warp to fill it.

A program takes one block of queries for each group, and ends. The GPU starts programs in order, so that those which
run share a head, whose keys stay in its cache. Programs that loop over the heads drift apart, and take 40% longer.
"""

from __future__ import annotations

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from ..gluon_names import async_load, reinterpret
from ..launcher import OPTIONS
from .operands import BLOCK, Operands
from .routing import Routes
from .softmax import change_unit, normalizer, sets_of, shift_of, weigh

GROUPS, QUERIES = gl.constexpr(3), gl.constexpr(BLOCK)  # The queries are those of one group.


@gluon.jit
def _route(count: gl.tensor, GROUP: gl.constexpr) -> gl.tensor:
    """A group that is past the last query repeats the last route, and stores nothing."""
    routes = gl.cdiv(count, QUERIES)
    return gl.program_id(1).to(gl.int64) * routes + gl.minimum(gl.program_id(0) * GROUPS + GROUP, routes - 1)


@gluon.jit
def _fetch(
    keys: gl.tensor, values: gl.tensor, routes: gl.tuple, ring: gl.tuple, sizes: gl.tuple,
    SHARING: gl.constexpr, STAGES: gl.constexpr, RING: gl.constexpr,
) -> None:  # fmt: skip
    key_blocks, value_blocks, filled, emptied = ring
    count, tiles, summary_tiles = sizes
    first, length = gl.program_id(1) // SHARING * 2 * (tiles + summary_tiles), tiles
    if len(routes) > 0:
        route = _route(count, RING)
        listed, length = routes[1] + route * tiles, gl.load(routes[2] + route)
    for turn in range(summary_tiles + length):
        tile = turn - summary_tiles
        pair = 2 * tile, 2 * tile + 1
        if len(routes) > 0:
            summaries = 2 * (tiles + summary_tiles + tile) * 0x10001 + 0x10000
            entry = gl.load(listed + tile, mask=tile >= 0, other=summaries)
            pair = entry & 0xFFFF, entry >> 16
        stage = RING * STAGES + turn % STAGES
        mbarrier.wait(emptied.index(stage), (turn // STAGES & 1) ^ 1)
        barrier = filled.index(stage)
        mbarrier.expect(barrier, 2 * (keys.block_type.nbytes + values.block_type.nbytes))
        for half in gl.static_range(2):
            block, slot = first + pair[half], 2 * stage + half
            async_load(keys, [block * keys.block_shape[0], 0], barrier, key_blocks.index(slot))
            async_load(values, [block * values.block_shape[0], 0], barrier, value_blocks.index(slot))


@gluon.jit
def _add_tile(
    state: gl.tuple, own: gl.tuple, ring: gl.tuple, pair: gl.tuple, biases: gl.tensor,
    STAGES: gl.constexpr, RING: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    total, masses, unit, top, turn = state
    codes, query_scales, no_scores, no_part, scales, greatest = own
    key_tiles, value_tiles, filled, emptied = ring
    stage = RING * STAGES + (turn & STAGES - 1)
    sets = gl.arange(0, 4, gl.SliceLayout(0, masses.type.layout))[None, :]
    first, second = scales + (pair[0] * 8 + sets), scales + (pair[1] * 8 + sets)
    key_scales, value_units = (gl.load(first), gl.load(second)), (gl.load(first + 4), gl.load(second + 4))
    mbarrier.wait(filled.index(stage), (turn & STAGES) // STAGES)
    scores = hopper.warpgroup_mma(codes, key_tiles.index(stage).permute((1, 0)), no_scores, use_acc=False)
    factors = query_scales[:, None] * key_scales[0], query_scales[:, None] * key_scales[1]
    shifts = shift_of(value_units[0], greatest), shift_of(value_units[1], greatest)
    weights, sums, own_unit = weigh(scores, factors, shifts, biases, value_tiles.dtype)
    weights = gl.convert_layout(weights, gl.DotOperandLayout(0, total.type.layout, 4), assert_trivial=True)
    values = value_tiles.index(stage).permute((1, 0))
    part = hopper.warpgroup_mma(weights, values, no_part, use_acc=False, is_async=True)
    kept, unit, top = change_unit(unit, own_unit, top)
    masses = masses * kept[:, None] + sums
    part = hopper.warpgroup_mma_wait(0, [part])
    mbarrier.arrive(emptied.index(stage))
    total = total * gl.convert_layout(kept, gl.SliceLayout(1, total.type.layout), assert_trivial=True)[:, None] + part
    return total, masses, unit, top, turn + 1


@gluon.jit
def _attend(
    tensors: gl.tuple, routes: gl.tuple, biasing: gl.tuple, ring: gl.tuple, own_codes: gl.tensor, sizes: gl.tuple,
    HEADS: gl.constexpr, SHARING: gl.constexpr, STAGES: gl.constexpr, GROUP: gl.constexpr,
) -> None:  # fmt: skip
    out, queries, query_scales, scales, greatest, unseen = tensors
    count, tiles, summary_tiles = sizes
    is_sparse: gl.constexpr = len(routes) > 0
    own_ring: gl.constexpr = GROUP if is_sparse else 0
    keys: gl.constexpr = ring[0].shape[1]
    size: gl.constexpr = ring[0].shape[2]
    by_row: gl.constexpr = gl.BlockedLayout([1, 16], [8, 4], [4, 1], [1, 0])
    of_scores: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, keys, 32])
    of_total: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, size, 32])
    of_rows: gl.constexpr = gl.SliceLayout(1, of_total)
    codes, places = own_codes.index(GROUP), gl.arange(0, keys, gl.SliceLayout(0, of_scores))
    no_scores = gl.zeros((QUERIES, keys), gl.int32, of_scores)
    no_part = gl.zeros((QUERIES, size), gl.float32, of_total)
    of_sets: gl.constexpr = gl.max(sets_of(no_scores)[0], 2).type.layout

    head, top = gl.program_id(1), (gl.program_id(0) * GROUPS + GROUP) * QUERIES
    start = head.to(gl.int64) * count
    rows = start + gl.minimum(top + gl.arange(0, QUERIES, gl.SliceLayout(1, by_row)), count - 1)
    codes.store(gl.load(queries + rows[:, None] * size + gl.arange(0, size, gl.SliceLayout(0, by_row))[None, :]))
    hopper.fence_async_shared()
    rows = start + gl.minimum(top + gl.arange(0, QUERIES, gl.SliceLayout(1, of_sets)), count - 1)
    value_unit = gl.load(greatest + head // SHARING * 2 + 1)
    own = codes, gl.load(query_scales + rows), no_scores, no_part, scales, value_unit
    lowest = gl.full((QUERIES,), -1e30, gl.float32, gl.SliceLayout(1, of_sets))
    state = no_part, gl.zeros((QUERIES, 4), gl.float32, of_sets), lowest, lowest, gl.to_tensor(0)

    first, length = head // SHARING * 2 * (tiles + summary_tiles), tiles
    if is_sparse:
        order, lists, lengths, summary_biases = routes
        route = _route(count, GROUP)
        for tile in range(summary_tiles):
            skipped = gl.load(summary_biases + (route * summary_tiles + tile) * keys + places).to(gl.float32)
            block = first + 2 * (tiles + tile)
            state = _add_tile(state, own, ring, (block, block + 1), skipped[None, :], STAGES, own_ring)
        listed = lists + route * tiles
        length, entry = gl.load(lengths + route), gl.load(listed)
    for left in range(length, 0, -1):
        if is_sparse:  # The next entry is read a tile ahead, since the blocks' scales wait for it.
            pair = first + (entry & 0xFFFF), first + (entry >> 16)
            listed += 1
            entry = gl.load(listed, mask=left > 1)
        else:
            pair = first + 2 * (tiles - left), first + 2 * (tiles - left) + 1
        biases = None
        if len(biasing) > 0:
            columns = gl.where(places < keys // 2, pair[0], pair[1]) * (keys // 2) + places % (keys // 2)
            biases = gl.load(biasing[0] + columns).to(gl.float32)[None, :]
            if len(biasing) > 1:
                at = start + gl.minimum(top + gl.arange(0, QUERIES, gl.SliceLayout(1, of_scores)), count - 1)
                biases = gl.where(biases < -1e30, biases, biases * gl.load(biasing[1] + at)[:, None])
        state = _add_tile(state, own, ring, pair, biases, STAGES, own_ring)

    total, masses, unit, _, _ = state
    batch, tokens = head // HEADS, top + gl.arange(0, QUERIES, of_rows)
    factors = normalizer(masses, unit, gl.load(unseen + batch))
    total = total * gl.convert_layout(factors, of_rows, assert_trivial=True)[:, None] * gl.exp2(value_unit)
    inside = tokens < count
    if is_sparse:
        tokens = gl.load(order + head // SHARING * count + tokens, mask=inside)
    starts = ((batch.to(gl.int64) * count + tokens) * HEADS + head % HEADS) * size
    target = out + starts[:, None] + gl.arange(0, size, gl.SliceLayout(0, of_total))[None, :]
    gl.store(target, total.to(out.dtype.element_ty), mask=inside[:, None])


@gluon.jit(do_not_specialize=["count", "tiles", "summary_tiles"])
def hopper_kernel(
    out: gl.tensor, queries: gl.tensor, query_scales: gl.tensor, keys: gl.tensor, values: gl.tensor,
    scales: gl.tensor, greatest: gl.tensor, unseen: gl.tensor, biasing: gl.tuple, routes: gl.tuple,
    count: gl.tensor, tiles: gl.tensor, summary_tiles: gl.tensor, HEADS: gl.constexpr, SHARING: gl.constexpr,
) -> None:  # fmt: skip
    """`SHARING` heads have the same keys. Tuples omit what is None."""
    rings: gl.constexpr = GROUPS if len(routes) > 0 else 1
    stages: gl.constexpr = 2 if len(routes) > 0 else 4
    block: gl.constexpr = keys.block_shape[0]
    size: gl.constexpr = keys.block_shape[1]
    own = gl.allocate_shared_memory(gl.int8, [GROUPS, QUERIES, size], keys.layout)
    key_blocks = gl.allocate_shared_memory(gl.int8, [2 * rings * stages, block, size], keys.layout)
    value_blocks = gl.allocate_shared_memory(values.dtype, [2 * rings * stages, size, block], values.layout)
    filled = gl.allocate_shared_memory(gl.int64, [rings * stages, 1], mbarrier.MBarrierLayout())
    emptied = gl.allocate_shared_memory(gl.int64, [rings * stages, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(rings * stages):
        mbarrier.init(filled.index(stage), count=1)
        mbarrier.init(emptied.index(stage), count=GROUPS // rings)
    # Two blocks, one after the other, are laid out as a tile is.
    key_tiles = reinterpret(key_blocks, gl.int8, [rings * stages, 2 * block, size], keys.layout)
    value_tiles = reinterpret(value_blocks, values.dtype, [rings * stages, size, 2 * block], values.layout)
    tensors, sizes = (out, queries, query_scales, scales, greatest, unseen), (count, tiles, summary_tiles)
    to_fill, to_read = (key_blocks, value_blocks, filled, emptied), (key_tiles, value_tiles, filled, emptied)
    if rings == 1:
        gl.warp_specialize(
            [
                (_attend, (tensors, routes, biasing, to_read, own, sizes, HEADS, SHARING, stages, 0)),
                (_attend, (tensors, routes, biasing, to_read, own, sizes, HEADS, SHARING, stages, 1)),
                (_attend, (tensors, routes, biasing, to_read, own, sizes, HEADS, SHARING, stages, 2)),
                (_fetch, (keys, values, routes, to_fill, sizes, SHARING, stages, 0)),
            ],
            [4, 4, 1],  # The warps of all but the first, and their registers.
            [160, 160, 32],
        )
    else:
        gl.warp_specialize(
            [
                (_attend, (tensors, routes, biasing, to_read, own, sizes, HEADS, SHARING, stages, 0)),
                (_attend, (tensors, routes, biasing, to_read, own, sizes, HEADS, SHARING, stages, 1)),
                (_attend, (tensors, routes, biasing, to_read, own, sizes, HEADS, SHARING, stages, 2)),
                (_fetch, (keys, values, routes, to_fill, sizes, SHARING, stages, 0)),
                (_fetch, (keys, values, routes, to_fill, sizes, SHARING, stages, 1)),
                (_fetch, (keys, values, routes, to_fill, sizes, SHARING, stages, 2)),
            ],
            [4, 4, 1, 1, 1],
            [160, 160, 32, 32, 32],
        )


def _blocks_of(x: torch.Tensor, rows: int) -> TensorDescriptor:
    width = x.shape[3]
    layout = gl.NVMMASharedLayout(swizzle_byte_width=width, element_bitwidth=8)
    return TensorDescriptor(x, [x.numel() // width, width], [width, 1], [rows, width], layout)


def launch(out: torch.Tensor, packed: Operands, routes: Routes) -> None:
    batch, count, heads, size = out.shape
    described = packed._replace(keys=_blocks_of(packed.keys, BLOCK), values=_blocks_of(packed.values, size))
    optional = (tuple(each for each in group if each is not None) for group in (packed[-2:], routes))
    hopper_kernel[-(-count // (GROUPS.value * QUERIES.value)), batch * heads](
        out, *described[:-2], *optional, count, *routes.tiles(packed),
        heads, heads // packed.keys.shape[1], num_warps=4, **OPTIONS,
    )  # fmt: skip
