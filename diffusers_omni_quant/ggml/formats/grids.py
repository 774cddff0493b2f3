"""I-quants of 256 weights, in which an index picks 4 or 8 weights at once from a fixed grid.

IQ1_S    unit:2 indices:32 (high_bits, scale, shift):16
IQ1_M    indices:32 (high_bits, shift):16 (scales, a nibble of the unit):8
IQ2_XXS  unit:2 8 * (indices:4 (signs, scale):4)
IQ2_XS   unit:2 (index, signs):64 scales:8
IQ2_S    unit:2 indices:32 signs:32 high_bits:8 scales:8
IQ3_XXS  unit:2 indices:64 (signs, scale):32
IQ3_S    unit:2 indices:64 high_bits:8 signs:32 scales:4

A stored scale `s` means the odd number `2s + 1`. The IQ1 types shift their grid of -1, 0 and 1 up or down by 1/8.
"""

from __future__ import annotations

from collections.abc import Callable

import gguf
import numpy as np
import torch

from ...kernels.runtime import jit, tl
from ..bits import look_up, read_half, reinterpret, scale_groups, unpack
from ..block_format import BlockFormat
from ..words import fields, load_as, load_byte, load_half, load_short, load_words, signed_to_floats, spread_bits


def _grid(name: str) -> Callable[[], np.ndarray]:
    def make() -> np.ndarray:
        source = getattr(gguf.quants, name)
        source.init_grid()
        return source.grid.reshape(source.grid_shape).astype(np.int8)

    return make


_IQ1, _IQ2_XXS, _IQ2_XS, _IQ2_S, _IQ3_XXS, _IQ3_S = map(
    _grid, ("IQ1_S", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S")
)


def _odd(scales: torch.Tensor) -> torch.Tensor:
    return 2 * scales + 1


def _with_parity(signs: torch.Tensor) -> torch.Tensor:
    """Seven signs are stored. The eighth makes the number of negative weights even."""
    signs = signs.to(torch.uint8)
    parity = signs ^ signs >> 4
    parity ^= parity >> 2
    parity ^= parity >> 1
    return signs | parity << 7


def _signed(magnitudes: torch.Tensor, signs: torch.Tensor) -> torch.Tensor:
    return magnitudes * (1 - 2 * unpack(signs, 1).view(torch.int8))


def _shifted(values: torch.Tensor, downwards: torch.Tensor) -> torch.Tensor:
    shifts = 0.125 - 0.25 * downwards.float()
    return (values.unflatten(1, (shifts.shape[1], -1)) + shifts[..., None]).flatten(1)


def _decode_xxs(unit: torch.Tensor, magnitudes: torch.Tensor, signs_and_scales: torch.Tensor) -> torch.Tensor:
    words = reinterpret(signs_and_scales, torch.int32)
    return scale_groups(_signed(magnitudes, _with_parity(unpack(words, 7, fields=4))), unit * _odd(words >> 28 & 15))


def decode_iq1_s(blocks: torch.Tensor) -> torch.Tensor:
    words = reinterpret(blocks[:, 34:], torch.int16)
    values = look_up(_IQ1, blocks[:, 2:34] | unpack(words, 3, fields=4) << 8)
    return scale_groups(_shifted(values, words < 0), read_half(blocks[:, :2]) * _odd(words >> 12 & 7))


def decode_iq1_m(blocks: torch.Tensor) -> torch.Tensor:
    nibbles = unpack(blocks[:, 32:48], 4).int()
    values = look_up(_IQ1, blocks[:, :32] | (nibbles & 7) << 8)
    unit = read_half(blocks[:, 49::4] >> 4 | blocks[:, 51::4] & 0xF0)
    scales = unpack(reinterpret(blocks[:, 48:], torch.int16), 3, fields=4)
    return scale_groups(_shifted(values, nibbles >> 3), unit * _odd(scales))


def decode_iq2_xxs(blocks: torch.Tensor) -> torch.Tensor:
    indices, signs_and_scales = blocks[:, 2:].unflatten(1, (8, 2, 4)).unbind(2)
    return _decode_xxs(read_half(blocks[:, :2]) / 8, look_up(_IQ2_XXS, indices), signs_and_scales.flatten(1))


def decode_iq2_xs(blocks: torch.Tensor) -> torch.Tensor:
    words = reinterpret(blocks[:, 2:66], torch.int16)
    values = _signed(look_up(_IQ2_XS, words & 511), _with_parity(words >> 9 & 127))
    return scale_groups(values, read_half(blocks[:, :2]) / 8 * _odd(unpack(blocks[:, 66:], 4)))


def decode_iq2_s(blocks: torch.Tensor) -> torch.Tensor:
    indices = blocks[:, 2:34] | unpack(blocks[:, 66:74], 2).int() << 8
    values = _signed(look_up(_IQ2_S, indices), blocks[:, 34:66])
    return scale_groups(values, read_half(blocks[:, :2]) / 8 * _odd(unpack(blocks[:, 74:], 4)))


def decode_iq3_xxs(blocks: torch.Tensor) -> torch.Tensor:
    return _decode_xxs(read_half(blocks[:, :2]) / 4, look_up(_IQ3_XXS, blocks[:, 2:66]), blocks[:, 66:])


def decode_iq3_s(blocks: torch.Tensor) -> torch.Tensor:
    indices = blocks[:, 2:66] | unpack(blocks[:, 66:74], 1).int() << 8
    values = _signed(look_up(_IQ3_S, indices), blocks[:, 74:106])
    return scale_groups(values, read_half(blocks[:, :2]) * _odd(unpack(blocks[:, 106:], 4)))


@jit
def _load_entry(grid: tl.tensor, index: tl.tensor) -> tl.tensor:
    return load_words(grid + 8 * index, 8, 8)


@jit
def _load_two_entries(grid: tl.tensor, first: tl.tensor, second: tl.tensor) -> tl.tensor:
    is_first = tl.arange(0, 2)[None, :] == 0
    return tl.where(is_first, load_as(grid + 4 * first, tl.uint32), load_as(grid + 4 * second, tl.uint32))


@jit
def _add_parity(signs: tl.tensor) -> tl.tensor:
    parity = 0x6996 >> ((signs ^ signs >> 4) & 15) & 1  # Bit n of this constant is the parity of n.
    return signs | parity << 7


@jit
def _apply_signs(magnitudes: tl.tensor, signs: tl.tensor) -> tl.tensor:
    negative = spread_bits(signs, 8)
    return signed_to_floats((magnitudes ^ negative * 255) + negative)  # No magnitude is 0, so no byte carries.


@jit
def _apply_xxs_word(pointer: tl.tensor, start: tl.tensor, unit: tl.tensor, magnitudes: tl.tensor) -> tl.tensor:
    word = load_short(pointer) | load_short(pointer + 2) << 16
    signs = _add_parity(word >> start // 8 % 4 * 7 & 127)
    return unit * (2 * (word >> 28) + 1) * _apply_signs(magnitudes, signs)


@jit
def run_iq1_s(block: tl.tensor, start: tl.tensor, table: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    word = load_short(block + 34 + start // 32 * 2)
    index = load_byte(block + 2 + start // 8) | (word >> start // 8 % 4 * 3 & 7) << 8
    values = signed_to_floats(_load_entry(table, index)) + tl.where(word >> 15 == 0, 0.125, -0.125)
    return load_half(block) * (2 * (word >> 12 & 7) + 1) * values


@jit
def run_iq1_m(block: tl.tensor, start: tl.tensor, table: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    nibble = fields(load_byte(block + 32 + start // 16), start // 8 % 2, 4)
    index = load_byte(block + start // 8) | (nibble & 7) << 8
    values = signed_to_floats(_load_entry(table, index)) + tl.where(nibble < 8, 0.125, -0.125)
    tail = load_as(block + 48, tl.uint64)
    unit = (tail >> 12 & 0xF | tail >> 24 & 0xF0 | tail >> 36 & 0xF00 | tail >> 48 & 0xF000).to(tl.uint16)
    scale = (tail >> start // 64 * 16 + start // 16 % 4 * 3).to(tl.uint32) & 7
    return unit.to(tl.float16, bitcast=True).to(tl.float32) * (2 * scale + 1) * values


@jit
def run_iq2_xxs(block: tl.tensor, start: tl.tensor, table: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    group = block + 2 + start // 32 * 8
    magnitudes = _load_entry(table, load_byte(group + start // 8 % 4))
    return _apply_xxs_word(group + 4, start, load_half(block) * 0.125, magnitudes)


@jit
def run_iq2_xs(block: tl.tensor, start: tl.tensor, table: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    word = load_short(block + 2 + start // 4)
    scale = fields(load_byte(block + 66 + start // 32), start // 16 % 2, 4)
    values = _apply_signs(_load_entry(table, word & 511), _add_parity(word >> 9))
    return load_half(block) * 0.125 * (2 * scale + 1) * values


@jit
def run_iq2_s(block: tl.tensor, start: tl.tensor, table: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    index = load_byte(block + 2 + start // 8) | fields(load_byte(block + 66 + start // 32), start // 8 % 4, 2) << 8
    scale = fields(load_byte(block + 74 + start // 32), start // 16 % 2, 4)
    values = _apply_signs(_load_entry(table, index), load_byte(block + 34 + start // 8))
    return load_half(block) * 0.125 * (2 * scale + 1) * values


@jit
def run_iq3_xxs(block: tl.tensor, start: tl.tensor, table: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    indices = load_short(block + 2 + start // 4)
    magnitudes = _load_two_entries(table, indices & 255, indices >> 8)
    return _apply_xxs_word(block + 66 + start // 32 * 4, start, load_half(block) * 0.25, magnitudes)


@jit
def run_iq3_s(block: tl.tensor, start: tl.tensor, table: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    indices = load_short(block + 2 + start // 4)
    high = fields(load_byte(block + 66 + start // 32), start // 8 % 4, 2)
    magnitudes = _load_two_entries(table, indices & 255 | (high & 1) << 8, indices >> 8 | high >> 1 << 8)
    scale = fields(load_byte(block + 106 + start // 64), start // 32 % 2, 4)
    return load_half(block) * (2 * scale + 1) * _apply_signs(magnitudes, load_byte(block + 74 + start // 8))


FORMATS = (
    BlockFormat("IQ1_S", decode_iq1_s, run_iq1_s, widest_run=8, table=_IQ1),
    BlockFormat("IQ1_M", decode_iq1_m, run_iq1_m, widest_run=8, table=_IQ1, halves=None),
    BlockFormat("IQ2_XXS", decode_iq2_xxs, run_iq2_xxs, widest_run=8, table=_IQ2_XXS),
    BlockFormat("IQ2_XS", decode_iq2_xs, run_iq2_xs, widest_run=8, table=_IQ2_XS),
    BlockFormat("IQ2_S", decode_iq2_s, run_iq2_s, widest_run=8, table=_IQ2_S),
    BlockFormat("IQ3_XXS", decode_iq3_xxs, run_iq3_xxs, widest_run=8, table=_IQ3_XXS),
    BlockFormat("IQ3_S", decode_iq3_s, run_iq3_s, widest_run=8, table=_IQ3_S),
)
