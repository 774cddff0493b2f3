"""Compiles the kernels that a model's plan foretells, on threads, while its weights load.

Triton compiles for widths, dtypes and alignments, and not for numbers of rows. So a few rows of zeros will do.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait

import torch
from torch import nn

from ..formats import FORMATS, Payload
from ..kernels.activate import activate, quantize_tokens
from ..kernels.groups import group_affine
from ..kernels.int8_gemm import int8_gemm
from ..kernels.pixels import transform_pixels
from ..kernels.rows import RowCode
from ..layers import QuantizedLinear, packed_layers

_THREADS = 8
_LEAST_BYTES = 2**29  # A smaller model loads too soon to hide anything, and the scratch memory would count.
_ROWS, _DEPTH = 16, 256
_SIDES = (512, 2048, 4096)  # Of square outputs. The product has a form for each size.

Task = Callable[[], object]


def _round_input(
    plain: int, gated: int, activation: str, dtype: torch.dtype, code: RowCode, device: torch.device
) -> None:
    values, gate = (torch.zeros(1, _ROWS, width, dtype=dtype, device=device) for width in (plain, gated))
    if gated:
        activate(gate, gate if activation == "silu" else None, values if plain else None, activation, *code)
    else:
        quantize_tokens(values, *code)


def _input_of(layer: QuantizedLinear, block: nn.Module | None) -> tuple[int, int, str]:
    """A guess: the columns that come as they are, those that come through an activation, and that activation.

    These kernels take the longest to compile. In a fused block, a layer that narrows ends an MLP, and also takes the
    attention's output if no other layer is as wide as its input.
    """
    if block is None or layer.in_features <= layer.out_features:
        return layer.in_features, 0, ""
    widths = {each.out_features for each in block.modules() if isinstance(each, nn.Linear)}
    plain = 0 if widths & {layer.in_features, 2 * layer.in_features} else layer.out_features
    has_gelu = any("GELU" in type(each).__name__ for each in block.modules())
    return plain, layer.in_features - plain, "gelu" if has_gelu else "silu"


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


def _tasks(layers: list[QuantizedLinear], blocks: Iterable[nn.Module], device: torch.device) -> Iterator[Task]:
    coded = [(layer, layer.code_on(device)) for layer in layers]
    block_of = {layer: block for block in blocks for layer in block.modules()}
    inputs = {
        (*_input_of(layer, block_of.get(layer)), layer.compute_dtype, code) for layer, code in coded if code.dtype
    }
    for each in sorted(inputs, key=lambda each: -each[1]):
        yield functools.partial(_round_input, *each, device)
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


def _pass_pixels(channels: int, groups: int, dtype: torch.dtype, device: torch.device) -> None:
    """After a convolution, or with `groups` through a GroupNorm."""
    x = torch.zeros(1, 1, _ROWS, _ROWS, channels, dtype=dtype, device=device)
    row = x.new_zeros(channels)
    scale, shift = group_affine(x, None, row, row, groups, 1.0) if groups else (None, None)
    transform_pixels(x, row, None, scale, shift)


def _pixel_tasks(convnets: Iterable[nn.Module], device: torch.device) -> Iterator[Task]:
    kinds = dict.fromkeys(
        (len(module.weight), getattr(module, "num_groups", 0), module.weight.dtype)
        for convnet in convnets
        for module in convnet.modules()
        if isinstance(module, nn.Conv2d | nn.Conv3d | nn.GroupNorm) and module.weight is not None
    )
    return (functools.partial(_pass_pixels, *kind, device) for kind in kinds)


class Warming:
    """For models that have their quantized layers, their fused `blocks`, and fused UNets and VAE decoders."""

    def __init__(self, models: Iterable[nn.Module], blocks: Iterable[nn.Module], convnets: Iterable[nn.Module]) -> None:
        packed = (layer for model in models for layer in packed_layers(model).values())
        self._layers, self._blocks = [layer for layer in packed if isinstance(layer, QuantizedLinear)], list(blocks)
        self._convnets = list(convnets)
        self._futures: list[Future[object]] | None = None

    def start(self, device: torch.device) -> None:
        """Only the first call counts. Compiled kernels serve every GPU of a kind."""
        if self._futures is not None:
            return
        self._futures = []
        if device.type == "cuda" and sum(layer.qweight.nbytes for layer in self._layers) >= _LEAST_BYTES:
            pool = ThreadPoolExecutor(_THREADS, "omni-quant-compiler")
            tasks = itertools.chain(_tasks(self._layers, self._blocks, device), _pixel_tasks(self._convnets, device))
            self._futures = list(map(pool.submit, tasks))
            pool.shutdown(wait=False)

    def wait(self) -> None:
        """Before the models are used. A kernel that fails will say so itself."""
        wait(self._futures or ())
