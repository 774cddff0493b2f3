"""K-quants whose groups have a scale and a minimum, each a small integer times a float16 unit of the block.

Q2_K  scales_and_minimums:16 codes:64 units:4                     16 groups of 16, 4-bit scales
Q4_K  units:4 scales_and_minimums:12 nibbles:128                  8 groups of 32, 6-bit scales
Q5_K  units:4 scales_and_minimums:12 fifth_bits:32 nibbles:128    8 groups of 32, 6-bit scales
"""

from __future__ import annotations

from functools import partial

import torch

from ...kernels.runtime import jit, tl
from ..bits import pack, read_half, scale_groups, unpack, unsigned, write_half
from ..block_format import BlockFormat
from ..fitting import fit_affine_groups
from ..words import fields, load_byte, load_half, load_words, to_floats


def _read_six_bit_scales(blocks: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Groups 0 to 3 have a byte each. Groups 4 to 7 have a nibble each, and the two spare bits of those bytes."""
    scales, minimums, nibbles = blocks[:, 4:16].split(4, dim=1)
    scales = torch.cat([scales & 63, nibbles & 15 | scales >> 6 << 4], dim=1)
    minimums = torch.cat([minimums & 63, nibbles >> 4 | minimums >> 6 << 4], dim=1)
    return read_half(blocks[:, :2]) * scales, read_half(blocks[:, 2:4]) * minimums


def decode_q2_k(blocks: torch.Tensor) -> torch.Tensor:
    scales = read_half(blocks[:, 80:82]) * (blocks[:, :16] & 15)
    minimums = read_half(blocks[:, 82:]) * (blocks[:, :16] >> 4)
    return scale_groups(unpack(blocks[:, 16:80], 2, stride=32), scales, minimums)


def decode_q4_k(blocks: torch.Tensor) -> torch.Tensor:
    return scale_groups(unpack(blocks[:, 16:], 4, stride=32), *_read_six_bit_scales(blocks))


def decode_q5_k(blocks: torch.Tensor) -> torch.Tensor:
    codes = unpack(blocks[:, 48:], 4, stride=32) | unpack(blocks[:, 16:48], 1, stride=32) << 4
    return scale_groups(codes, *_read_six_bit_scales(blocks))


@jit
def _apply_six_bit_scales(block: tl.tensor, group: tl.tensor, codes: tl.tensor) -> tl.tensor:
    scale, minimum = load_byte(block + 4 + group % 4), load_byte(block + 8 + group % 4)
    nibbles = load_byte(block + 12 + group % 4)
    scale = tl.where(group < 4, scale & 63, nibbles & 15 | scale >> 6 << 4)
    minimum = tl.where(group < 4, minimum & 63, nibbles >> 4 | minimum >> 6 << 4)
    return load_half(block) * scale * to_floats(codes, 0) - load_half(block + 2) * minimum


@jit
def _load_nibbles(pointer: tl.tensor, start: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return fields(load_words(pointer + start // 64 * 32 + start % 32, WIDTH, 16), start // 32 % 2, 4)


@jit
def run_q2_k(block: tl.tensor, start: tl.tensor, table: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    codes = fields(load_words(block + 16 + start // 128 * 32 + start % 32, WIDTH, 4), start // 32 % 4, 2)
    scales = load_byte(block + start // 16)
    return load_half(block + 80) * (scales & 15) * to_floats(codes, 0) - load_half(block + 82) * (scales >> 4)


@jit
def run_q4_k(block: tl.tensor, start: tl.tensor, table: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return _apply_six_bit_scales(block, start // 32, _load_nibbles(block + 16, start, WIDTH))


@jit
def run_q5_k(block: tl.tensor, start: tl.tensor, table: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    fifth_bits = fields(load_words(block + 16 + start % 32, WIDTH, 16), start // 32, 1)
    return _apply_six_bit_scales(block, start // 32, _load_nibbles(block + 48, start, WIDTH) | fifth_bits << 4)


def _pack_six_bit_scales(units: torch.Tensor, scales: torch.Tensor, minimums: torch.Tensor) -> torch.Tensor:
    """The first 16 bytes of each block."""
    scales, minimums = unsigned(scales), unsigned(minimums)
    own_bytes = [values[:, :4] | values[:, 4:] >> 4 << 6 for values in (scales, minimums)]
    nibbles = scales[:, 4:] & 15 | minimums[:, 4:] << 4
    return torch.cat([write_half(units), *own_bytes, nibbles], dim=1)


def pack_q2_k(codes: torch.Tensor, units: torch.Tensor, scales: torch.Tensor, minimums: torch.Tensor) -> torch.Tensor:
    nibbles = unsigned(scales) | unsigned(minimums) << 4
    return torch.cat([nibbles, pack(unsigned(codes), 2, stride=32), write_half(units)], dim=1)


def pack_q4_k(codes: torch.Tensor, *scales: torch.Tensor) -> torch.Tensor:
    return torch.cat([_pack_six_bit_scales(*scales), pack(unsigned(codes), 4, stride=32)], dim=1)


def pack_q5_k(codes: torch.Tensor, *scales: torch.Tensor) -> torch.Tensor:
    codes = unsigned(codes)
    return torch.cat([_pack_six_bit_scales(*scales), pack(codes >> 4, 1, stride=32), pack(codes, 4, stride=32)], dim=1)


_fit_q2_k = partial(fit_affine_groups, count=16, code_bits=2, scale_bits=4)
_fit_six_bit_scales = partial(fit_affine_groups, count=8, scale_bits=6)

FORMATS = (
    BlockFormat("Q2_K", decode_q2_k, run_q2_k, _fit_q2_k, pack_q2_k, halves=(80, 82)),
    BlockFormat("Q4_K", decode_q4_k, run_q4_k, partial(_fit_six_bit_scales, code_bits=4), pack_q4_k, halves=(0, 2)),
    BlockFormat("Q5_K", decode_q5_k, run_q5_k, partial(_fit_six_bit_scales, code_bits=5), pack_q5_k, halves=(0, 2)),
)
