"""Rotated INT8 rows with unquantized activations: decoded to floats, or multiplied as they are by a few tokens."""

from __future__ import annotations

import torch

from .launcher import Launcher
from .rotation import rotate, rotated
from .rows import load_row
from .runtime import Operation, jit, tl

FEW_TOKENS = 8
_CHUNK_ELEMENTS = 1 << 22
_BLOCK = 2048
_ROWS, _STEP = 32, 512
_WARPS = 4


def _decode_reference(codes: torch.Tensor, scales: torch.Tensor, rotation: int, dtype: torch.dtype) -> torch.Tensor:
    out = codes.new_empty(codes.shape, dtype=dtype)
    step = max(1, _CHUNK_ELEMENTS // codes.shape[1])
    for start in range(0, codes.shape[0], step):
        rows = slice(start, start + step)
        out[rows] = rotated(codes[rows].float(), rotation) * scales[rows, None]
    return out


@jit
def int8_decode_kernel(
    out: tl.tensor, codes: tl.tensor, scales: tl.tensor, width: tl.tensor, ROTATION: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    values = rotate(load_row(codes + row * width, columns, width), ROTATION) * tl.load(scales + row)
    tl.store(out + row * width + columns, values.to(out.dtype.element_ty), mask=columns < width)


_decode_launcher = Launcher(int8_decode_kernel)


def _launch_decode(codes: torch.Tensor, scales: torch.Tensor, rotation: int, dtype: torch.dtype) -> torch.Tensor:
    rows, width = codes.shape
    out, grid = codes.new_empty(codes.shape, dtype=dtype), (rows, -(-width // _BLOCK), 1)
    _decode_launcher(grid, _WARPS, out, codes.contiguous(), scales.contiguous(), width, rotation, _BLOCK)
    return out


def _thin_reference(
    x: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor, bias: torch.Tensor | None, rotation: int
) -> torch.Tensor:
    tokens, step = rotated(x.float(), rotation), max(1, _CHUNK_ELEMENTS // codes.shape[1])
    with torch.autocast(x.device.type, enabled=False):
        out = torch.cat([tokens @ rows.float().t() for rows in codes.split(step)], 1) * scales
    return (out if bias is None else out + bias).to(x.dtype)


@jit
def thin_product_kernel(
    out: tl.tensor, x: tl.tensor, codes: tl.tensor, scales: tl.tensor, bias: tl.tensor,
    width: tl.tensor, depth: tl.tensor, ROTATION: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    token, rows = tl.program_id(0), tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    codes += tl.minimum(rows, width - 1).to(tl.int64)[:, None] * depth
    total = tl.zeros((ROWS,), tl.float32)
    for start in range(0, depth, STEP):
        columns = start + tl.arange(0, STEP)[None, :]
        inputs = rotate(load_row(x + token * depth, columns, depth), ROTATION)
        total += tl.sum(load_row(codes, columns, depth) * inputs, 1)
    total *= load_row(scales, rows, width)
    if bias is not None:
        total += load_row(bias, rows, width)
    tl.store(out + token * width + rows, total.to(out.dtype.element_ty), mask=rows < width)


_thin_launcher = Launcher(thin_product_kernel)


def _launch_thin(
    x: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor, bias: torch.Tensor | None, rotation: int
) -> torch.Tensor:
    (tokens, depth), width = x.shape, len(codes)
    if depth != codes.shape[1]:
        raise ValueError(f"The input's width {depth} is not the weight's {codes.shape[1]}.")
    out = x.new_empty((tokens, width))
    _thin_launcher(
        (tokens, -(-width // _ROWS), 1), _WARPS, out, x.contiguous(), codes.contiguous(), scales.contiguous(),
        None if bias is None else bias.contiguous(), width, depth, rotation, _ROWS, max(_STEP, rotation),
    )  # fmt: skip
    return out


int8_decode = Operation("int8_decode", _decode_reference, _launch_decode)
thin_product = Operation("int8_thin_product", _thin_reference, _launch_thin)
