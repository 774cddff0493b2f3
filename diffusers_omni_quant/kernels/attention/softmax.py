"""The running softmax that both forms of 8-bit attention share. Scores and units are base-2 logarithms.

It takes a tile at a time: two blocks of keys, which need not be neighbours. Pairs hold something for each block.
"""

from __future__ import annotations

from ..runtime import jit, tl


@jit
def sets_of(scores: tl.tensor) -> tl.tuple:
    """[queries, keys] to each block's [queries, 4, keys of a set]. A set is what one thread holds, so nothing moves."""
    queries: tl.constexpr = scores.shape[0]
    pairs = tl.reshape(scores, (queries, 2, scores.shape[1] // 16, 4, 2))
    return tl.split(tl.reshape(tl.permute(pairs, (0, 3, 2, 4, 1)), (queries, 4, scores.shape[1] // 8, 2)))


@jit
def _as_operand(first: tl.tensor, second: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    queries: tl.constexpr = first.shape[0]
    run: tl.constexpr = 32 // dtype.primitive_bitwidth  # A thread gives a product this many adjacent columns.
    runs = tl.reshape(tl.join(first.to(dtype), second.to(dtype)), (queries, 4, first.shape[2] // run, run, 2))
    return tl.reshape(tl.permute(runs, (0, 4, 2, 1, 3)), (queries, 8 * first.shape[2]))


@jit
def shift_of(value_unit: tl.tensor, greatest: tl.tensor) -> tl.tensor:
    """One product sums both blocks, so a block's probabilities carry the scale of its values, over the head's greatest.

    Values under a millionth of the greatest are counted as that much, which keeps the sums within range.
    """
    return tl.maximum(value_unit - greatest, -20.0)


@jit
def weigh(
    scores: tl.tensor, factors: tl.tuple, shifts: tl.tuple, biases: tl.tensor, dtype: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """From a tile's integer scores, and the [queries, 4] factors that make them powers of two, to its probabilities.

    Also gives their sum for each set of keys, without the shifts, and the logarithm of their unit.
    """
    first, second = sets_of(scores)
    if biases is None:
        tops = tl.max(first, 2).to(tl.float32) * factors[0], tl.max(second, 2).to(tl.float32) * factors[1]
    first, second = first.to(tl.float32) * factors[0][:, :, None], second.to(tl.float32) * factors[1][:, :, None]
    if biases is not None:
        added = sets_of(biases.broadcast_to(scores.shape))
        first, second = first + added[0], second + added[1]
        tops = tl.maximum(tl.max(first, 2), -1e30), tl.max(second, 2)
    unit = tl.max(tl.maximum(tops[0] + shifts[0], tops[1] + shifts[1]), 1) - 8.807  # The greatest is just under 448.
    first = tl.exp2(first - (unit[:, None] - shifts[0])[:, :, None])
    second = tl.exp2(second - (unit[:, None] - shifts[1])[:, :, None])
    sums = tl.sum(first, 2) * tl.exp2(-shifts[0]) + tl.sum(second, 2) * tl.exp2(-shifts[1])
    return _as_operand(first, second, dtype), sums, unit


@jit
def change_unit(old: tl.tensor, new: tl.tensor, top: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A running sum takes each term's unit, so that adding it is one instruction. Gives the factor for the sum.

    A unit under 2^-50 of the greatest is counted as that much, which keeps the sum within range.
    """
    top = tl.maximum(top, new)
    new = tl.maximum(new, top - 50)
    return tl.exp2(old - new), new, top


@jit
def normalizer(masses: tl.tensor, unit: tl.tensor, unseen: tl.tensor) -> tl.tensor:
    """Keys that are masked or past the end have a score of zero and no value. Their share is taken out here."""
    mass = tl.sum(masses, 1) - unseen * tl.exp2(tl.minimum(-unit, 80.0))
    return tl.where(mass <= 0, 0.0, 1 / tl.maximum(mass, 1.0))
