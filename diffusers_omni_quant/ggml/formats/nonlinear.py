"""Four-bit codes that stand for 16 unevenly spaced levels.

IQ4_NL  scale:2 nibbles:16                                      32 weights
IQ4_XS  unit:2 scale_high_bits:2 scale_nibbles:4 nibbles:128    8 groups of 32, unit * (scale - 32) * level
"""

from __future__ import annotations

import gguf
import numpy as np
import torch

from ...kernels.runtime import jit, tl
from ..bits import centered, look_up, read_half, scale_groups, unpack
from ..block_format import BlockFormat
from ..words import fields, load_byte, load_half, load_short, to_floats
from .simple import load_nibbles


def _levels() -> np.ndarray:
    return np.array(gguf.quants.IQ4_NL.kvalues, dtype=np.int8)


def decode_iq4_nl(blocks: torch.Tensor) -> torch.Tensor:
    return read_half(blocks[:, :2]) * look_up(_levels, unpack(blocks[:, 2:], 4, stride=16))


def decode_iq4_xs(blocks: torch.Tensor) -> torch.Tensor:
    scales = unpack(blocks[:, 4:8], 4) | unpack(blocks[:, 2:4], 2) << 4
    levels = look_up(_levels, unpack(blocks[:, 8:], 4, stride=16))
    return scale_groups(levels, read_half(blocks[:, :2]) * centered(scales, 32))


@jit
def _to_levels(codes: tl.tensor) -> tl.tensor:
    """This quartic is within 0.44 of all 16 levels, so rounding it replaces a memory lookup for each weight."""
    x = to_floats(codes, 0)
    estimate = (((0.001586046 * x + 0.03108632) * x - 1.3719256) * x + 24.173824) * x - 126.56701
    return estimate + 1.5 * 2.0**23 - 1.5 * 2.0**23


@jit
def run_iq4_nl(block: tl.tensor, start: tl.tensor, table: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return load_half(block) * _to_levels(load_nibbles(block + 2, start, WIDTH, 2))


@jit
def run_iq4_xs(block: tl.tensor, start: tl.tensor, table: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    group = start // 32
    scale = fields(load_byte(block + 4 + group // 2), group % 2, 4) | (load_short(block + 2) >> 2 * group & 3) << 4
    codes = load_nibbles(block + 8 + 16 * group, start % 32, WIDTH, 8)
    return load_half(block) * (scale.to(tl.int32) - 32) * _to_levels(codes)


FORMATS = (
    BlockFormat("IQ4_NL", decode_iq4_nl, run_iq4_nl),
    BlockFormat("IQ4_XS", decode_iq4_xs, run_iq4_xs),
)
