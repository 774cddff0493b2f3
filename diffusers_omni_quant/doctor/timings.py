"""Times a layer, attention and the bus."""

from __future__ import annotations

import functools
import statistics
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from ..fusion.attention import kernel_obstacle
from ..kernels.attention import int8_attention
from ..placement import find_card
from ..products import DENSE, EIGHT_BIT
from . import samples
from .machine import anonymous

_SECONDS, _BATCH = 0.25, 0.02  # For each figure, and for the calls between two waits for the GPU.
_LAYERS = (("INT8", "int8"), ("FP8", "fp8"), ("Q4_K", "int8"), ("Q4_K", DENSE))
_ATTENTION = (1, 4608, 32, 128)  # FLUX.2-klein 9B's at 1024x1024.
_BUS_BYTES = 2**28
_NO_ROOM = "the GPU has too little free memory"


def _seconds(call: Callable[[], object], device: torch.device) -> float:
    """The median of several batches of calls."""

    def batch(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            call()
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        return (time.perf_counter() - start) / calls

    batch(1)  # Compiles.
    calls = max(1, int(_BATCH / (once := batch(1))))
    return statistics.median([once, *(batch(calls) for _ in range(int(_SECONDS / (calls * once))))])


def _rows(cases: dict[str, Callable[[], float] | str]) -> list[dict[str, Any]]:
    """A case is a timing to take, or the reason why there is none. The first is the baseline."""
    rows: list[dict[str, Any]] = []
    for name, case in cases.items():
        try:
            with torch.no_grad():
                outcome = case if isinstance(case, str) else case()
        except torch.OutOfMemoryError:
            outcome = _NO_ROOM
        if isinstance(outcome, str):
            rows.append({"name": name, "milliseconds": None, "speed": None, "cause": anonymous(outcome)})
        else:
            baseline = rows[0]["milliseconds"] if rows else outcome * 1e3
            speed = baseline and baseline / (outcome * 1e3)
            rows.append({"name": name, "milliseconds": outcome * 1e3, "speed": speed, "cause": None})
    return rows


def _dense_name(device: torch.device) -> str:
    return "BF16" if samples.dtype_for(device) == torch.bfloat16 else "FP16"


def time_products(device: torch.device) -> list[dict[str, Any]]:
    """A whole layer, so with the rounding of its input and the decoding of its weight."""
    tokens, columns, rows = samples.layer_shape(device)

    def timing(format: str | None = None, product: str = DENSE) -> float:
        x = samples.normal(device, 1, tokens, columns)
        if format is None:
            return _seconds(functools.partial(functional.linear, x, samples.normal(device, rows, columns)), device)
        return _seconds(functools.partial(samples.packed_layer(format, product, device), x), device)

    cases: dict[str, Callable[[], float] | str] = {_dense_name(device): timing}
    for format, product in _LAYERS:
        name = format if format.lower() == product else f"{format}, {'exact' if product == DENSE else product}"
        obstacle = product != DENSE and EIGHT_BIT[product].obstacle((rows, columns), device)
        cases[name] = obstacle or functools.partial(timing, format, product)
    return _rows(cases)


def time_attention(device: torch.device) -> list[dict[str, Any]]:
    def timing(is_dense: bool) -> float:
        query, key, value = (samples.normal(device, *_ATTENTION) for _ in range(3))
        if is_dense:
            query, key, value = (each.transpose(1, 2) for each in (query, key, value))
            return _seconds(lambda: functional.scaled_dot_product_attention(query, key, value), device)
        return _seconds(functools.partial(int8_attention, query, key, value, None, samples.value_dtype(device)), device)

    if obstacle := EIGHT_BIT["int8"].obstacle((1, 1), device) or kernel_obstacle(device):
        return _rows({"8-bit": obstacle})
    return _rows({_dense_name(device): lambda: timing(True), "8-bit": lambda: timing(False)})


def time_bus(device: torch.device) -> dict[str, Any] | None:
    """From memory that is pinned the way that placement pins it. None where weights cross no bus."""
    if device.type != "cuda" or (card := find_card(device.index)) is None or card.is_unified:
        return None
    memory = torch.ones(_BUS_BYTES, dtype=torch.uint8)
    with warnings.catch_warnings(action="ignore"):  # The result says it.
        pins = card.pin(memory)
    try:
        target = torch.empty_like(memory, device=device)
        speed = _BUS_BYTES / _seconds(lambda: target.copy_(memory, non_blocking=True), device)
    except torch.OutOfMemoryError:
        speed = None
    finally:
        if pins:
            card.unpin(memory)
    return {"pins": pins, "bytes_per_second": speed}
