"""Lets layers that are called one after another on the same tensor, as q, k and v are, round it once."""

from __future__ import annotations

import weakref
from typing import Any

import torch

from ..kernels.activate import quantize_tokens
from ..kernels.rows import RowCode
from ..products import Activations

_last: dict[tuple[Any, ...], tuple[Activations, list[int], Any]] = {}  # One entry, for as long as its input lives.


def _forget(_: object) -> None:
    _last.clear()


def rounded_once(source: torch.Tensor, x: torch.Tensor, code: RowCode, layer: object) -> Activations:
    """`x` is `source` as the layer multiplies it."""
    if code.dtype is None or not x.numel():
        return Activations(x)
    if torch.compiler.is_compiling():
        # Inductor fuses torch's own operations with those before them. A rotation would take it several passes.
        quantize = quantize_tokens.reference if code.rotation == 1 else quantize_tokens
        return Activations(*quantize(x, *code), code, x.dtype)
    if source.is_inference():  # It has no version to show a change.
        return Activations(x)
    state = (id(source), source._version, source.data_ptr(), x.dtype, code)
    entry = _last.get(state)
    # A layer that comes again starts another pass, before which anything may have written to the tensor's memory.
    if entry is None or id(layer) in entry[1]:
        _last.clear()
        rounded = Activations(*quantize_tokens.run(x, *code), code, x.dtype)
        entry = _last[state] = rounded, [], weakref.ref(source, _forget)
    entry[1].append(id(layer))
    return entry[0]
