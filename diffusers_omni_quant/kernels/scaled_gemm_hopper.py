"""The 8-bit product's form for Hopper, in Triton's Gluon. Importing it needs Triton.

One warp fetches operands into a ring of shared memory, and keeps on during the epilogue. Two groups of four warps each
multiply half of a tile's rows. An adapter's operands follow the weight's through the same ring: 64 of its 16-bit
columns are as many bytes as one step of the product.
"""

from __future__ import annotations

import torch
from torch.nn import functional
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from .gluon_names import async_load, async_store, reinterpret
from .launcher import Launcher
from .tiles import corner

ROWS, STEP = gl.constexpr(128), gl.constexpr(128)
_COLUMNS, _STAGES = 256, 4
_BYTES, _WORDS = gl.NVMMASharedLayout(128, 8), gl.NVMMASharedLayout(128, 16)


@gluon.jit
def _fill(
    ring: gl.tuple, turn: gl.tensor, x: gl.tensor, weight: gl.tensor, top: gl.tensor, left: gl.tensor, depth: gl.tensor
) -> gl.tensor:
    x_tiles, weight_tiles, filled, emptied = ring
    stages: gl.constexpr = x_tiles.shape[0]
    for start in range(0, depth, STEP):
        stage = turn % stages
        mbarrier.wait(emptied.index(stage), (turn // stages & 1) ^ 1)
        mbarrier.expect(filled.index(stage), x.block_type.nbytes + weight.block_type.nbytes)
        async_load(x, [top, start], filled.index(stage), x_tiles.index(stage))
        async_load(weight, [left, start], filled.index(stage), weight_tiles.index(stage))
        turn += 1
    return turn


@gluon.jit
def _fetch(x: gl.tensor, weight: gl.tensor, hidden: gl.tensor, up: gl.tensor, ring: gl.tuple, sizes: gl.tuple) -> None:
    tokens, width, depth, rank = sizes
    columns: gl.constexpr = weight.block_shape[0]
    turn = gl.to_tensor(0)
    for index in range(gl.program_id(0), gl.cdiv(tokens, ROWS) * gl.cdiv(width, columns), gl.num_programs(0)):
        top, left = corner(index, tokens, width, ROWS, columns)
        turn = _fill(ring, turn, x, weight, top, left, depth)
        if up is not None:
            turn = _fill(ring, turn, hidden, up, top, left, 2 * rank)


@gluon.jit
def _multiply(
    out: gl.tensor, x_scales: gl.tensor, scales: gl.tensor, bias: gl.tensor,
    ring: gl.tuple, outgoing: gl.tensor, sizes: gl.tuple, ADAPTED: gl.constexpr, GROUP: gl.constexpr,
) -> None:  # fmt: skip
    x_tiles, weight_tiles, filled, emptied = ring
    tokens, width, depth, rank = sizes
    stages: gl.constexpr = x_tiles.shape[0]
    rows: gl.constexpr = ROWS // 2
    columns: gl.constexpr = weight_tiles.shape[1]
    is_int8: gl.constexpr = x_tiles.dtype == gl.int8  # Triton has no integer instruction of 256 columns.
    of_total: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128 if is_int8 else columns, 32])
    of_values: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])
    of_columns: gl.constexpr = gl.SliceLayout(0, of_values)
    own, turn = outgoing.index(GROUP), 0
    for index in range(gl.program_id(0), gl.cdiv(tokens, ROWS) * gl.cdiv(width, columns), gl.num_programs(0)):
        top, left = corner(index, tokens, width, ROWS, columns)
        top += GROUP * rows
        # Read early, and spread over the threads, so that they are neither waited for nor spilled.
        at = top + gl.arange(0, rows, gl.SliceLayout(1, of_values))
        row_scales = gl.load(x_scales + at, mask=at < tokens, other=0.0)
        across = left + gl.arange(0, columns, gl.BlockedLayout([columns // 128], [32], [4], [0]))
        column_scales = gl.load(scales + across, mask=across < width, other=0.0)
        if bias is not None:
            biases = gl.load(bias + across, mask=across < width, other=0.0)

        total = gl.zeros((rows, columns), gl.int32 if is_int8 else gl.float32, of_total)
        for start in range(0, depth, STEP):
            stage = turn % stages
            mbarrier.wait(filled.index(stage), turn // stages & 1)
            inputs, weights = x_tiles.index(stage).slice(GROUP * rows, rows), weight_tiles.index(stage)
            pending = hopper.warpgroup_mma(inputs, weights.permute((1, 0)), total, is_async=True)
            total = hopper.warpgroup_mma_wait(1, [pending])
            mbarrier.arrive(emptied.index((turn + stages - 1) % stages), pred=start > 0)
            turn += 1
        total = hopper.warpgroup_mma_wait(0, [total])
        mbarrier.arrive(emptied.index((turn - 1) % stages))

        values = gl.convert_layout(total, of_values, assert_trivial=True).to(gl.float32) * row_scales[:, None]
        values *= gl.convert_layout(column_scales, of_columns)[None, :]
        if bias is not None:
            values += gl.convert_layout(biases, of_columns).to(gl.float32)[None, :]
        if ADAPTED:
            for _ in range(0, rank, STEP // 2):
                slot = turn % stages
                mbarrier.wait(filled.index(slot), turn // stages & 1)
                hidden = reinterpret(x_tiles.index(slot), out.dtype, [ROWS, STEP // 2], out.layout)
                up = reinterpret(weight_tiles.index(slot), out.dtype, [columns, STEP // 2], out.layout)
                values = hopper.warpgroup_mma(hidden.slice(GROUP * rows, rows), up.permute((1, 0)), values)
                mbarrier.arrive(emptied.index(slot))
                turn += 1

        # Storing half at a time leaves shared memory for one more stage of the ring.
        halves = gl.split(gl.permute(gl.reshape(values.to(out.dtype), (rows, 2, columns // 2)), (0, 2, 1)))
        for half in gl.static_range(2):
            tma.store_wait(0)
            own.store(halves[half])
            hopper.fence_async_shared()
            async_store(out, [top, left + half * (columns // 2)], own)
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["tokens", "rank"])
def hopper_kernel(
    out: gl.tensor, x: gl.tensor, weight: gl.tensor, x_scales: gl.tensor, scales: gl.tensor, bias: gl.tensor,
    hidden: gl.tensor, up: gl.tensor, tokens: gl.tensor, width: gl.tensor, depth: gl.tensor, rank: gl.tensor,
    STAGES: gl.constexpr,
) -> None:  # fmt: skip
    x_tiles = gl.allocate_shared_memory(x.dtype, [STAGES, ROWS, STEP], x.layout)
    weight_tiles = gl.allocate_shared_memory(x.dtype, [STAGES, weight.block_shape[0], STEP], x.layout)
    outgoing = gl.allocate_shared_memory(out.dtype, [2, out.block_shape[0], out.block_shape[1]], out.layout)
    filled = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    emptied = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(filled.index(stage), count=1)
        mbarrier.init(emptied.index(stage), count=2)
    ring, sizes = (x_tiles, weight_tiles, filled, emptied), (tokens, width, depth, rank)
    gl.warp_specialize(
        [
            (_multiply, (out, x_scales, scales, bias, ring, outgoing, sizes, up is not None, 0)),
            (_multiply, (out, x_scales, scales, bias, ring, outgoing, sizes, up is not None, 1)),
            (_fetch, (x, weight, hidden, up, ring, sizes)),
        ],
        [4, 1],  # The warps of all but the first, and their registers.
        [240, 24],
    )


_launcher = Launcher(hopper_kernel)


def _aligned(rows: torch.Tensor) -> torch.Tensor:
    """TMA reads rows that start at multiples of 16 bytes. What lies past their ends, it reads as zeros."""
    if rows.data_ptr() % 16 == rows.stride(0) % 8 == 0:
        return rows
    return functional.pad(rows, (0, 8 - rows.shape[1] % 8))


def launch(
    programs: int, out: torch.Tensor, x: torch.Tensor, weight: torch.Tensor,
    x_scales: torch.Tensor, scales: torch.Tensor, bias: torch.Tensor | None,
    hidden: torch.Tensor | None, up: torch.Tensor | None,
) -> None:  # fmt: skip
    (width, depth), rows, columns, step = weight.shape, ROWS.value, _COLUMNS, STEP.value
    tokens, rank = out.numel() // width, 0 if up is None else up.shape[1]

    def adapter(matrix: torch.Tensor | None, block: int) -> TensorDescriptor | None:
        if matrix is None:
            return None
        matrix = _aligned(matrix).view(x.dtype)
        return TensorDescriptor(matrix, [matrix.shape[0], 2 * rank], [matrix.stride(0), 1], [block, step], _BYTES)

    _launcher(
        (programs, 1, 1), 4,
        TensorDescriptor(out, [tokens, width], [width, 1], [rows // 2, columns // 2], _WORDS),
        TensorDescriptor(x, [tokens, depth], [depth, 1], [rows, step], _BYTES),
        TensorDescriptor(weight.view(x.dtype), [width, depth], [depth, 1], [columns, step], _BYTES),
        x_scales, scales, bias, adapter(hidden, rows), adapter(up, columns), tokens, width, depth, rank, _STAGES,
    )  # fmt: skip
