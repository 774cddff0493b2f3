"""K-quants with 16 groups of 16 weights, whose signed scales are integers times a float16 unit of the block.

Q3_K  third_bits:32 low_bits:64 scale_nibbles:8 scale_high_bits:4 unit:2    unit * (scale - 32) * (code - 4)
Q6_K  nibbles:128 high_bits:64 int8_scales:16 unit:2                        unit * scale * (code - 32)
"""

from __future__ import annotations

from functools import partial

import torch

from ...kernels.runtime import jit, tl
from ..bits import centered, pack, read_half, scale_groups, unpack, unsigned, write_half
from ..block_format import BlockFormat
from ..fitting import fit_symmetric_groups
from ..words import fields, load_as, load_byte, load_half, load_words, to_floats


def decode_q3_k(blocks: torch.Tensor) -> torch.Tensor:
    codes = unpack(blocks[:, 32:96], 2, stride=32) | unpack(blocks[:, :32], 1, stride=32) << 2
    scales = unpack(blocks[:, 96:104], 4, stride=8) | unpack(blocks[:, 104:108], 2, stride=4) << 4
    return scale_groups(centered(codes, 4), read_half(blocks[:, 108:]) * centered(scales, 32))


def decode_q6_k(blocks: torch.Tensor) -> torch.Tensor:
    codes = unpack(blocks[:, :128], 4, stride=64) | unpack(blocks[:, 128:192], 2, stride=32) << 4
    return scale_groups(centered(codes, 32), read_half(blocks[:, 208:]) * blocks[:, 192:208].view(torch.int8))


@jit
def run_q3_k(block: tl.tensor, start: tl.tensor, table: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    low = fields(load_words(block + 32 + start // 128 * 32 + start % 32, WIDTH, 2), start // 32 % 4, 2)
    high = fields(load_words(block + start % 32, WIDTH, 2), start // 32, 1)
    group = start // 16
    scale = fields(load_byte(block + 96 + group % 8), group // 8, 4)
    scale |= fields(load_byte(block + 104 + group % 4), group // 4, 2) << 4
    return load_half(block + 108) * (scale.to(tl.int32) - 32) * to_floats(low | high << 2, 4)


@jit
def run_q6_k(block: tl.tensor, start: tl.tensor, table: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    low = fields(load_words(block + start // 128 * 64 + start % 64, WIDTH, 2), start // 64 % 2, 4)
    high = fields(load_words(block + 128 + start // 128 * 32 + start % 32, WIDTH, 2), start // 32 % 4, 2)
    scale = load_as(block + 192 + start // 16, tl.int8)
    return load_half(block + 208) * scale.to(tl.float32) * to_floats(low | high << 4, 32)


def pack_q3_k(codes: torch.Tensor, unit: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    codes, scales = unsigned(codes, 4), unsigned(scales, 32)
    code_fields = [pack(codes >> 2, 1, stride=32), pack(codes, 2, stride=32)]
    return torch.cat([*code_fields, pack(scales, 4, stride=8), pack(scales >> 4, 2, stride=4), write_half(unit)], dim=1)


def pack_q6_k(codes: torch.Tensor, unit: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    codes = unsigned(codes, 32)
    code_fields = [pack(codes, 4, stride=64), pack(codes >> 4, 2, stride=32)]
    return torch.cat([*code_fields, unsigned(scales), write_half(unit)], dim=1)


_fit = partial(fit_symmetric_groups, count=16)

FORMATS = (
    BlockFormat("Q3_K", decode_q3_k, run_q3_k, partial(_fit, code_bits=3, scale_bits=6), pack_q3_k, halves=(108,)),
    BlockFormat("Q6_K", decode_q6_k, run_q6_k, partial(_fit, code_bits=6, scale_bits=8), pack_q6_k, halves=(208,)),
)
