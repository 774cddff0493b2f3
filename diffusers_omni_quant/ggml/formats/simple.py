"""Blocks of 32 weights with one float16 scale, and for the `_1` types one float16 offset.

Q4_0  scale:2                       nibbles:16    scale * (code - 8)
Q4_1  scale:2 offset:2              nibbles:16    scale * code + offset
Q5_0  scale:2          fifth_bits:4 nibbles:16    scale * (code - 16)
Q5_1  scale:2 offset:2 fifth_bits:4 nibbles:16    scale * code + offset
Q8_0  scale:2                       int8:32       scale * code
"""

from __future__ import annotations

from functools import partial

import torch

from ...kernels.runtime import jit, tl
from ..bits import centered, pack, read_half, unpack, unsigned, write_half
from ..block_format import BlockFormat
from ..fitting import fit_affine, fit_symmetric
from ..words import fields, load_half, load_short, load_words, signed_to_floats, spread_bits, to_floats


def _five_bit_codes(data: torch.Tensor) -> torch.Tensor:
    return unpack(data[:, 4:], 4, stride=16) | unpack(data[:, :4], 1) << 4


def decode_q4_0(blocks: torch.Tensor) -> torch.Tensor:
    return read_half(blocks[:, :2]) * centered(unpack(blocks[:, 2:], 4, stride=16), 8)


def decode_q4_1(blocks: torch.Tensor) -> torch.Tensor:
    return read_half(blocks[:, :2]) * unpack(blocks[:, 4:], 4, stride=16) + read_half(blocks[:, 2:4])


def decode_q5_0(blocks: torch.Tensor) -> torch.Tensor:
    return read_half(blocks[:, :2]) * centered(_five_bit_codes(blocks[:, 2:]), 16)


def decode_q5_1(blocks: torch.Tensor) -> torch.Tensor:
    return read_half(blocks[:, :2]) * _five_bit_codes(blocks[:, 4:]) + read_half(blocks[:, 2:4])


def decode_q8_0(blocks: torch.Tensor) -> torch.Tensor:
    return read_half(blocks[:, :2]) * blocks[:, 2:].view(torch.int8)


@jit
def load_nibbles(pointer: tl.tensor, start: tl.tensor, WIDTH: tl.constexpr, ALIGNMENT: tl.constexpr) -> tl.tensor:
    """Codes from 16 bytes that hold 16 weights in their low nibbles, and the next 16 in their high ones."""
    return fields(load_words(pointer + start % 16, WIDTH, ALIGNMENT), start // 16, 4)


@jit
def _load_five_bit_codes(
    pointer: tl.tensor, start: tl.tensor, WIDTH: tl.constexpr, ALIGNMENT: tl.constexpr
) -> tl.tensor:
    fifth_bits = load_short(pointer + start // 16 * 2) >> start % 16
    return load_nibbles(pointer + 4, start, WIDTH, ALIGNMENT) | spread_bits(fifth_bits, WIDTH) << 4


@jit
def run_q4_0(block: tl.tensor, start: tl.tensor, table: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return load_half(block) * to_floats(load_nibbles(block + 2, start, WIDTH, 2), 8)


@jit
def run_q4_1(block: tl.tensor, start: tl.tensor, table: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return load_half(block) * to_floats(load_nibbles(block + 4, start, WIDTH, 4), 0) + load_half(block + 2)


@jit
def run_q5_0(block: tl.tensor, start: tl.tensor, table: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return load_half(block) * to_floats(_load_five_bit_codes(block + 2, start, WIDTH, 2), 16)


@jit
def run_q5_1(block: tl.tensor, start: tl.tensor, table: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return load_half(block) * to_floats(_load_five_bit_codes(block + 4, start, WIDTH, 8), 0) + load_half(block + 2)


@jit
def run_q8_0(block: tl.tensor, start: tl.tensor, table: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return load_half(block) * signed_to_floats(load_words(block + 2 + start, WIDTH, 2))


def _pack_five_bit_codes(codes: torch.Tensor) -> torch.Tensor:
    return torch.cat([pack(codes >> 4, 1), pack(codes, 4, stride=16)], dim=1)


def pack_q4_0(codes: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    return torch.cat([write_half(scale), pack(unsigned(codes, 8), 4, stride=16)], dim=1)


def pack_q4_1(codes: torch.Tensor, scale: torch.Tensor, offset: torch.Tensor) -> torch.Tensor:
    return torch.cat([write_half(scale), write_half(offset), pack(unsigned(codes), 4, stride=16)], dim=1)


def pack_q5_0(codes: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    return torch.cat([write_half(scale), _pack_five_bit_codes(unsigned(codes, 16))], dim=1)


def pack_q5_1(codes: torch.Tensor, scale: torch.Tensor, offset: torch.Tensor) -> torch.Tensor:
    return torch.cat([write_half(scale), write_half(offset), _pack_five_bit_codes(unsigned(codes))], dim=1)


def pack_q8_0(codes: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    return torch.cat([write_half(scale), unsigned(codes)], dim=1)


FORMATS = (
    BlockFormat("Q4_0", decode_q4_0, run_q4_0, partial(fit_symmetric, low=-8, high=7), pack_q4_0),
    BlockFormat("Q4_1", decode_q4_1, run_q4_1, partial(fit_affine, high=15), pack_q4_1, halves=(0, 2)),
    BlockFormat("Q5_0", decode_q5_0, run_q5_0, partial(fit_symmetric, low=-16, high=15), pack_q5_0),
    BlockFormat("Q5_1", decode_q5_1, run_q5_1, partial(fit_affine, high=31), pack_q5_1, halves=(0, 2)),
    # GGML's own encoder never writes -128.
    BlockFormat("Q8_0", decode_q8_0, run_q8_0, partial(fit_symmetric, low=-127, high=127), pack_q8_0),
)
