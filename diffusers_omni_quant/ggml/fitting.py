"""Finds the scales and codes of least squared error, for many groups of weights at once.

Each group is rounded on several trial grids, and the codes of each trial get their least-squares scale. A K-quant
stores scales as small integers, so it then tries the integers around that optimum against the weights themselves.

Inside, weights are `[weights of a group, groups of a block, blocks]`, so that every sum and broadcast runs along
long contiguous rows. Results have one block per row, with int8 for integers and float32 for float16 values.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable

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


def fit_symmetric(blocks: Tensor, low: int, high: int) -> tuple[Tensor, Tensor]:
    """Codes from `low` to `high` and a scale, for `scale * code`."""
    x = _to_groups(blocks, 1)
    scale = _to_half_scale(_symmetric_scales(x, low, high))
    return _to_blocks(_round(x, scale, None, low, high)), scale.T


def fit_affine(blocks: Tensor, high: int) -> tuple[Tensor, Tensor, Tensor]:
    """Codes from 0 to `high`, a scale and an offset, for `scale * code + offset`."""
    x = _to_groups(blocks, 1)
    scale, offset = _affine_scales(x, high, max_offset=HALF_MAX)
    scale, offset = _to_half_scale(scale), _to_half(offset)
    return _to_blocks(_round(x, scale, offset, 0, high)), scale.T, offset.T


def fit_symmetric_groups(blocks: Tensor, groups: int, code_bits: int, scale_bits: int) -> tuple[Tensor, ...]:
    """Signed codes, a unit, and a signed integer scale for each group, for `unit * scale * code`."""
    x = _to_groups(blocks, groups)
    low, high, lowest_scale = -(2 ** (code_bits - 1)), 2 ** (code_bits - 1) - 1, -(2 ** (scale_bits - 1))
    ideal = _symmetric_scales(x, low, high)
    unit = _to_half_scale(_extreme(ideal) / lowest_scale)
    trials = _neighbours(ideal, unit, lowest_scale, -lowest_scale - 1)
    _, scales = _best((_error(x, unit * trial, None, low, high), trial) for trial in trials)
    return _to_blocks(_round(x, unit * scales, None, low, high)), unit[:, None], scales.T.to(torch.int8)


def fit_affine_groups(blocks: Tensor, groups: int, code_bits: int, scale_bits: int) -> tuple[Tensor, ...]:
    """Unsigned codes, two units, and two integers for each group, for `unit0 * scale * code - unit1 * minimum`."""
    x = _to_groups(blocks, groups)
    high, top = 2**code_bits - 1, 2**scale_bits - 1
    ideal_scales, offsets = _affine_scales(x, high, max_offset=0.0)
    unit = _to_half_scale(ideal_scales.amax(0) / top)
    minimum_unit = _to_half_scale(offsets.amin(0).abs() / top)
    trials = []
    for scale in _neighbours(ideal_scales, unit, 0, top):
        # A changed scale stretches the grid about its middle, where most weights are.
        ideal_minimums = (unit * scale - ideal_scales) * (high / 2) - offsets
        trials += [(scale, minimum) for minimum in _neighbours(ideal_minimums, minimum_unit, 0, top)]
    _, scales, minimums = _best((_error(x, unit * s, -minimum_unit * m, 0, high), s, m) for s, m in trials)
    codes = _to_blocks(_round(x, unit * scales, -minimum_unit * minimums, 0, high))
    return codes, torch.stack([unit, minimum_unit], dim=1), scales.T.to(torch.int8), minimums.T.to(torch.int8)


def _symmetric_scales(x: Tensor, low: int, high: int) -> Tensor:
    """The largest weight goes to the negative side, which has one code more."""
    extreme = _extreme(x)

    def trial(overshoot: float) -> tuple[Tensor, Tensor]:
        codes = _round(x, extreme / (low - overshoot), None, low, high)
        correlation = (codes * x).sum(0)
        scale = correlation / codes.square_().sum(0).clamp_(min=1)
        return -scale * correlation, scale  # The error, less the weights' own energy.

    # The more codes there are, the more of them it can pay to leave unused for a grid that happens to fit.
    overshoots = np.linspace(0.6, -0.7 * math.sqrt(-low), _SYMMETRIC_TRIALS).tolist()
    return _best(map(trial, [0.0, *overshoots]))[1]


def _affine_scales(x: Tensor, high: int, max_offset: float) -> tuple[Tensor, Tensor]:
    size, mean = len(x), x.mean(0)
    x = x - mean  # Keeps the sums below from cancelling.
    max_offsets = max_offset - mean
    bottom = torch.minimum(x.amin(0), max_offsets)
    span = x.amax(0) - bottom

    def trial(below: float, above: float) -> tuple[Tensor, Tensor, Tensor]:
        step = span / (high + below + above)
        codes = _round(x, step, bottom.add(step, alpha=below), 0, high)
        total, correlation = codes.sum(0), (codes * x).sum(0)
        squares = codes.square_().sum(0)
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
    inverse = _inverse(scale)
    steps = x * inverse if offset is None else (x - offset).mul_(inverse)
    return steps.round_().clamp_(low, high)


def _error(x: Tensor, scale: Tensor, offset: Tensor | None, low: int, high: int) -> Tensor:
    x = x if offset is None else x - offset
    return _round(x, scale, None, low, high).mul_(scale).sub_(x).square_().sum(0)


def _neighbours(ideal: Tensor, unit: Tensor, low: int, high: int) -> list[Tensor]:
    below = (ideal * _inverse(unit)).floor_()
    return [below.clamp(low, high), (below + 1).clamp_(low, high)]


def _inverse(scale: Tensor) -> Tensor:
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


def _to_blocks(codes: Tensor) -> Tensor:
    return codes.to(torch.int8).permute(2, 1, 0).flatten(1)
