"""Rounds a matrix one column at a time, letting the later columns make up for the errors of the earlier ones.

With H the second moments of a layer's inputs, a row's errors e cost e H e^T. Factor H as U U^T with U upper
triangular: the cost is then a sum of squares whose j-th term holds only the errors up to j, so each column has one
best value to aim at. This is the rounding of GPTQ (Frantar et al., 2022), in the form of LDLQ (Chee et al., 2023).
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ..kernels.panel import round_panel
from .fitting import Grid, inverse

_PANEL = 64  # Columns that take the errors before them in one matrix product.


class Feedback:
    def __init__(self, moments: Tensor) -> None:
        """Raises `torch.linalg.LinAlgError` unless `moments` is positive definite."""
        # The columns that matter most go first, while there are others left to make up for them.
        backwards = moments.diagonal().argsort(stable=True)
        # One dimension at a time: a GPU would spell out a pair of indices for each entry, in four times the memory.
        factor = torch.linalg.cholesky(moments[backwards].index_select(1, backwards)).flip(0, 1)
        pivots = factor.diagonal().clone()
        self._order, self._carry = backwards.flip(0), factor.div_(pivots)
        self.importance = (pivots / pivots.max()).square()[self._order.argsort()]
        """What each column's error costs once the others have made up for it."""

    def round(self, weight: Tensor, grids: Sequence[Grid]) -> Tensor:
        """The int8 codes of `weight`, on grids that cover its rows in their order."""
        (rows, columns), (_, offset, low, high, _) = weight.shape, grids[0]
        steps = torch.cat([grid.step for grid in grids]).reshape(rows, -1).T
        offsets = [grid.offset for grid in grids if grid.offset is not None]
        origins = torch.zeros_like(steps) if offset is None else torch.cat(offsets).reshape(rows, -1).T
        codes = weight.new_empty((columns, rows), dtype=torch.int8)
        errors = weight.new_empty((columns, rows), dtype=torch.float32)
        for start in range(0, columns, _PANEL):
            panel = slice(start, start + _PANEL)
            chosen = self._order[panel]
            groups = chosen // (columns // len(steps))
            step, values = steps[groups].contiguous(), (weight.T[chosen] - origins[groups]).float().contiguous()
            aims = torch.addmm(values, self._carry[:start, panel].T, errors[:start])
            codes[chosen], errors[panel] = round_panel(
                aims, values, step, inverse(step), self._carry[panel, panel], low, high
            )
        return codes.T
