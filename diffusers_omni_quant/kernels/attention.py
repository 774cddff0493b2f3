"""Attention with INT8 queries and keys, values in E4M3 or float16, and a float32 softmax.

Tensors are [batch, tokens, heads, head size]. Keys and values may have fewer heads, and `mask` is [batch or 1, keys].
`attention_operands.py` says how they are rounded.

Each tile of keys has, for each query, a scale for its probabilities. Far keys therefore never round to zero, nothing
overflows float16, and the tiles are summed in float32, which FP8 units alone do not do.
"""

from __future__ import annotations

import torch

from . import attention_operands as operands
from . import tiles
from .attention_operands import KEYS
from .launcher import Launcher
from .runtime import Operation, failure, jit, note_failure, tl
from .softmax import change_unit, normalizer, weigh

HEAD_SIZES = (64, 128)
QUERIES, WARPS = 128, 8
STAGES = {torch.float8_e4m3fn: 3, torch.float16: 2}  # By the values' dtype: what fits a consumer card.
HOPPER_FORM = "The Hopper form of 8-bit attention"
_SCORES_AT_ONCE = 2**24  # In the reference.


def _reference(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor | None, value_dtype: torch.dtype
) -> torch.Tensor:
    if query.untyped_storage().device.type == "meta":
        return query.new_empty(query.shape)
    batch, _, heads, size = query.shape
    queries, keys, values, seen = operands.reference(query, key, value, mask, value_dtype)
    keys, values = (x.repeat_interleave(heads // key.shape[2], 2) for x in (keys, values))
    outputs = []
    for part in queries.split(max(_SCORES_AT_ONCE // (batch * heads * keys.shape[1]), 1), 1):
        scores = torch.einsum("bqhd,bkhd->bhqk", part, keys) * size**-0.5
        tiles = scores.masked_fill_(~seen[:, None, None], -torch.inf).softmax(-1).unflatten(-1, (-1, KEYS))
        weights = operands.as_rounded(tiles, -1, value_dtype).flatten(-2)
        outputs.append(torch.einsum("bhqk,bkhd->bqhd", weights, values))
    return torch.where(seen.any(1)[:, None, None, None], torch.cat(outputs, 1), 0).to(query.dtype).contiguous()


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


def _launch(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor | None, value_dtype: torch.dtype
) -> torch.Tensor:
    (batch, count, heads, size), (_, key_count, key_heads, _) = query.shape, key.shape
    if key.shape != value.shape or (len(key), key.shape[3]) != (batch, size) or heads % key_heads:
        raise ValueError(f"Keys of shape {tuple(key.shape)} do not fit their queries or their values.")
    packed, out = operands.pack(query, key, value, mask, value_dtype), query.new_empty(query.shape)
    if value_dtype.itemsize == 1 and tiles.is_hopper(out.device) and failure(HOPPER_FORM) is None:
        try:
            from . import attention_hopper

            attention_hopper.launch(tiles.multiprocessors(out.device), out, packed)
            return out
        except Exception as error:  # Gluon is experimental, and a release may change it.
            note_failure(HOPPER_FORM, error)
    _launcher(
        (-(-count // QUERIES), heads, batch), WARPS, out, *packed,
        count, -(-key_count // KEYS), heads, key_heads, size, QUERIES, KEYS, stages=STAGES[value_dtype],
    )  # fmt: skip
    return out


int8_attention = Operation("int8_attention", _reference, _launch)
