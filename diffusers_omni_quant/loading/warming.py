"""Compiles the kernels that a model's plan foretells, on threads, while its weights load.

Triton compiles for widths, dtypes and alignments, and not for numbers of rows. So a few rows of zeros will do.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import nn

from ..formats import FORMATS, Payload
from ..kernels.activate import quantize_tokens
from ..kernels.int8_gemm import int8_gemm
from ..kernels.rows import RowCode
from ..layers import QuantizedLinear, packed_layers

_THREADS = 4
_LEAST_BYTES = 2**29  # A smaller model loads too soon to hide anything, and the scratch memory would count.
_ROWS, _DEPTH = 16, 256
_SIDES = (512, 2048, 4096)  # Of square outputs. The product has a form for each size.

Task = Callable[[], object]


def _round_input(columns: int, dtype: torch.dtype, code: RowCode, device: torch.device) -> None:
    quantize_tokens(torch.zeros(1, _ROWS, columns, dtype=dtype, device=device), *code)


def _decode(name: str, columns: int, dtype: torch.dtype, code: RowCode, device: torch.device) -> None:
    format = FORMATS[name]
    qweight = torch.zeros(_ROWS, format.row_bytes(columns), dtype=torch.uint8, device=device)
    payload = Payload(qweight, torch.ones(_ROWS, device=device))
    format.decode(payload, dtype) if code.dtype is None else format.operand(payload, code)


def _multiply(kinds: set[tuple[torch.dtype, bool]], device: torch.device) -> None:
    """All in one task, since Triton's tuner serves one thread at a time."""
    for dtype, has_bias in kinds:
        for side in _SIDES:
            rows, scales = torch.zeros(side, _DEPTH, dtype=torch.int8, device=device), torch.ones(side, device=device)
            bias = scales.to(dtype) if has_bias else None
            int8_gemm(rows[None], scales[None, :, None], rows.view(torch.uint8), scales, bias, dtype)


def _tasks(layers: list[QuantizedLinear], device: torch.device) -> Iterator[Task]:
    coded = [(layer, layer.code_on(device)) for layer in layers]
    yield functools.partial(
        _multiply,
        {(layer.compute_dtype, layer.bias is not None) for layer, code in coded if code.dtype == torch.int8},
        device,
    )
    kinds = dict.fromkeys((layer.format, layer.in_features, layer.compute_dtype, code) for layer, code in coded)
    for name, columns, dtype, code in kinds:
        # The first decoding to FP8 is checked against torch's, which zeros would always pass.
        if not FORMATS[name].is_operand(columns, code) and code.dtype != torch.float8_e4m3fn:
            yield functools.partial(_decode, name, columns, dtype, code, device)
    for columns, dtype, code in dict.fromkeys(kind[1:] for kind in kinds if kind[3].dtype is not None):
        yield functools.partial(_round_input, columns, dtype, code, device)


def start_warming(model: nn.Module, device: torch.device) -> list[Future[object]]:
    """Wait for them before the model is used. Cancel them if its load fails."""
    layers = [layer for layer in packed_layers(model).values() if isinstance(layer, QuantizedLinear)]
    if device.type != "cuda" or sum(layer.qweight.nbytes for layer in layers) < _LEAST_BYTES:
        return []
    pool = ThreadPoolExecutor(_THREADS, "omni-quant-compiler")
    futures = [pool.submit(task) for task in _tasks(layers, device)]
    pool.shutdown(wait=False)
    return futures
