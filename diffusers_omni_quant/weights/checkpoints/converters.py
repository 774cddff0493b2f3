"""Borrows diffusers' single-file converters for families that have no rules here.

A converter is run on tensors of row labels, not on weights. If all it does is rename, split, reorder and join
rows, the labels in its output say where each row comes from, and the weights can stay packed. If it does more to
small tensors, such as reshaping a table of modulations, it gets their values.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection, Mapping

import torch

from .files import MODEL_PREFIXES
from .stored import Stored, in_memory, joined

Converter = Callable[[dict[str, torch.Tensor]], Mapping[str, torch.Tensor]]

_SPACING = 7.125  # Any arithmetic on a label is most unlikely to give another label.
_SMALL_TENSOR = 2**20


def convert(tensors: Mapping[str, Stored], converter: Converter, wanted: Collection[str]) -> dict[str, Stored]:
    """The first way of calling the converter that gives all that is `wanted`, or else the one that gives most."""
    results, errors = [], []
    # Some converters look for the prefix that opening the file took off.
    for reads_small, prefix in itertools.product((False, True), ("", MODEL_PREFIXES[0])):
        named = {prefix + name: stored for name, stored in tensors.items()}
        values = {name: t.unpacked().read().float() for name, t in named.items() if reads_small and _is_small(name, t)}
        try:
            results.append(convert_rows({n: t for n, t in named.items() if n not in values}, converter, values))
        except ValueError as error:
            errors.append(error)
            continue
        if results[-1].keys() >= set(wanted):
            # A surplus weight means another model. Other tensors, such as blur kernels, the model makes itself.
            return {n: t for n, t in results[-1].items() if n in wanted or n.endswith((".weight", ".bias"))}
    best = max(results, key=lambda result: len(result.keys() & set(wanted)), default={})
    if errors and not best.keys() & set(wanted):
        raise errors[0]
    return best


def _is_small(name: str, stored: Stored) -> bool:
    return math.prod(stored.shape) <= _SMALL_TENSOR and not (name.endswith("weight") and len(stored.shape) == 2)


def convert_rows(
    tensors: Mapping[str, Stored], converter: Converter, values: Mapping[str, torch.Tensor] | None = None
) -> dict[str, Stored]:
    """Raises ValueError if the converter does more than move whole rows of `tensors`. `values` are float32."""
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
        converted = converter(labelled | dict(values or {}))
    except Exception as error:
        raise ValueError(f"diffusers' converter failed on it ({type(error).__name__}: {error})") from error

    result = {}
    for name, output in converted.items():
        if values and output.dtype != torch.float64:
            result[name] = in_memory(output)
            continue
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
