"""Finds out what this machine's GPU does with the package: whether the kernels are right, and how fast."""

from __future__ import annotations

from typing import Any

import torch

from .advice import advice_for
from .checks import check_kernels
from .machine import describe_machine, kernel_notes
from .timings import time_attention, time_bus, time_products

__all__ = ["examine"]


def examine(device: torch.device) -> dict[str, Any]:
    """Plain data, with no path or user name in it."""
    found: dict[str, Any] = describe_machine(device)
    found["kernels"], found["errors"] = check_kernels(device)
    found |= {"products": time_products(device), "attention": time_attention(device), "bus": time_bus(device)}
    found["notes"] = kernel_notes()
    return found | advice_for(found)
