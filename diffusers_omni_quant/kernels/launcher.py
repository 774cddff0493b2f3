"""Launches a Triton kernel with less Python than `kernel[grid](...)`, which small models and short prompts wait for."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

_MOST_REMEMBERED = 1024  # Some strides follow the prompt's length, so a long-lived process keeps meeting new ones.
_SCALARS = frozenset((int, float, bool, type(None)))  # Quicker to recognize than for `isinstance` to rule out.


class Launcher:
    """Triton works out on every launch which compiled form suits the arguments. This remembers its answer.

    The answer depends on the numbers' values and the tensors' dtypes and alignment, so those are the key.
    """

    def __init__(self, kernel: Any) -> None:
        self._kernel = kernel
        self._compiled: dict[tuple[Any, ...], Any] = {}

    def __call__(self, grid: tuple[int, int, int], warps: int, *arguments: Any) -> None:
        """`arguments` are all of the kernel's, in order. The first is a tensor on the current device."""
        described = [
            each if type(each) in _SCALARS or not isinstance(each, Tensor) else (each.dtype, each.data_ptr() % 16)
            for each in arguments
        ]
        device = arguments[0].get_device()
        key = (device, warps, *described)
        compiled = self._compiled.get(key)
        if compiled is not None:
            # As Inductor launches kernels. The three omitted arguments serve Triton's own profiler.
            stream = torch._C._cuda_getCurrentRawStream(device)
            compiled.run(*grid, stream, compiled.function, compiled.packed_metadata, None, None, None, *arguments)
            return
        if len(self._compiled) >= _MOST_REMEMBERED:
            self._compiled.clear()
        self._compiled[key] = self._kernel[grid](*arguments, num_warps=warps)  # None under Triton's interpreter.
