"""Orders each head's tokens so that a block holds similar keys, which its summary then stands for well.

Keys are alike if the queries score them alike. As points in a few directions, they are halved along their first
principal one, again and again. Nothing is moved: the result is an order.
"""

from __future__ import annotations

import torch

from ..launcher import Launcher
from ..runtime import Operation, jit, tl
from .directions import DIRECTIONS, covariance, points_of, trace
from .operands import BLOCK
from .selection import find_limit, rank_of, ranked, take

SQUARINGS = 6  # Of a part's covariance, which leaves its first direction.
_SAMPLE_OF_HEAD, SAMPLE_OF_PART = 1024, 4096
# For long parts and short ones: warps, and how many points and ranks they take at a time.
LONG, SHORT, _LONGEST_FOR_A_WARP = (8, 512, 4096), (1, 64, 256), 2048


def _begin(query: torch.Tensor, key: torch.Tensor, video: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """The points, an order with the video first, and how many tokens that has."""
    order, routed = video.logical_not().argsort(dim=1, stable=True), video.sum(1, dtype=torch.int32)
    # Steps of the golden ratio, since even ones could all fall into one column of the frames.
    fractions = torch.arange(0, _SAMPLE_OF_HEAD * 40503, 40503, device=key.device) % 2**16
    samples = order.gather(1, fractions * routed[:, None] >> 16)
    points = [points_of(*each)[None] for each in zip(query, key, samples, strict=True)]
    order = order.int()[:, None].repeat(1, key.shape[2], 1)
    return torch.cat(points) if len(points) > 1 else points[0].contiguous(), order, routed


def _levels(count: int) -> range:
    return range(((count - 1) // BLOCK).bit_length())


def _reference(query: torch.Tensor, key: torch.Tensor, video: torch.Tensor) -> torch.Tensor:
    """`video` is [batch, tokens]. Gives [batch, key heads, tokens], in which the other tokens come last."""
    if query.untyped_storage().device.type == "meta":
        return key.new_empty((len(key), key.shape[2], key.shape[1]), dtype=torch.int32)
    points, order, routed = _begin(query, key, video)
    for own_points, own_order, count in zip(points, order, routed.tolist(), strict=True):
        for level in _levels(count):
            edges = [min((i * -(-count // BLOCK) >> level + 1) * BLOCK, count) for i in range(2 ** (level + 1) + 1)]
            for start, middle, end in zip(edges[::2], edges[1::2], edges[2::2], strict=False):
                if start < middle < end:
                    own_order[:, start:end] = _halved(own_points, own_order[:, start:end], middle - start)
    return order


def _halved(points: torch.Tensor, tokens: torch.Tensor, wanted: int) -> torch.Tensor:
    rows = points.take_along_dim(tokens[..., None].long(), 1).float()
    power, mean = covariance(rows[:, :: -(-rows.shape[1] // SAMPLE_OF_PART) | 1])
    for _ in range(SQUARINGS):
        power = power @ power
        power = power / trace(power).clamp_min(1e-30)
    ranks = ranked(((rows - mean) * power.sum(1, keepdim=True)).sum(2)) >> 16
    is_late = ranks.argsort(dim=1, stable=True).argsort(dim=1) >= wanted
    return tokens.gather(1, is_late.argsort(dim=1, stable=True))


@jit
def _load_points(
    points: tl.tensor, tokens: tl.tensor, places: tl.tensor, count: tl.tensor, DIRECTIONS: tl.constexpr
) -> tl.tensor:
    rows = tl.load(tokens + places, mask=places < count, other=0)[:, None] * DIRECTIONS
    return tl.load(points + rows + tl.arange(0, DIRECTIONS)[None, :], mask=(places < count)[:, None], other=0.0)


@jit(do_not_specialize=["count", "level"])
def halve_kernel(
    halved: tl.tensor, order: tl.tensor, ranks: tl.tensor, points: tl.tensor, routed: tl.tensor,
    count: tl.tensor, level: tl.tensor, SAMPLE: tl.constexpr, SQUARINGS: tl.constexpr, DIRECTIONS: tl.constexpr,
    BLOCK: tl.constexpr, ROWS: tl.constexpr, CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes one of the 2^level parts of a head's video, which are whole blocks."""
    part, video = tl.program_id(0), tl.load(routed + tl.program_id(2))
    blocks, head = tl.cdiv(video, BLOCK), tl.program_id(2).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)
    start = (part * blocks >> level) * BLOCK
    length = tl.minimum(((part + 1) * blocks >> level) * BLOCK, video) - start
    wanted = tl.minimum(((2 * part + 1) * blocks >> level + 1) * BLOCK - start, length)
    points += head * count * DIRECTIONS
    halved, order, ranks = halved + head * count + start, order + head * count + start, ranks + head * count + start

    stride, directions = tl.cdiv(length, SAMPLE) | 1, tl.arange(0, DIRECTIONS)
    power, mean = tl.zeros((DIRECTIONS, DIRECTIONS), tl.float32), tl.zeros((DIRECTIONS,), tl.float32)
    for first in range(0, tl.cdiv(length, stride), ROWS):
        rows = _load_points(points, order, (first + tl.arange(0, ROWS)) * stride, length, DIRECTIONS)
        power, mean = tl.dot(rows.T, rows, power), mean + tl.sum(rows.to(tl.float32), 0)
    sampled = tl.maximum(tl.cdiv(length, stride), 1).to(tl.float32)
    mean /= sampled
    power -= sampled * mean[:, None] * mean[None, :]
    for _ in range(SQUARINGS):
        power /= tl.maximum(tl.sum(tl.where(directions[:, None] == directions[None, :], power, 0.0)), 1e-30)
        power = tl.dot(power, power)
    direction = tl.sum(power, 0)

    for first in range(0, length, ROWS):
        at = first + tl.arange(0, ROWS)
        centred = _load_points(points, order, at, length, DIRECTIONS).to(tl.float32) - mean[None, :]
        tl.store(ranks + at, rank_of(tl.sum(centred * direction[None, :], 1)) >> 16, mask=at < length)
    limit, ties = find_limit(ranks, length, wanted, 16, CHUNK)
    taken = 0
    for first in range(0, length, CHUNK):
        places = first + tl.arange(0, CHUNK)
        inside = places < length
        chosen, before, ties, taken = take(tl.load(ranks + places, mask=inside), inside, limit, ties, taken)
        tokens = tl.load(order + places, mask=inside)
        tl.store(halved + tl.where(chosen, before, wanted + places - before), tokens, mask=inside)


_launcher = Launcher(halve_kernel)


def _launch(query: torch.Tensor, key: torch.Tensor, video: torch.Tensor) -> torch.Tensor:
    (points, order, routed), (batch, count, heads, _) = _begin(query, key, video), key.shape
    halved, ranks = order.clone(), torch.empty_like(order)
    for level in _levels(count):
        warps, rows, chunk = LONG if count >> level > _LONGEST_FOR_A_WARP else SHORT
        _launcher(
            (2**level, heads, batch), warps, halved, order, ranks, points, routed, count, level,
            SAMPLE_OF_PART, SQUARINGS, DIRECTIONS, BLOCK, rows, chunk, stages=1,
        )  # fmt: skip
        order, halved = halved, order
    return order


regroup = Operation("regroup", _reference, _launch)
