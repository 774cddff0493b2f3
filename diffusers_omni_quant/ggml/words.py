"""Triton helpers that hold four 8-bit codes in each 32-bit word, so that one instruction serves four weights.

Every tensor here has one row per run of weights, and a row never leaves its thread.
"""

from __future__ import annotations

from ..kernels.runtime import jit, tl


@jit
def load_as(pointer: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return tl.load(pointer.to(tl.pointer_type(dtype)))


@jit
def load_byte(pointer: tl.tensor) -> tl.tensor:
    return tl.load(pointer).to(tl.uint32)


@jit
def load_short(pointer: tl.tensor) -> tl.tensor:
    return load_as(pointer, tl.uint16).to(tl.uint32)


@jit
def load_half(pointer: tl.tensor) -> tl.tensor:
    return load_as(pointer, tl.float16).to(tl.float32)


@jit
def load_words(pointer: tl.tensor, BYTES: tl.constexpr, ALIGNMENT: tl.constexpr) -> tl.tensor:
    """uint32 `[runs, BYTES // 4]` from byte pointers `[runs, 1]` that are multiples of `ALIGNMENT`."""
    column = tl.arange(0, BYTES // 4)[None, :]
    if ALIGNMENT >= BYTES:
        words = tl.load(tl.multiple_of(pointer.to(tl.pointer_type(tl.uint32)), [BYTES, BYTES]) + column)
    else:
        # One load per column: Triton would spread a whole row over threads, then gather it in shared memory.
        words = tl.zeros((pointer.shape[0], BYTES // 4), tl.uint32)
        if ALIGNMENT >= 4:
            for index in tl.static_range(BYTES // 4):
                words = tl.where(column == index, load_as(pointer + 4 * index, tl.uint32), words)
        else:
            # Aligned words, shifted into place, take about half as many loads as 16-bit pieces.
            lead = pointer.to(tl.int64).to(tl.int32) & 3
            aligned = (pointer - lead).to(tl.pointer_type(tl.uint32))
            low = tl.load(aligned)
            for index in tl.static_range(BYTES // 4):
                # A word that holds none of the bytes may lie past the end of the tensor.
                high = tl.load(aligned + index + 1, mask=lead > 0 if index + 1 == BYTES // 4 else None)
                pair = high.to(tl.uint64) << 32 | low
                words = tl.where(column == index, (pair >> 8 * lead.to(tl.uint64)).to(tl.uint32), words)
                low = high
    return words


@jit
def fields(words: tl.tensor, index: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """Field number `index`, of `BITS` bits, of each of the four bytes."""
    return words >> (index * BITS).to(tl.uint32) & 0x01010101 * (2**BITS - 1)


@jit
def spread_bits(bits: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Words whose bytes are the lowest `WIDTH` bits of `bits`."""
    nibbles = bits >> (4 * tl.arange(0, WIDTH // 4)[None, :]).to(tl.uint32) & 15
    return nibbles * 0x00204081 & 0x01010101


@jit
def to_codes(words: tl.tensor) -> tl.tensor:
    """`[runs, n]` words to their `[runs, 4 * n]` bytes, still as uint32."""
    shifts = (8 * tl.arange(0, 4)).to(tl.uint32)[None, None, :]
    return tl.reshape(words[:, :, None] >> shifts & 0xFF, (words.shape[0], 4 * words.shape[1]))


@jit
def to_floats(words: tl.tensor, ZERO: tl.constexpr) -> tl.tensor:
    """Each byte minus `ZERO`, in float32.

    Integer and conversion units are the scarce ones. A byte masked where it lies is a subnormal float, which two
    multiplications bring up to size.
    """
    byte = tl.arange(0, 4)[None, None, :]
    is_low = byte % 2 == 0
    masked = words[:, :, None] >> (byte // 2 * 16).to(tl.uint32) & tl.where(is_low, 0x00FF, 0xFF00)
    values = masked.to(tl.float32, bitcast=True) * 2.0**127 * tl.where(is_low, 2.0**22, 2.0**14) - ZERO
    return tl.reshape(values, (words.shape[0], 4 * words.shape[1]))


@jit
def signed_to_floats(words: tl.tensor) -> tl.tensor:
    return to_floats(words ^ 0x80808080, 128)
