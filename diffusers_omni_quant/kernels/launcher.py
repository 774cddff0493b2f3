"""Launches a Triton kernel with less Python than `kernel[grid](...)`, which small models and short prompts wait for."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..common.private import private

_MOST_REMEMBERED = 1024  # Some strides follow the prompt's length, so a long-lived process keeps meeting new ones.
_FEATURE = "quick kernel launches"

# Triton's default depends on its release.
OPTIONS = {"enable_fp_fusion": True}


def _is_pointer(argument: Any) -> bool:
    """A tensor, a descriptor of one for TMA, or None in place of either."""
    return argument is None or isinstance(argument, Tensor) or hasattr(argument, "block_shape")


class Launcher:
    """Triton works out on every launch which compiled form suits the arguments. This remembers its answer.

    On NVIDIA the answer depends on the numbers' values and the tensors' dtypes and alignment, which make the key.
    On AMD it also depends on the size of each tensor's storage, and Triton is asked every time.
    """

    def __init__(self, kernel: Any) -> None:
        self._kernel = kernel
        self._pointers: list[int] | None = None
        self._remembered: dict[tuple[Any, ...], tuple[Any, ...]] = {}

    def __call__(self, grid: tuple[int, int, int], warps: int, *arguments: Any, stages: int = 3) -> None:
        """`arguments` are all of the kernel's, in order. The first points to memory on the current device."""
        if self._pointers is None:
            self._pointers = [i for i, each in enumerate(arguments) if _is_pointer(each)]
        described, values = list(arguments), list(arguments)
        for index in self._pointers:
            if isinstance(tensor := arguments[index], Tensor):
                # Given a tensor, Triton asks the driver where it is. That is in the key, so once is enough.
                values[index] = address = tensor.data_ptr()
                described[index] = tensor.dtype, tensor.get_device(), address % 16
            elif tensor is not None:
                described[index] = tensor.base.dtype, tensor.base.get_device(), *tensor.block_shape
        key = (warps, stages, *described)
        if (remembered := self._remembered.get(key)) is not None:
            # As Inductor launches kernels. The three omitted arguments serve Triton's own profiler.
            current_stream, run, function, metadata = remembered
            run(*grid, current_stream(described[0][1]), function, metadata, None, None, None, *values)
            return
        compiled = self._kernel[grid](*arguments, num_warps=warps, num_stages=stages, **OPTIONS)
        if compiled is None or torch.version.hip is not None:  # Triton's interpreter compiles nothing.
            return
        parts = (
            private(torch._C, "_cuda_getCurrentRawStream", _FEATURE),
            *(private(compiled, name, _FEATURE) for name in ("run", "function", "packed_metadata")),
        )
        if len(self._remembered) >= _MOST_REMEMBERED:
            self._remembered.clear()
        if all(part is not None for part in parts):
            self._remembered[key] = parts
