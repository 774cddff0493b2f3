"""Finds the lowest ranks of a row in memory, without sorting it. Of equal ranks the first win, so a run repeats."""

from __future__ import annotations

import torch

from ..runtime import jit, tl

FIRST = -(2**31)


def ranked(values: torch.Tensor) -> torch.Tensor:
    """`rank_of` in torch."""
    bits = values.view(torch.int32)
    return bits ^ (bits >> 31 & 0x7FFFFFFF)


@jit
def rank_of(values: tl.tensor) -> tl.tensor:
    """Integers in the order of the float32 values. A NaN gets a place too, so that a list is never short."""
    bits = values.to(tl.int32, bitcast=True)
    return bits ^ (bits >> 31 & 0x7FFFFFFF)


@jit
def find_limit(
    ranks: tl.tensor, count: tl.tensor, wanted: tl.tensor, BITS: tl.constexpr, CHUNK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The `wanted` lowest are those under the limit, and so many of those at it. Ranks are signed and of `BITS`."""
    tl.debug_barrier()  # Other threads wrote the ranks.
    limit, ties = tl.full((), -(2 ** (BITS - 1)), tl.int64), wanted
    for bit in range(BITS):
        trial = limit + (tl.full((), 2 ** (BITS - 1), tl.int64) >> bit)
        under = tl.zeros((CHUNK,), tl.int32)
        for start in range(0, count, CHUNK):
            places = start + tl.arange(0, CHUNK)
            under += (tl.load(ranks + places, mask=places < count, other=0x7FFFFFFF) < trial.to(tl.int32)).to(tl.int32)
        left = wanted - tl.sum(under)
        limit, ties = tl.where(left >= 0, trial, limit), tl.where(left >= 0, left, ties)
    return limit.to(tl.int32), ties


@jit
def take(
    ranks: tl.tensor, inside: tl.tensor, limit: tl.tensor, ties: tl.tensor, taken: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """For each chunk in turn: which ranks are wanted, how many were before each, and the new `ties` and `taken`."""
    tied = (inside & (ranks == limit)).to(tl.int32)
    chosen = inside & (ranks < limit) | (tied != 0) & (tl.cumsum(tied, 0) <= ties)
    ones = chosen.to(tl.int32)
    return chosen, taken + tl.cumsum(ones, 0) - ones, ties - tl.sum(tied), taken + tl.sum(ones)
