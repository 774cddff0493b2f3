"""The Triton kernel that all block types share.

A thread decodes runs of adjacent weights, each as wide as one 16-byte store. What differs between types is a function

    decode_run(block, start, table, WIDTH) -> float32 [runs, WIDTH]

of the pointer to each run's block and the run's first weight in it, both `[runs, 1]`. Its result must equal GGML's
whether or not the compiler fuses a multiplication with an addition. That holds for the present types because their
products are exact: a float16 has 11 significant bits, and no type multiplies it by an integer of more than 13.
"""

from __future__ import annotations

from typing import Any

import torch

from ..kernels.launcher import Launcher
from ..kernels.rotation import rotate
from ..kernels.rows import round_to
from ..kernels.runtime import jit, tl
from .bits import table_on
from .block_format import BlockFormat

TILE = 4096  # Weights per program, unless the output has 8 bits.
NUM_WARPS = 4


@jit(do_not_specialize=["blocks", "blocks_per_row"], do_not_specialize_on_alignment=["row_scale"])
def decode_kernel(
    packed: tl.tensor,
    out: tl.tensor,
    table: tl.tensor,
    row_scale: tl.tensor,
    blocks: tl.tensor,
    blocks_per_row: tl.tensor,
    ROTATION: tl.constexpr,
    DECODE_RUN: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_BYTES: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    position = tl.arange(0, TILE // WIDTH)[:, None] * WIDTH
    block = tl.program_id(0) * (TILE // BLOCK_SIZE) + position // BLOCK_SIZE
    # Runs past the end decode the last block again, so that only the store needs a mask.
    source = tl.minimum(block, blocks - 1).to(tl.uint32)
    values = DECODE_RUN(packed + source.to(tl.int64) * BLOCK_BYTES, position % BLOCK_SIZE, table, WIDTH)
    target = out + tl.program_id(0).to(tl.int64) * TILE + position
    if row_scale is not None:
        values = rotate(values, ROTATION) * tl.div_rn(1.0, tl.load(row_scale + source // blocks_per_row.to(tl.uint32)))
    tl.store(target + tl.arange(0, WIDTH)[None, :], round_to(values, out.dtype.element_ty), mask=block < blocks)


_launcher = Launcher(decode_kernel)


def constants(layout: BlockFormat, dtype: torch.dtype, tile: int, num_warps: int) -> tuple[Any, ...]:
    """The kernel's last compile-time arguments, of which the tile is the last."""
    if dtype.itemsize > 1:
        return layout.decode_run, layout.block_size, layout.block_bytes, 8, tile
    # One run per thread. With two, Triton converts a weight of each as an FP8 pair and takes the pair apart again,
    # which ptxas 12.8 compiles to wrong code.
    return (
        layout.decode_run,
        layout.block_size,
        layout.block_bytes,
        layout.widest_run,
        32 * num_warps * layout.widest_run,
    )


def launch(
    packed: torch.Tensor,
    layout: BlockFormat,
    out: torch.Tensor,
    row_scale: torch.Tensor | None = None,
    rotation: int = 1,
    tile: int = TILE,
    num_warps: int = NUM_WARPS,
) -> torch.Tensor:
    """Decode into the contiguous matrix `out`, rotating each row and dividing it by its scale if there is one."""
    weights = out.numel()
    if weights:
        if packed.data_ptr() % 16 or not packed.is_contiguous():
            packed = packed.clone(memory_format=torch.contiguous_format)
        fixed = constants(layout, out.dtype, tile, num_warps)
        _launcher(
            (-(-weights // fixed[-1]), 1, 1),
            num_warps,
            packed,
            out,
            None if layout.table is None else table_on(packed.device, layout.table),
            None if row_scale is None else row_scale.contiguous(),
            weights // layout.block_size,
            out.shape[1] // layout.block_size,
            rotation,
            *fixed,
        )
    return out
