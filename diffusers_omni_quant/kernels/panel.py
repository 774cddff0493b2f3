"""Rounds a few columns of a weight in turn, and adds a share of each one's error to the aims of the later ones.

Arguments and results are `[columns, rows]`, with a power of two of columns. `carries[i, j]` is the share of column i's
error that column j takes, and only its upper triangle counts. Torch takes five launches for each column, and a large
model has millions of columns.
"""

from __future__ import annotations

import torch

from .launcher import Launcher
from .rows import round_to
from .runtime import Operation, jit, tl

_ROWS = 32


def _reference(
    aims: torch.Tensor,
    values: torch.Tensor,
    steps: torch.Tensor,
    inverse_steps: torch.Tensor,
    carries: torch.Tensor,
    low: int,
    high: int,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The int8 codes, and `values` less what the codes stand for."""
    codes, errors = aims.clone(memory_format=torch.contiguous_format), aims.new_empty(aims.shape)
    for aim, value, step, factor, error, carry in zip(
        codes, values, steps, inverse_steps, errors, carries.triu(1), strict=True
    ):
        torch.addcmul(value, aim.mul_(factor).round_().clamp_(low, high), step, value=-1, out=error)
        codes.addr_(carry, error)
    return codes.to(torch.int8), errors


@jit
def panel_kernel(
    codes: tl.tensor, errors: tl.tensor,
    aims: tl.tensor, values: tl.tensor, steps: tl.tensor, inverse_steps: tl.tensor, carries: tl.tensor,
    low: tl.tensor, high: tl.tensor, row_count: tl.tensor,
    COLUMNS: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    columns, rows = tl.arange(0, COLUMNS)[:, None], tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    exists = rows < row_count
    tile = tl.load(aims + columns * row_count + rows[None, :], mask=exists[None, :])
    for column in range(COLUMNS):
        at = column * row_count + rows
        aim = tl.sum(tl.where(columns == column, tile, 0.0), 0)
        code = round_to(tl.clamp(aim * tl.load(inverse_steps + at, mask=exists), low, high), tl.int8)
        error = tl.load(values + at, mask=exists) - code.to(tl.float32) * tl.load(steps + at, mask=exists)
        tl.store(codes + at, code, mask=exists)
        tl.store(errors + at, error, mask=exists)
        tile += tl.load(carries + column * COLUMNS + columns) * error[None, :]


_launcher = Launcher(panel_kernel)


def _launch(
    aims: torch.Tensor,
    values: torch.Tensor,
    steps: torch.Tensor,
    inverse_steps: torch.Tensor,
    carries: torch.Tensor,
    low: int,
    high: int,
) -> tuple[torch.Tensor, torch.Tensor]:
    columns, rows = aims.shape
    codes, errors = aims.new_empty(aims.shape, dtype=torch.int8), aims.new_empty(aims.shape)
    operands = (each.contiguous() for each in (aims, values, steps, inverse_steps, carries))
    _launcher((-(-rows // _ROWS), 1, 1), 1, codes, errors, *operands, float(low), float(high), rows, columns, _ROWS)
    return codes, errors


round_panel = Operation("round_panel", _reference, _launch)
