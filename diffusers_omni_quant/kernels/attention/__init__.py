"""Attention with INT8 queries and keys, values in E4M3 or float16, and a float32 softmax.

Tensors are [batch, tokens, heads, head size]. Keys and values may have fewer heads, and `mask` is [batch or 1, keys].
`operands.py` says how they are rounded.

Each tile of keys has, for each query, a scale for its probabilities. Far keys therefore never round to zero, nothing
overflows float16, and the tiles are summed in float32, which FP8 units alone do not do.
"""

from __future__ import annotations

import torch

from .. import tiles
from ..runtime import Operation, failure, note_failure
from . import operands, portable
from .operands import KEYS

HEAD_SIZES = (64, 128)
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


def _launch(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor | None, value_dtype: torch.dtype
) -> torch.Tensor:
    (batch, _, heads, size), key_heads = query.shape, key.shape[2]
    if key.shape != value.shape or (len(key), key.shape[3]) != (batch, size) or heads % key_heads:
        raise ValueError(f"Keys of shape {tuple(key.shape)} do not fit their queries or their values.")
    packed, out = operands.pack(query, key, value, mask, value_dtype), query.new_empty(query.shape)
    if value_dtype.itemsize == 1 and tiles.is_hopper(out.device) and failure(HOPPER_FORM) is None:
        try:
            from . import hopper

            hopper.launch(tiles.multiprocessors(out.device), out, packed)
            return out
        except Exception as error:  # Gluon is experimental, and a release may change it.
            note_failure(HOPPER_FORM, error)
    portable.launch(out, packed)
    return out


int8_attention = Operation("int8_attention", _reference, _launch)
