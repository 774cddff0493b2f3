"""Blocks of 256 weights that are -1, 0 or 1 times one float16 scale.

TQ1_0  five_trits_each:32 five_trits_each:16 four_trits_each:4 scale:2
TQ2_0  two_bit_codes:64 scale:2
"""

from __future__ import annotations

import torch

from ...kernels.runtime import jit, tl
from ..bits import centered, read_half, unpack
from ..block_format import BlockFormat
from ..words import fields, load_half, load_words, to_floats


def decode_tq1_0(blocks: torch.Tensor) -> torch.Tensor:
    # A byte is a base-3 fraction of 256. Multiplying by 3 with wrap-around drops its leading digit.
    sections = ((blocks[:, :32], 5), (blocks[:, 32:48], 5), (blocks[:, 48:52], 4))
    fractions = torch.cat([data * 3**digit for data, digits in sections for digit in range(digits)], dim=1)
    return read_half(blocks[:, 52:]) * ((fractions.short() * 3 >> 8) - 1)


def decode_tq2_0(blocks: torch.Tensor) -> torch.Tensor:
    return read_half(blocks[:, 64:]) * centered(unpack(blocks[:, :64], 2, stride=32), 1)


@jit
def run_tq2_0(block: tl.tensor, start: tl.tensor, table: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    codes = fields(load_words(block + start // 128 * 32 + start % 32, WIDTH, 2), start // 32 % 4, 2)
    return load_half(block + 64) * to_floats(codes, 1)


FORMATS = (
    BlockFormat("TQ1_0", decode_tq1_0, halves=(52,)),
    BlockFormat("TQ2_0", decode_tq2_0, run_tq2_0, halves=(64,)),
)
