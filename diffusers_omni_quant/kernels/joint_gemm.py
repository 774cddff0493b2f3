"""The FP8 products of up to three weights with one input, side by side, in one launch.

With few tokens, a call to cuBLAS keeps the host busy for longer than the product keeps the GPU.
Weights are E4M3 bytes, and their scales are float32 viewed as int32: a layer's parameters as they are, since each
view would cost the host too. `biases` has an entry for each weight, or is empty. The result is bfloat16.
"""

from __future__ import annotations

import functools
import itertools

import torch

from .fp8_gemm import fp8_gemm, has_fp8_units
from .launcher import Launcher
from .runtime import Operation, jit, tl

MOST_WEIGHTS = 3
MOST_TOKENS = 1024  # Past this the GPU is the limit, and cuBLAS is a little faster.
MOST_TOKENS_ALONE = 512  # One narrow weight has few tiles, and cuBLAS spreads more tokens over the GPU better.
TILE = (128, 256, 128)  # Tokens, output columns and input columns.
STAGES = 4
WARPS = 8


def _reference(
    x: torch.Tensor,
    x_scales: torch.Tensor,
    weights: list[torch.Tensor],
    weight_scales: list[torch.Tensor],
    biases: list[torch.Tensor],
) -> torch.Tensor:
    products = [
        fp8_gemm.reference(x, x_scales, weight, scales.view(torch.float32), bias, torch.bfloat16)
        for weight, scales, bias in itertools.zip_longest(weights, weight_scales, biases)
    ]
    return torch.cat(products, -1)


@jit
def _as_fp8(pointer: tl.tensor) -> tl.tensor:
    return pointer.to(tl.pointer_type(tl.float8e4nv))


@jit(do_not_specialize=["tokens"])
def joint_gemm_kernel(
    out: tl.tensor, x: tl.tensor, x_scales: tl.tensor, tokens: tl.tensor,
    weight: tl.tensor, scales: tl.tensor, bias: tl.tensor, width: tl.tensor,
    weight_2: tl.tensor, scales_2: tl.tensor, bias_2: tl.tensor, width_2: tl.tensor,
    weight_3: tl.tensor, scales_3: tl.tensor, bias_3: tl.tensor, width_3: tl.tensor,
    DEPTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    out_width, tile = width + width_2 + width_3, tl.program_id(1)
    values = _as_fp8(weight)
    # Each weight starts on a new tile. Move on to the one that holds this program's.
    if tile >= tl.cdiv(width, COLUMNS):
        tile, out = tile - tl.cdiv(width, COLUMNS), out + width
        values, scales, width = _as_fp8(weight_2), scales_2, width_2
        if bias is not None:
            bias = bias_2
    if tile >= tl.cdiv(width, COLUMNS):
        tile, out = tile - tl.cdiv(width, COLUMNS), out + width
        values, scales, width = _as_fp8(weight_3), scales_3, width_3
        if bias is not None:
            bias = bias_3

    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns = tile.to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    # Past the edge the last row is read again, which keeps masks out of the loop.
    read_rows, read_columns, steps = tl.minimum(rows, tokens - 1), tl.minimum(columns, width - 1), tl.arange(0, STEP)
    x += read_rows[:, None] * DEPTH + steps[None, :]
    values += read_columns[None, :] * DEPTH + steps[:, None]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in tl.range(0, DEPTH, STEP, num_stages=STAGES):
        total = tl.dot(tl.load(x + start), tl.load(values + start), total)

    total *= tl.load(x_scales + read_rows)[:, None]
    total *= tl.load(scales + read_columns).to(tl.float32, bitcast=True)[None, :]
    if bias is not None:
        total += tl.load(bias + read_columns).to(tl.float32)[None, :]
    inside = (rows[:, None] < tokens) & (columns[None, :] < width)
    tl.store(out + rows[:, None] * out_width + columns[None, :], total.to(out.dtype.element_ty), mask=inside)


_launcher = Launcher(joint_gemm_kernel)


def _launch(
    x: torch.Tensor,
    x_scales: torch.Tensor,
    weights: list[torch.Tensor],
    weight_scales: list[torch.Tensor],
    biases: list[torch.Tensor],
) -> torch.Tensor:
    (batch, length, depth), (rows, columns, step) = x.shape, TILE
    parts, tiles, out_width = [], 0, 0
    for index, weight in enumerate(weights):
        width, weight_depth = weight.shape
        if weight_depth != depth or depth % step:
            raise ValueError(f"The input's width {depth} is not the weight's {weight_depth}, or no multiple of {step}.")
        parts += [weight.contiguous(), weight_scales[index], biases[index] if biases else None, width]
        tiles, out_width = tiles - (-width // columns), out_width + width
    parts += [*parts[:3], 0] * (MOST_WEIGHTS - len(weights))
    out = torch.empty(batch, length, out_width, dtype=torch.bfloat16, device=x.device)
    tokens = batch * length
    _launcher((-(-tokens // rows), tiles, 1), WARPS, out, x, x_scales, tokens, *parts, depth, *TILE, STAGES)
    return out


joint_gemm = Operation("joint_gemm", _reference, _launch)


@functools.cache
def is_hopper(device: torch.device) -> bool:
    """The tiles are tuned for Hopper, and need more shared memory than consumer cards have."""
    return has_fp8_units(device) and torch.cuda.get_device_capability(device) == (9, 0)


def suits(x: torch.Tensor, weight_count: int, dtype: torch.dtype) -> bool:
    """Whether one launch beats a call to cuBLAS for each weight."""
    # A compiled graph must not depend on the length.
    if torch.compiler.is_compiling() or weight_count > MOST_WEIGHTS:
        return False
    if dtype != torch.bfloat16:  # `fp8_gemm` rounds twice for the others, and the two must agree.
        return False
    batch, length, depth = x.shape
    most_tokens = MOST_TOKENS if weight_count > 1 else MOST_TOKENS_ALONE
    fits = 0 < batch * length <= most_tokens and depth % TILE[2] == 0
    return fits and is_hopper(x.device) and not joint_gemm.failure
