"""The running softmax that both forms of 8-bit attention share. Scores and units are base-2 logarithms."""

from __future__ import annotations

from ..runtime import jit, tl


@jit
def sets_of(scores: tl.tensor) -> tl.tensor:
    """[queries, keys] to [queries, 4, keys of a set]. A set is what one thread holds, so nothing moves."""
    pairs = tl.reshape(scores, (scores.shape[0], scores.shape[1] // 8, 4, 2))
    return tl.reshape(tl.permute(pairs, (0, 2, 1, 3)), (scores.shape[0], 4, scores.shape[1] // 4))


@jit
def weigh(scores: tl.tensor, factors: tl.tensor, dtype: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """From a tile's integer scores, and the [queries, 4] factors that make them powers of two, to its probabilities.

    Also gives their sum for each set of keys, and the logarithm of their unit.
    """
    queries: tl.constexpr = scores.shape[0]
    keys: tl.constexpr = scores.shape[1]
    sets = sets_of(scores)
    unit = tl.max(tl.max(sets, 2).to(tl.float32) * factors, 1) - 8.807  # The greatest is just under 448 units.
    weights = tl.exp2(sets.to(tl.float32) * factors[:, :, None] - unit[:, None, None])
    run: tl.constexpr = 32 // dtype.primitive_bitwidth  # A thread gives a product this many adjacent columns.
    ordered = tl.permute(tl.reshape(weights.to(dtype), (queries, 4, keys // (4 * run), run)), (0, 2, 1, 3))
    return tl.reshape(ordered, (queries, keys)), tl.sum(weights, 2), unit


@jit
def change_unit(old: tl.tensor, new: tl.tensor, top: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A running sum takes each term's unit, so that adding it is one instruction. Gives the factor for the sum.

    A term under 2^-40 of the greatest is counted as that much, which keeps the sum within range.
    """
    top = tl.maximum(top, new)
    new = tl.maximum(new, top - 40)
    return tl.exp2(old - new), new, top


@jit
def normalizer(masses: tl.tensor, mass_unit: tl.tensor, total_unit: tl.tensor, unseen: tl.tensor) -> tl.tensor:
    """Keys that are masked or past the end have a score of zero and no value. Their share is taken out here."""
    mass = tl.sum(masses, 1) - unseen * tl.exp2(tl.minimum(-mass_unit, 64.0))
    return tl.where(mass <= 0, 0.0, tl.exp2(total_unit - mass_unit) / tl.maximum(mass, 1.0))
