"""Takes CPU memory for weights, and gives it back."""

from __future__ import annotations

import ctypes
import sys

import torch

# glibc keeps the holes that freed temporaries leave between small payloads, which can double a load's memory.
_MALLOC_TRIM = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def return_freed_memory() -> None:
    if _MALLOC_TRIM is not None:
        _MALLOC_TRIM(0)


def to_host(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor.cpu()`, several times as fast: the driver takes page faults one by one, and zeroing on all cores."""
    return tensor if tensor.is_cpu else torch.zeros_like(tensor, device="cpu").copy_(tensor)
