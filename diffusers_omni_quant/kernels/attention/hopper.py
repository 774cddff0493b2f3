"""8-bit attention's form for Hopper, in Triton's Gluon. Importing it needs Triton.

A tile's softmax takes about as long as its two products. Here groups of four warps work on queries of their own and
never wait for each other, so that one's products run during another's softmax. One more warp fetches the tiles.
"""

from __future__ import annotations

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from ..launcher import OPTIONS
from .operands import KEYS, Operands
from .softmax import change_unit, normalizer, sets_of, weigh

GROUPS, QUERIES, STAGES = gl.constexpr(3), gl.constexpr(64), gl.constexpr(4)  # The queries are those of one group.
_async_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared  # Its name in Triton 3.6.


@gluon.jit
def _fetch(keys: gl.tensor, values: gl.tensor, ring: gl.tuple, sizes: gl.tuple, SHARING: gl.constexpr) -> None:
    key_tiles, value_tiles, filled, emptied = ring
    _, tiles, blocks, jobs = sizes
    turn = 0
    for job in range(gl.program_id(0), jobs, gl.num_programs(0)):
        first = job // blocks // SHARING * tiles
        for tile in range(first, first + tiles):
            stage = turn % STAGES
            mbarrier.wait(emptied.index(stage), (turn // STAGES & 1) ^ 1)
            barrier = filled.index(stage)
            mbarrier.expect(barrier, keys.block_type.nbytes + values.block_type.nbytes)
            _async_load(keys, [tile * keys.block_shape[0], 0], barrier, key_tiles.index(stage))
            _async_load(values, [tile * values.block_shape[0], 0], barrier, value_tiles.index(stage))
            turn += 1


@gluon.jit
def _attend(
    tensors: gl.tuple,
    ring: gl.tuple,
    own: gl.tensor,
    sizes: gl.tuple,
    HEADS: gl.constexpr,
    SHARING: gl.constexpr,
    GROUP: gl.constexpr,
) -> None:
    out, queries, query_scales, key_scales, value_units, unseen = tensors
    key_tiles, value_tiles, filled, emptied = ring
    count, tiles, blocks, jobs = sizes
    keys: gl.constexpr = key_tiles.shape[1]
    size: gl.constexpr = key_tiles.shape[2]
    by_row: gl.constexpr = gl.BlockedLayout([1, 16], [8, 4], [4, 1], [1, 0])
    of_scores: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, keys, 32])
    of_total: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, size, 32])
    of_weights: gl.constexpr = gl.DotOperandLayout(0, of_total, 4)
    of_rows: gl.constexpr = gl.SliceLayout(1, of_total)
    codes = own.index(GROUP)
    no_scores = gl.zeros((QUERIES, keys), gl.int32, of_scores)
    no_part = gl.zeros((QUERIES, size), gl.float32, of_total)
    of_sets: gl.constexpr = gl.max(sets_of(no_scores), 2).type.layout
    turn = 0
    for job in range(gl.program_id(0), jobs, gl.num_programs(0)):
        head, top = job // blocks, (job % blocks * GROUPS + GROUP) * QUERIES
        start = head.to(gl.int64) * count
        rows = start + gl.minimum(top + gl.arange(0, QUERIES, gl.SliceLayout(1, by_row)), count - 1)
        codes.store(gl.load(queries + rows[:, None] * size + gl.arange(0, size, gl.SliceLayout(0, by_row))[None, :]))
        hopper.fence_async_shared()
        rows = start + gl.minimum(top + gl.arange(0, QUERIES, gl.SliceLayout(1, of_sets)), count - 1)
        scales = gl.load(query_scales + rows)

        total, masses = no_part, gl.zeros((QUERIES, 4), gl.float32, of_sets)
        lowest = gl.full((QUERIES,), -1e30, gl.float32, gl.SliceLayout(1, of_sets))
        total_unit, total_top, mass_unit, mass_top = lowest, lowest, lowest, lowest
        first = head // SHARING * tiles
        for tile in range(first, first + tiles):
            stage = turn % STAGES
            set_scales = gl.load(key_scales + tile * 4 + gl.arange(0, 4, gl.SliceLayout(0, of_sets)))
            value_unit = gl.load(value_units + tile)
            mbarrier.wait(filled.index(stage), turn // STAGES & 1)
            scores = hopper.warpgroup_mma(codes, key_tiles.index(stage).permute((1, 0)), no_scores, use_acc=False)
            weights, sums, unit = weigh(scores, scales[:, None] * set_scales[None, :], value_tiles.dtype)
            weights = gl.convert_layout(weights, of_weights, assert_trivial=True)
            part = hopper.warpgroup_mma(
                weights, value_tiles.index(stage).permute((1, 0)), no_part, use_acc=False, is_async=True
            )
            kept, mass_unit, mass_top = change_unit(mass_unit, unit, mass_top)
            masses = masses * kept[:, None] + sums
            kept, total_unit, total_top = change_unit(total_unit, unit + value_unit, total_top)
            part = hopper.warpgroup_mma_wait(0, [part])
            mbarrier.arrive(emptied.index(stage))
            total = total * gl.convert_layout(kept, of_rows, assert_trivial=True)[:, None] + part
            turn += 1

        batch = head // HEADS
        factors = normalizer(masses, mass_unit, total_unit, gl.load(unseen + batch))
        total *= gl.convert_layout(factors, of_rows, assert_trivial=True)[:, None]
        tokens = top + gl.arange(0, QUERIES, of_rows)
        places = ((batch.to(gl.int64) * count + tokens) * HEADS + head % HEADS) * size
        target = out + places[:, None] + gl.arange(0, size, gl.SliceLayout(0, of_total))[None, :]
        gl.store(target, total.to(out.dtype.element_ty), mask=tokens[:, None] < count)


@gluon.jit(do_not_specialize=["count", "tiles", "blocks", "jobs"])
def hopper_kernel(
    out: gl.tensor, queries: gl.tensor, query_scales: gl.tensor, keys: gl.tensor, key_scales: gl.tensor,
    values: gl.tensor, value_units: gl.tensor, unseen: gl.tensor,
    count: gl.tensor, tiles: gl.tensor, blocks: gl.tensor, jobs: gl.tensor,
    HEADS: gl.constexpr, SHARING: gl.constexpr,
) -> None:  # fmt: skip
    """A job is one of a head's `blocks` of queries. `SHARING` heads have the same keys."""
    own = gl.allocate_shared_memory(gl.int8, [GROUPS, QUERIES, keys.block_shape[1]], keys.layout)
    key_tiles = gl.allocate_shared_memory(gl.int8, [STAGES, keys.block_shape[0], keys.block_shape[1]], keys.layout)
    value_tiles = gl.allocate_shared_memory(
        values.dtype, [STAGES, values.block_shape[0], values.block_shape[1]], values.layout
    )
    filled = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    emptied = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(filled.index(stage), count=1)
        mbarrier.init(emptied.index(stage), count=GROUPS)
    tensors = out, queries, query_scales, key_scales, value_units, unseen
    ring, sizes = (key_tiles, value_tiles, filled, emptied), (count, tiles, blocks, jobs)
    gl.warp_specialize(
        [
            (_attend, (tensors, ring, own, sizes, HEADS, SHARING, 0)),
            (_attend, (tensors, ring, own, sizes, HEADS, SHARING, 1)),
            (_attend, (tensors, ring, own, sizes, HEADS, SHARING, 2)),
            (_fetch, (keys, values, ring, sizes, SHARING)),
        ],
        [4, 4, 1],  # The warps of all but the first, and their registers.
        [160, 160, 24],
    )


def _tiles_of(x: torch.Tensor, rows: int) -> TensorDescriptor:
    width = x.shape[3]
    layout = gl.NVMMASharedLayout(swizzle_byte_width=width, element_bitwidth=8)
    return TensorDescriptor(x, [x.numel() // width, width], [width, 1], [rows, width], layout)


def launch(programs: int, out: torch.Tensor, packed: Operands) -> None:
    (batch, count, heads, size), (_, key_heads, tiles) = out.shape, packed.value_units.shape
    blocks = -(-count // (GROUPS.value * QUERIES.value))
    jobs = batch * heads * blocks
    described = packed._replace(keys=_tiles_of(packed.keys, KEYS), values=_tiles_of(packed.values, size))
    hopper_kernel[(min(programs, jobs),)](
        out, *described, count, tiles, blocks, jobs, heads, heads // key_heads, num_warps=4, **OPTIONS
    )
