"""Four-bit floats (E2M1) with one-byte scales.

MXFP4  power_of_two:1 nibbles:16    32 weights
NVFP4  e4m3_scales:4 nibbles:32     4 groups of 16

GGML doubles the E2M1 values, which makes them integers, and halves the scales.
"""

from __future__ import annotations

import gguf
import numpy as np
import torch

from ...kernels.runtime import jit, tl
from ..bits import look_up, scale_groups, unpack
from ..block_format import BlockFormat
from ..words import fields, load_byte, load_words, to_codes
from .simple import load_nibbles


def _doubled_values() -> np.ndarray:
    return np.array(gguf.quants.MXFP4.kvalues, dtype=np.int8)


def _halved_powers_of_two() -> np.ndarray:
    return np.ldexp(np.float32(1), np.arange(-128, 128))


def _halved_e4m3() -> np.ndarray:
    return gguf.quants.NVFP4.ue4m3_to_fp32(np.arange(256, dtype=np.uint8)).astype(np.float32)


def decode_mxfp4(blocks: torch.Tensor) -> torch.Tensor:
    values = look_up(_doubled_values, unpack(blocks[:, 1:], 4, stride=16))
    return look_up(_halved_powers_of_two, blocks[:, :1]) * values


def decode_nvfp4(blocks: torch.Tensor) -> torch.Tensor:
    values = look_up(_doubled_values, unpack(blocks[:, 4:], 4, stride=8))
    return scale_groups(values, look_up(_halved_e4m3, blocks[:, :4]))


@jit
def _to_doubled_values(codes: tl.tensor) -> tl.tensor:
    """E2M1's bits, placed at the bottom of a float32's exponent, give its value times 2**-126."""
    codes = to_codes(codes)
    tiny = ((codes & 8) << 28 | (codes & 7) << 22).to(tl.float32, bitcast=True)
    return tiny * 2.0**127 + 0.0  # GGML has no negative zero here.


@jit
def run_mxfp4(block: tl.tensor, start: tl.tensor, table: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.load(table + load_byte(block)) * _to_doubled_values(load_nibbles(block + 1, start, WIDTH, 1))


@jit
def run_nvfp4(block: tl.tensor, start: tl.tensor, table: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    codes = fields(load_words(block + 4 + start // 16 * 8, WIDTH, 4), start // 8 % 2, 4)
    return tl.load(table + load_byte(block + start // 16)) * _to_doubled_values(codes)


FORMATS = (
    BlockFormat("MXFP4", decode_mxfp4, run_mxfp4, table=_halved_powers_of_two, halves=None),
    BlockFormat("NVFP4", decode_nvfp4, run_nvfp4, widest_run=8, table=_halved_e4m3, halves=None),
)
