"""E4M3 bytes times a scale per row, as floats. It names no float8 dtype, which A100, RTX 30 and MPS lack.

Shifted left by 7, a byte's exponent and mantissa are those of a float16 that is 256 times smaller, subnormals too.
"""

from __future__ import annotations

import torch

from .launcher import Launcher
from .runtime import Operation, jit, tl

_CHUNK_ELEMENTS = 1 << 22
_BLOCK = 2048
_WARPS = 4


def _reference(packed: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    out = packed.new_empty(packed.shape, dtype=dtype)
    step = max(1, _CHUNK_ELEMENTS // packed.shape[1])
    for start in range(0, packed.shape[0], step):
        rows = slice(start, start + step)
        # Widening as signed copies the sign into bits 15 and 14; the mask clears bit 14.
        halves = ((packed[rows].view(torch.int8).to(torch.int16) << 7) & ~0x4000).view(torch.float16)
        out[rows] = halves * (scales[rows, None] * 256)
    return out


@jit
def fp8_decode_kernel(
    out: tl.tensor, packed: tl.tensor, scales: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    codes = tl.load(packed + row * WIDTH + columns, mask=columns < WIDTH, other=0).to(tl.int32)
    halves = (((codes & 0x7F) << 7) | ((codes & 0x80) << 8)).to(tl.uint16).to(tl.float16, bitcast=True)
    values = halves.to(tl.float32) * (tl.load(scales + row) * 256)
    tl.store(out + row * WIDTH + columns, values.to(out.dtype.element_ty), mask=columns < WIDTH)


_launcher = Launcher(fp8_decode_kernel)


def _launch(packed: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    rows, width = packed.shape
    out = packed.new_empty(packed.shape, dtype=dtype)
    _launcher((rows, -(-width // _BLOCK), 1), _WARPS, out, packed.contiguous(), scales.contiguous(), width, _BLOCK)
    return out


fp8_decode = Operation("fp8_decode", _reference, _launch)
