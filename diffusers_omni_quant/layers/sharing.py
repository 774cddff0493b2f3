"""Lets layers that are called one after another on the same tensor, as q, k and v are, round it once."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils.weak import WeakTensorKeyDictionary

from ..kernels.activate import quantize_tokens
from ..kernels.rows import RowCode
from ..products import Activations

_last: Any = WeakTensorKeyDictionary()  # Holds one entry, for as long as its input lives.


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
    state = (source._version, source.data_ptr(), x.dtype, code)
    known, rounded, readers = _last.get(source, (None, None, ()))
    # A layer that comes again starts another pass, before which anything may have written to the tensor's memory.
    if known != state or id(layer) in readers:
        _last.clear()
        rounded, readers = Activations(*quantize_tokens(x, *code), code, x.dtype), []
        _last[source] = state, rounded, readers
    readers.append(id(layer))
    return rounded
