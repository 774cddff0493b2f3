"""A weight's 8-bit operand, turned into that of the backward product: transposed, rotated along the outputs, in INT8.

It is made for each product and dropped, so no second copy of the weights exists. The rows' scales are left out, and
multiply the gradient. A rotation along the inputs stays in, and so passes to the product's result.
"""

from __future__ import annotations

import torch

from . import tiles
from .launcher import Launcher
from .rows import RowCode, finish_rows, round_to
from .runtime import Operation, jit, tl

COLUMNS, WARPS = 64, 4
_ROWS = 256  # Of one program: four runs of 64, which is the largest rotation.


def _reference(codes: torch.Tensor, rotation: int) -> tuple[torch.Tensor, torch.Tensor]:
    values, scales = finish_rows(codes.float().t().contiguous(), torch.float32, RowCode(torch.int8, rotation))
    return values, scales.view(-1)


@jit
def _signs(ROTATION: tl.constexpr) -> tl.tensor:
    """64 rows of the rotation's matrix, unscaled. An entry is negated for each digit, in base 4, that adds up to 3."""
    apart = tl.arange(0, 64)[:, None] ^ tl.arange(0, 64)[None, :]
    threes = apart & (apart >> 1)
    odd = (threes ^ (threes >> 2) ^ (threes >> 4)) & 1
    return tl.where(apart < ROTATION, 1.0 - 2.0 * odd, 0.0).to(tl.float16)


@jit
def _rotated_run(codes: tl.tensor, inside: tl.tensor, signs: tl.tensor, left: tl.tensor) -> tl.tensor:
    tile = tl.load(codes, mask=(tl.arange(0, 64) < left)[:, None] & inside[None, :], other=0.0)
    return tl.dot(tile.to(tl.float16).T, signs)


@jit
def transpose_kernel(
    out: tl.tensor, peaks: tl.tensor, scales: tl.tensor, codes: tl.tensor, depth: tl.tensor, width: tl.tensor,
    ROTATION: tl.constexpr, ROUND: tl.constexpr, COLUMNS: tl.constexpr, TILES: tl.constexpr,
) -> None:  # fmt: skip
    """Runs twice: for the peaks, and then to round. Tensor cores rotate and transpose at once, and exactly."""
    top, rows, signs = tl.program_id(1) * 256, tl.arange(0, 64), _signs(ROTATION)
    codes += top.to(tl.int64) * width + rows[:, None] * width
    for tile in range(TILES):
        columns = (tl.program_id(0) * TILES + tile) * COLUMNS + tl.arange(0, COLUMNS)
        inside, source = columns < width, codes + columns[None, :]
        a = _rotated_run(source, inside, signs, depth - top)
        b = _rotated_run(source + 64 * width, inside, signs, depth - top - 64)
        c = _rotated_run(source + 128 * width, inside, signs, depth - top - 128)
        d = _rotated_run(source + 192 * width, inside, signs, depth - top - 192)
        if ROTATION == 256:
            a, b, c, d = (a + b) + (c - d), (a + b) - (c - d), (c + d) + (a - b), (c + d) - (a - b)
        if ROUND:
            peak = tl.maximum(tl.load(peaks + columns, mask=inside, other=1.0), 1e-20)
            tl.store(scales + columns, peak * (ROTATION**-0.5 / 127), mask=inside & (top + columns * 0 == 0))
            factors, runs = (127.0 / peak)[:, None], (a, b, c, d)
            target = out + columns.to(tl.int64)[:, None] * depth + (top + rows)[None, :]
            for run in tl.static_range(4):
                stored = inside[:, None] & (rows < depth - top - 64 * run)[None, :]
                tl.store(target + 64 * run, round_to(runs[run] * factors, tl.int8), mask=stored)
        else:
            greatest = tl.max(tl.maximum(tl.maximum(tl.abs(a), tl.abs(b)), tl.maximum(tl.abs(c), tl.abs(d))), 1)
            bits = greatest.to(tl.int32, bitcast=True)  # Floats that are not negative have the order of their bits.
            tl.atomic_max(peaks.to(tl.pointer_type(tl.int32)) + columns, bits, mask=inside, sem="relaxed")


_launcher = Launcher(transpose_kernel)


def _launch(codes: torch.Tensor, rotation: int) -> tuple[torch.Tensor, torch.Tensor]:
    (depth, width), device = codes.shape, codes.device
    if rotation > _ROWS or depth % rotation:
        raise ValueError(f"{depth} rows cannot be rotated in runs of {rotation}.")
    out = torch.empty(width, depth, dtype=torch.int8, device=device)
    peaks = torch.zeros(width, dtype=torch.float32, device=device)
    scales, codes = torch.empty_like(peaks), codes.contiguous()
    count = 2 if tiles.is_hopper(device) else 1  # Other cards would spill registers in the loop.
    grid = -(-width // (COLUMNS * count)), -(-depth // _ROWS), 1
    for rounds in (False, True):
        _launcher(grid, WARPS, out, peaks, scales, codes, depth, width, rotation, rounds, COLUMNS, count)
    return out, scales


transposed_operand = Operation("transposed_operand", _reference, _launch)
