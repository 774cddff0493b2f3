"""Chooses the blocks of keys that each block of queries attends to exactly. Each other block counts as its summary.

The first `routed` tokens of a sample are video. A block of them takes itself, its two neighbours and the blocks whose
mean key best suits its mean query, up to `density` of the video's blocks. It also takes every block that holds anything
else, and queries in such a block take everything.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch

from ..launcher import Launcher
from ..runtime import jit, tl
from .operands import BLOCK, Operands, key_blocks
from .selection import FIRST, find_limit, rank_of, ranked, take

CHUNK = 128
_ONE = 2**16  # The density is a fixed-point number, so that torch and the kernel round alike.


class Routes(NamedTuple):
    """All None for dense attention. Each but the first starts with [batch, heads, blocks of queries]."""

    order: torch.Tensor | None = None
    lists: torch.Tensor | None = None
    """An entry is a tile: the numbers of two blocks, in 16 bits each."""
    lengths: torch.Tensor | None = None
    summary_biases: torch.Tensor | None = None
    """A summary weighs as much as its block's keys, or nothing if that block is listed."""

    def tiles(self, packed: Operands) -> tuple[int, int]:
        """How many tiles of a head hold its keys, and how many its summaries."""
        stored = packed.scales.shape[2] // 2
        return (stored, 0) if self.lists is None else (self.lists.shape[3], stored - self.lists.shape[3])


def reference(scores: torch.Tensor, routed: torch.Tensor, count: int, density: float) -> torch.Tensor:
    """From the [batch, heads, query blocks, key blocks] scores of `count` queries to which blocks are exact."""
    own, blocks = torch.arange(scores.shape[2], device=scores.device)[:, None], scores.shape[3]
    others, routed = torch.arange(blocks, device=scores.device), routed.view(-1, 1, 1, 1)
    whole = routed // BLOCK
    wanted = ((whole * round(density * _ONE) + _ONE // 2) // _ONE).clamp_min(3) + blocks - whole
    wanted = torch.where((own >= whole) & (routed < count), blocks, wanted + wanted % 2)
    ranks = ranked(-scores).masked_fill((others >= whole) | ((others - own).abs() <= 1), FIRST)
    return ranks.argsort(dim=3, stable=True).argsort(dim=3) < wanted


@jit(do_not_specialize=["count", "blocks", "slots", "share"])
def route_kernel(
    lists: tl.tensor, lengths: tl.tensor, summary_biases: tl.tensor, scores: tl.tensor, routed: tl.tensor,
    count: tl.tensor, blocks: tl.tensor, slots: tl.tensor, share: tl.tensor,
    WEIGHT: tl.constexpr, BLOCK: tl.constexpr, CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    """Overwrites the scores. `slots` is the blocks' number, rounded up to whole tiles of summaries."""
    own, video = tl.program_id(0), tl.load(routed + tl.program_id(2))
    route = (tl.program_id(2).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)) * tl.num_programs(0) + own
    whole = video // BLOCK
    wanted = tl.maximum((whole * share + 2**15) >> 16, 3) + blocks - whole
    wanted = tl.where((own >= whole) & (video < count), blocks, tl.minimum(wanted + wanted % 2, blocks))
    tl.store(lengths + route, wanted // 2)

    scores += route * blocks
    ranks = scores.to(tl.pointer_type(tl.int32))
    for start in range(0, blocks, CHUNK):
        others = start + tl.arange(0, CHUNK)
        by_score = rank_of(-tl.load(scores + others, mask=others < blocks))
        is_forced = (others >= whole) | (tl.abs(others - own) <= 1)
        tl.store(ranks + others, tl.where(is_forced, -(2**31), tl.maximum(by_score, 1 - 2**31)), mask=others < blocks)
    limit, ties = find_limit(ranks, blocks, wanted, 32, CHUNK)
    taken = 0
    for start in range(0, slots, CHUNK):
        others = start + tl.arange(0, CHUNK)
        inside = others < blocks
        chosen, before, ties, taken = take(tl.load(ranks + others, mask=inside), inside, limit, ties, taken)
        tl.store(lists + route * blocks + before, others.to(tl.int16), mask=chosen)
        biases = tl.where(chosen | ~inside, -float("inf"), WEIGHT).to(tl.float16)
        tl.store(summary_biases + route * slots + others, biases, mask=others < slots)


_launcher = Launcher(route_kernel)


def launch(scores: torch.Tensor, order: torch.Tensor, routed: torch.Tensor, density: float) -> Routes:
    (batch, heads, own, blocks), slots = scores.shape, key_blocks(scores.shape[3]) * BLOCK
    lists, lengths = torch.empty_like(scores, dtype=torch.int16), scores.new_empty(scores.shape[:3], dtype=torch.int32)
    biases = scores.new_empty((batch, heads, own, slots), dtype=torch.float16)
    _launcher(
        (own, heads, batch), 1, lists, lengths, biases, scores, routed,
        order.shape[2], blocks, slots, round(density * _ONE), math.log2(BLOCK), BLOCK, CHUNK,
    )  # fmt: skip
    return Routes(order, lists.view(torch.int32), lengths, biases)
