"""8-bit attention's form for any GPU with INT8 units."""

from __future__ import annotations

import torch

from ..launcher import Launcher
from ..runtime import jit, tl
from .operands import KEYS, Operands
from .softmax import change_unit, normalizer, weigh

QUERIES, WARPS = 128, 8
STAGES = {torch.float8_e4m3fn: 3, torch.float16: 2}  # By the values' dtype: what fits a consumer card.


@jit(do_not_specialize=["query_tokens", "tiles"])
def attention_kernel(
    out: tl.tensor, queries: tl.tensor, query_scales: tl.tensor, keys: tl.tensor, key_scales: tl.tensor,
    values: tl.tensor, value_units: tl.tensor, unseen: tl.tensor, query_tokens: tl.tensor, tiles: tl.tensor,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, SIZE: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    batch, places, channels = tl.program_id(2).to(tl.int64), tl.arange(0, KEYS), tl.arange(0, SIZE)
    tokens = tl.program_id(0) * QUERIES + tl.arange(0, QUERIES)
    rows = (batch * HEADS + tl.program_id(1)) * query_tokens + tl.minimum(tokens, query_tokens - 1)
    codes, scales = tl.load(queries + rows[:, None] * SIZE + channels[None, :]), tl.load(query_scales + rows)

    first = (batch * KEY_HEADS + tl.program_id(1) // (HEADS // KEY_HEADS)) * tiles
    key_places, value_places = places[None, :] * SIZE + channels[:, None], places[:, None] + channels[None, :] * KEYS
    total, masses = tl.zeros((QUERIES, SIZE), tl.float32), tl.zeros((QUERIES, 4), tl.float32)
    lowest = tl.full((QUERIES,), -1e30, tl.float32)
    total_unit, total_top, mass_unit, mass_top = lowest, lowest, lowest, lowest
    for tile in range(first, first + tiles):
        factors = scales[:, None] * tl.load(key_scales + tile * 4 + tl.arange(0, 4))[None, :]
        value_unit = tl.load(value_units + tile)
        scores = tl.dot(codes, tl.load(keys + tile * (KEYS * SIZE) + key_places), out_dtype=tl.int32)
        weights, sums, unit = weigh(scores, factors, values.dtype.element_ty)
        part = tl.dot(weights, tl.load(values + tile * (KEYS * SIZE) + value_places))
        kept, mass_unit, mass_top = change_unit(mass_unit, unit, mass_top)
        masses = masses * kept[:, None] + sums
        kept, total_unit, total_top = change_unit(total_unit, unit + value_unit, total_top)
        total = total * kept[:, None] + part

    total *= normalizer(masses, mass_unit, total_unit, tl.load(unseen + batch))[:, None]
    rows = (batch * query_tokens + tokens) * HEADS + tl.program_id(1)
    target = out + rows[:, None] * SIZE + channels[None, :]
    tl.store(target, total.to(out.dtype.element_ty), mask=tokens[:, None] < query_tokens)


_launcher = Launcher(attention_kernel)


def launch(out: torch.Tensor, packed: Operands) -> None:
    (batch, count, heads, size), (_, key_heads, tiles) = out.shape, packed.value_units.shape
    _launcher(
        (-(-count // QUERIES), heads, batch), WARPS, out, *packed,
        count, tiles, heads, key_heads, size, QUERIES, KEYS, stages=STAGES[packed.values.dtype],
    )  # fmt: skip
