"""Finds the grids of least squared error, for many groups of weights at once.

Each group is rounded on several trial grids, and the codes of each trial get their least-squares scale. A K-quant
stores scales as small integers, so it then tries the integers around that optimum against the weights themselves.

Inside, weights are `[weights of a group, groups of a block, blocks]`, so that every sum and broadcast runs along
long contiguous rows. Results have one block per row, with int8 for integers and float32 for float16 values.

`importance` has the shape of `blocks`, and weighs each weight's squared error.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

HALF_MAX = 65504.0
HALF_TINY = 2.0**-24
WEIGHT_LIMIT = 1e9  # Beyond what any type can hold, and small enough for sums of squares.

# A trial's overshoot is where it puts an extreme weight, in steps beyond the last code: a positive one clips it.
# Several times as many trials lower the error on trained weights by under 1%.
_SYMMETRIC_TRIALS = 15
_AFFINE_OVERSHOOTS = (-0.6, -0.2, 0.2, 0.6)
_MOST_IMPORTANCE = 1e3  # Within a group. Beyond it, sums in float32 would cancel.


class Grid(NamedTuple):
    """The values that each group's weights can take: `step * code + offset`, for codes from `low` to `high`."""

    step: Tensor
    """`[blocks, groups]`, as `offset` is."""
    offset: Tensor | None
    low: int
    high: int
    fields: tuple[Tensor, ...]
    """The numbers in which a block stores that."""

    def nearest(self, blocks: Tensor) -> Tensor:
        x = blocks.unflatten(1, (self.step.shape[1], -1)).clamp(-WEIGHT_LIMIT, WEIGHT_LIMIT)
        offset = None if self.offset is None else self.offset[..., None]
        return _round(x, self.step[..., None], offset, self.low, self.high).to(torch.int8).flatten(1)


class _Groups:
    def __init__(self, blocks: Tensor, importance: Tensor | None, count: int) -> None:
        self.x, self._importance = _to_groups(blocks, count), None
        self.size: Tensor | int = len(self.x)
        if importance is not None:
            # At least 1, so that a sum over codes that are not all alike is too.
            weights = _to_groups(importance, count)
            self._importance = (weights * (_MOST_IMPORTANCE / weights.amax(0))).clamp_(min=1)
            self.size = self._importance.sum(0)

    def sum(self, values: Tensor) -> Tensor:
        return (values if self._importance is None else values * self._importance).sum(0)

    def error(self, scale: Tensor, offset: Tensor | None, low: int, high: int) -> Tensor:
        x = self.x if offset is None else self.x - offset
        return self.sum(_round(x, scale, None, low, high).mul_(scale).sub_(x).square_())


def fit_symmetric(blocks: Tensor, importance: Tensor | None, low: int, high: int) -> Grid:
    """The field is a scale, for `scale * code`."""
    scale = _to_half_scale(_symmetric_scales(_Groups(blocks, importance, 1), low, high)).T
    return Grid(scale, None, low, high, (scale,))


def fit_affine(blocks: Tensor, importance: Tensor | None, high: int) -> Grid:
    """The fields are a scale and an offset, for `scale * code + offset`."""
    scale, offset = _affine_scales(_Groups(blocks, importance, 1), high, max_offset=HALF_MAX)
    scale, offset = _to_half_scale(scale).T, _to_half(offset).T
    return Grid(scale, offset, 0, high, (scale, offset))


def fit_symmetric_groups(
    blocks: Tensor, importance: Tensor | None, count: int, code_bits: int, scale_bits: int
) -> Grid:
    """The fields are a unit, and a signed integer scale for each group, for `unit * scale * code`."""
    groups = _Groups(blocks, importance, count)
    low, high, lowest_scale = -(2 ** (code_bits - 1)), 2 ** (code_bits - 1) - 1, -(2 ** (scale_bits - 1))
    ideal = _symmetric_scales(groups, low, high)
    unit = _to_half_scale(_extreme(ideal) / lowest_scale)
    trials = _neighbours(ideal, unit, lowest_scale, -lowest_scale - 1)
    _, scales = _best((groups.error(unit * trial, None, low, high), trial) for trial in trials)
    return Grid((unit * scales).T, None, low, high, (unit[:, None], scales.T.to(torch.int8)))


def fit_affine_groups(blocks: Tensor, importance: Tensor | None, count: int, code_bits: int, scale_bits: int) -> Grid:
    """The fields are two units, and two integers for each group, for `unit0 * scale * code - unit1 * minimum`."""
    groups = _Groups(blocks, importance, count)
    high, top = 2**code_bits - 1, 2**scale_bits - 1
    ideal_scales, offsets = _affine_scales(groups, high, max_offset=0.0)
    unit = _to_half_scale(ideal_scales.amax(0) / top)
    minimum_unit = _to_half_scale(offsets.amin(0).abs() / top)
    trials = []
    for scale in _neighbours(ideal_scales, unit, 0, top):
        # A changed scale stretches the grid about its middle, where most weights are.
        ideal_minimums = (unit * scale - ideal_scales) * (high / 2) - offsets
        trials += [(scale, minimum) for minimum in _neighbours(ideal_minimums, minimum_unit, 0, top)]
    _, scales, minimums = _best((groups.error(unit * s, -minimum_unit * m, 0, high), s, m) for s, m in trials)
    fields = torch.stack([unit, minimum_unit], dim=1), scales.T.to(torch.int8), minimums.T.to(torch.int8)
    return Grid((unit * scales).T, (-minimum_unit * minimums).T, 0, high, fields)


def _symmetric_scales(groups: _Groups, low: int, high: int) -> Tensor:
    """The largest weight goes to the negative side, which has one code more."""
    x, extreme = groups.x, _extreme(groups.x)

    def trial(overshoot: float) -> tuple[Tensor, Tensor]:
        codes = _round(x, extreme / (low - overshoot), None, low, high)
        correlation = groups.sum(codes * x)
        scale = correlation / groups.sum(codes.square_()).clamp_(min=1)
        return -scale * correlation, scale  # The error, less the weights' own energy.

    # The more codes there are, the more of them it can pay to leave unused for a grid that happens to fit.
    overshoots = np.linspace(0.6, -0.7 * math.sqrt(-low), _SYMMETRIC_TRIALS).tolist()
    return _best(map(trial, [0.0, *overshoots]))[1]


def _affine_scales(groups: _Groups, high: int, max_offset: float) -> tuple[Tensor, Tensor]:
    size, mean = groups.size, groups.sum(groups.x) / groups.size
    x = groups.x - mean  # Keeps the sums below from cancelling.
    max_offsets = max_offset - mean
    bottom = torch.minimum(x.amin(0), max_offsets)
    span = x.amax(0) - bottom

    def trial(below: float, above: float) -> tuple[Tensor, Tensor, Tensor]:
        step = span / (high + below + above)
        codes = _round(x, step, bottom.add(step, alpha=below), 0, high)
        total, correlation = groups.sum(codes), groups.sum(codes * x)
        squares = groups.sum(codes.square_())
        free_scale = correlation * size / (squares * size - total * total).clamp_(min=1)
        offset = torch.minimum(free_scale * total / -size, max_offsets)
        residual = correlation - offset * total
        scale = residual / squares.clamp_(min=1)
        return size * offset * offset - scale * residual, scale, offset

    overshoots = [(0.0, 0.0), *itertools.product(_AFFINE_OVERSHOOTS, repeat=2)]
    _, scale, offset = _best(itertools.starmap(trial, overshoots))
    return scale, offset + mean


def _best(trials: Iterable[tuple[Tensor, ...]]) -> tuple[Tensor, ...]:
    """For each group, the trial whose first item is least; of equals, the earliest."""
    remaining = iter(trials)
    best = next(remaining)
    for trial in remaining:
        better = trial[0] < best[0]
        best = tuple(torch.where(better, new, old) for new, old in zip(trial, best, strict=True))
    return best


def _round(x: Tensor, scale: Tensor, offset: Tensor | None, low: int, high: int) -> Tensor:
    steps = x * inverse(scale) if offset is None else (x - offset).mul_(inverse(scale))
    return steps.round_().clamp_(low, high)


def _neighbours(ideal: Tensor, unit: Tensor, low: int, high: int) -> list[Tensor]:
    below = (ideal * inverse(unit)).floor_()
    return [below.clamp(low, high), (below + 1).clamp_(low, high)]


def inverse(scale: Tensor) -> Tensor:
    return scale.reciprocal().nan_to_num_(posinf=0, neginf=0)


def _extreme(values: Tensor) -> Tensor:
    """The value of largest magnitude, with its sign."""
    least, most = values.amin(0), values.amax(0)
    return torch.where(most > -least, most, least)


def _to_half(values: Tensor) -> Tensor:
    return values.clamp(-HALF_MAX, HALF_MAX).half().float()


def _to_half_scale(values: Tensor) -> Tensor:
    """Scales are often subnormal in float16. Rounding those away from zero keeps the largest weight within reach."""
    return _to_half((values.abs() / HALF_TINY).ceil_().mul_(HALF_TINY).copysign_(values))


def _to_groups(blocks: Tensor, groups: int) -> Tensor:
    return blocks.unflatten(1, (groups, -1)).permute(2, 1, 0).contiguous().clamp(-WEIGHT_LIMIT, WEIGHT_LIMIT)
