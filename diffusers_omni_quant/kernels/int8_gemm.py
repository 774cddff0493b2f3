"""The INT8 matrix product, and whether a device can run it."""

from __future__ import annotations

import functools

import torch

from . import scaled_gemm
from .activate import quantize_tokens
from .runtime import Operation

MOST_COLUMNS = 2**31 // 128**2  # Beyond this a sum could overflow int32.

int8_gemm = Operation("int8_gemm", scaled_gemm.reference, scaled_gemm.launch)


def has_slow_int8(device: torch.device) -> bool:
    """The B300's tensor cores take FP8 at full rate, and INT8 only by an older generation's instruction."""
    return device.type == "cuda" and torch.version.hip is None and torch.cuda.get_device_capability(device) == (10, 3)


@functools.cache
def _hardware_obstacle(device: torch.device) -> str | None:
    if device.type != "cuda":
        return f"no INT8 product on {device.type}"
    if torch.version.hip is None and torch.cuda.get_device_capability(device) < (8, 0):
        return "the INT8 product needs an RTX 30, an A100 or a newer GPU"
    return None


@torch.compiler.assume_constant_result
def int8_obstacle(device: torch.device) -> str | None:
    """Why activations stay unquantized on `device`, or None if INT8 products run there."""
    return _hardware_obstacle(device) or quantize_tokens.obstacle(device) or int8_gemm.obstacle(device)
