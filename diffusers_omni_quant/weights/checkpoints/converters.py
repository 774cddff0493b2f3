"""Borrows diffusers' single-file converters for families that have no rules here.

A converter is run on tensors of row labels, not on weights. If all it does is rename, split, reorder and join
rows, the labels in its output say where each row comes from, and the weights can stay packed. If it does more to
small tensors, such as reshaping a table of modulations, it gets their values.
"""

from __future__ import annotations

import functools
import itertools
import math
import threading
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

import torch

from .inferring import other_spelling
from .stored import Stored, in_memory, joined

Converter = Callable[[dict[str, torch.Tensor]], Mapping[str, torch.Tensor]]

COMFY_PREFIX = "model.diffusion_model."
_WEIGHTS = (".weight", ".bias", ".scale")
_SPACING = 7.125  # Any arithmetic on a label is most unlikely to give another label.
_SMALL_TENSOR = 2**20


def convert(
    tensors: Mapping[str, Stored], converter: Converter, wanted: Collection[str], enough: Collection[str] = ()
) -> dict[str, Stored]:
    """The first way of calling the converter that gives `enough` of what is `wanted`, or else the best."""
    results, errors = [], []
    spellings = {other: t for name, t in tensors.items() if (other := other_spelling(name, t))}
    # Some converters look for ComfyUI's prefix, and each knows one name for a norm's vector.
    for respells, reads_small, prefix in itertools.product((False, True), (False, True), ("", COMFY_PREFIX)):
        named = {prefix + name: stored for name, stored in ((spellings if respells else {}) | dict(tensors)).items()}
        try:
            result = _with_small_values(named, converter) if reads_small else convert_rows(named, converter)
        except ValueError as error:
            errors.append(error)
            continue
        # A surplus weight means another model. Other tensors, such as blur kernels, the model makes itself.
        weights = {n for n, t in result.items() if n.endswith(_WEIGHTS) and not (respells and other_spelling(n, t))}
        results.append({name: stored for name, stored in result.items() if name in wanted or name in weights})
        if result.keys() >= set(enough or wanted):
            break
    best = max(results, key=lambda result: len(result.keys() & set(wanted)), default={})
    if errors and not best.keys() & set(wanted):
        raise errors[0]
    return best


def _with_small_values(tensors: Mapping[str, Stored], converter: Converter) -> dict[str, Stored]:
    """Zeros show the names and shapes, so that nothing is read from a file that turns out not to fit."""
    small = {name: stored for name, stored in tensors.items() if _is_small(name, stored)}
    large = {name: stored for name, stored in tensors.items() if name not in small}
    lock = threading.Lock()

    @functools.cache
    def converted() -> dict[str, Stored]:
        return convert_rows(large, converter, {name: t.unpacked().read().float() for name, t in small.items()})

    def deferred(name: str, outline: Stored) -> Stored:
        def read_rows(start: int, stop: int) -> torch.Tensor:
            with lock:  # Or each reader would convert them all.
                stored = converted()[name]
            return stored.read_rows(start, stop)

        return replace(outline, read_rows=read_rows)

    zeros = {name: torch.zeros(stored.shape, dtype=torch.float32) for name, stored in small.items()}
    return {n: t if t.packed else deferred(n, t) for n, t in convert_rows(large, converter, zeros).items()}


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
