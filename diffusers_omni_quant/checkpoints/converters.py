"""Borrows diffusers' single-file converters for families that have no rules here.

A converter is run on tensors of row labels, not on weights. If all it does is rename, split, reorder and join
rows, the labels in its output say where each row comes from, and the weights can stay packed.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping

import torch

from .stored import Stored, joined

Converter = Callable[[dict[str, torch.Tensor]], Mapping[str, torch.Tensor]]

_SPACING = 7.125  # Any arithmetic on a label is most unlikely to give another label.


def convert_rows(tensors: Mapping[str, Stored], converter: Converter) -> dict[str, Stored]:
    """Raises ValueError if the converter does more than move whole rows."""
    sources = list(tensors.values())
    starts = torch.tensor([0, *itertools.accumulate(stored.rows for stored in sources)])

    def labels(rows: torch.Tensor, dimensions: int) -> torch.Tensor:
        column = (rows.double() + 0.3) * _SPACING
        if dimensions < 2:
            return column
        return torch.stack([column, -column], -1).view(len(rows), *[1] * (dimensions - 2), 2)

    labelled = {
        name: labels(torch.arange(stored.rows) + start, len(stored.shape))
        for (name, stored), start in zip(tensors.items(), starts, strict=False)
    }
    try:
        converted = converter(labelled)
    except Exception as error:
        raise ValueError(f"diffusers' converter failed on it ({type(error).__name__}: {error})") from error

    result = {}
    for name, output in converted.items():
        rows = (output.reshape(len(output), -1)[:, 0].double() / _SPACING - 0.3).round().long()
        known = bool(((rows >= 0) & (rows < starts[-1])).all())
        if not known or not torch.equal(output.double(), labels(rows, output.ndim)):
            raise ValueError(
                f"diffusers' converter changes the columns or values of {name}, which packed rows rule out"
            )
        owners, counts = (torch.bucketize(rows, starts, right=True) - 1).unique_consecutive(return_counts=True)
        pieces = zip(owners.tolist(), rows.split(counts.tolist()), strict=True)
        result[name] = joined([sources[owner].select(piece - starts[owner]) for owner, piece in pieces])
    return result
