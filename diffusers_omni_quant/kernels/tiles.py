"""The tiles of the portable product: measured ones where we have them, else the fastest of a few on first use."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from .launcher import OPTIONS
from .runtime import jit, tl, triton


class Tile(NamedTuple):
    rows: int
    columns: int
    step: int
    warps: int
    stages: int

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.rows, self.columns, self.step


# Each fits the 99 KB of shared memory that consumer cards have. The first and last are the H100's.
CANDIDATES = (Tile(128, 128, 128, 4, 3), Tile(128, 256, 64, 8, 3), Tile(128, 128, 64, 4, 4), Tile(64, 128, 128, 4, 4))
# A Radeon's threads spill registers with more stages or fewer warps.
AMD_CANDIDATES = (Tile(128, 128, 64, 8, 2), Tile(64, 128, 64, 4, 2))
LONGEST_STEP = max(tile.step for tile in CANDIDATES)
FEW_OUTPUTS = 2**21
THIN, THIN_TILE = 256, Tile(64, 64, 128, 4, 6)  # For widths up to that, such as an adapter's rank.
_TIMED_CALLS = 4


@jit
def corner(
    index: tl.tensor, tokens: tl.tensor, width: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Tiles go down a band of 16 before they go across, so that those in flight share their operands in L2."""
    per_band = 16 * tl.cdiv(width, COLUMNS)
    top = index // per_band * 16
    height = tl.minimum(tl.cdiv(tokens, ROWS) - top, 16)
    return (top + index % per_band % height) * ROWS, index % per_band // height * COLUMNS


@functools.cache
def is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and torch.version.hip is None and torch.cuda.get_device_capability(device) == (9, 0)


@functools.cache
def multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


def measured(device: torch.device, tokens: int, width: int) -> Tile | None:
    """With few outputs, the larger tile would leave multiprocessors idle."""
    if not is_hopper(device):
        return None
    return THIN_TILE if width <= THIN else CANDIDATES[0 if tokens * width > FEW_OUTPUTS else -1]


def size_class(tokens: int) -> int:
    """A pooled vector, a prompt or a picture. Finer classes would be tuned anew for each resolution."""
    return (tokens > 64) + (tokens > 1024)


def _milliseconds(call: Callable[[], None], quantiles: Sequence[float]) -> list[float]:
    """Triton's own timer takes 256 MB to flush the cache, which a card that a model fills does not have."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    call()
    start.record()
    for _ in range(_TIMED_CALLS):
        call()
    end.record()
    end.synchronize()
    return [start.elapsed_time(end) / _TIMED_CALLS] * len(quantiles)


@functools.cache
def _tuner(kernel: Any) -> Any:
    configs = [
        triton.Config(dict(zip(("ROWS", "COLUMNS", "STEP"), tile.shape, strict=True)), tile.warps, tile.stages)
        for tile in (CANDIDATES if torch.version.hip is None else AMD_CANDIDATES)
    ]
    key = ["width", "depth", "size_class", "RANK"]
    return triton.autotune(configs, key, do_bench=_milliseconds, cache_results=True)(kernel)


def fastest(kernel: Any, arguments: tuple[Any, ...], tokens: int, width: int) -> Tile:
    """Triton keeps the timings beside its compiled kernels, so later processes time nothing."""
    tuner = _tuner(kernel)
    tuner[lambda tile: (triton.cdiv(tokens, tile["ROWS"]) * triton.cdiv(width, tile["COLUMNS"]),)](
        *arguments, **OPTIONS
    )
    best = tuner.best_config
    return Tile(best.kwargs["ROWS"], best.kwargs["COLUMNS"], best.kwargs["STEP"], best.num_warps, best.num_stages)
