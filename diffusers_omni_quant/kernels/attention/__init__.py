"""Attention with INT8 queries and keys, values in E4M3 or float16, and a float32 softmax.

Tensors are [batch, tokens, heads, head size], and keys and values may have fewer heads. `operands.py` says how they are
rounded. `mask` is [batch or 1, keys], boolean or additive. `bias_factors` multiply an additive one for each query.

Each tile of keys has, for each query, a scale for its probabilities. Far keys therefore never round to zero, nothing
overflows float16, and the tiles are summed in float32, which FP8 units alone do not do.

Given an `order`, attention is sparse: `regrouping.py` makes the order, and `routing.py` says which blocks are exact.
"""

from __future__ import annotations

import math

import torch

from .. import tiles
from ..runtime import Operation, failure, note_failure
from . import operands, portable, routing
from .operands import BLOCK, in_blocks, in_order
from .regrouping import regroup

HEAD_SIZES = (64, 128)
HOPPER_FORM = "The Hopper form of 8-bit attention"
_SCORES_AT_ONCE = 2**24  # In the reference.


def _means(x: torch.Tensor) -> torch.Tensor:
    return x.unflatten(1, (-1, BLOCK)).mean(2)


def _reference(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor | None, value_dtype: torch.dtype,
    bias_factors: torch.Tensor | None = None,
    order: torch.Tensor | None = None, routed: torch.Tensor | None = None, density: float = 1.0,
) -> torch.Tensor:  # fmt: skip
    if query.untyped_storage().device.type == "meta":
        return query.new_empty(query.shape)
    batch, count, heads, size = query.shape
    seen, biases = operands.split_mask(None if mask is None else mask.expand(batch, -1))
    keys, values = (in_blocks(in_order(x, order)) for x in operands.centred(key, value, seen))
    biases = key.new_zeros(key.shape[:2], dtype=torch.float32) if biases is None else biases
    biases = (biases if seen is None else biases.where(seen, -torch.inf))[..., None, None].expand(-1, -1, heads, 1)
    biases = in_blocks(in_order(biases, order), -torch.inf).permute(0, 2, 3, 1)
    factors = query.new_ones(1, count) if bias_factors is None else bias_factors
    factors = in_order(factors[..., None, None].expand(batch, -1, heads, 1), order).transpose(1, 2)
    queries, exact = in_order(query.float(), order), None
    if routed is not None:
        scores = operands.block_scores(_means(in_blocks(queries))[:, : -(-count // BLOCK)], _means(keys))
        exact = routing.reference(scores, routed, count, density)
        keys, values = (torch.cat([x, in_blocks(_means(x))], 1) for x in (keys, values))
    keys, values = (
        x.repeat_interleave(heads // key.shape[2], 2) for x in operands.rounded_blocks(keys, values, value_dtype)
    )
    queries, outputs = operands.rounded_queries(queries), []
    for rows in torch.arange(count, device=key.device).split(
        max(_SCORES_AT_ONCE // (batch * heads * keys.shape[1]), 1)
    ):
        added = biases if bias_factors is None else biases.where(biases.isinf(), biases * factors[:, :, rows])
        if exact is not None:
            own = exact[:, :, rows // BLOCK]
            summaries = torch.where(own, -torch.inf, math.log(BLOCK))
            added = torch.cat([added.where(own.repeat_interleave(BLOCK, 3), -torch.inf), summaries], 3)
            added = torch.nn.functional.pad(added, (0, keys.shape[1] - added.shape[3]), value=-torch.inf)
        weights = (torch.einsum("bqhd,bkhd->bhqk", queries[:, rows], keys) * size**-0.5 + added).softmax(-1)
        weights = operands.as_rounded(weights.unflatten(-1, (-1, 2 * BLOCK)), -1, value_dtype).flatten(-2)
        outputs.append(torch.einsum("bhqk,bkhd->bqhd", weights, values))
    out = in_order(torch.cat(outputs, 1), None if order is None else order.argsort(2))
    return (out if seen is None else out.where(seen.any(1)[:, None, None, None], 0)).to(query.dtype).contiguous()


def _launch(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor | None, value_dtype: torch.dtype,
    bias_factors: torch.Tensor | None = None,
    order: torch.Tensor | None = None, routed: torch.Tensor | None = None, density: float = 1.0,
) -> torch.Tensor:  # fmt: skip
    (batch, _, heads, size), key_heads = query.shape, key.shape[2]
    if key.shape != value.shape or (len(key), key.shape[3]) != (batch, size) or heads % key_heads:
        raise ValueError(f"Keys of shape {tuple(key.shape)} do not fit their queries or their values.")
    (packed, scores), routes = (
        operands.pack(query, key, value, mask, value_dtype, bias_factors, order),
        routing.Routes(),
    )
    if scores is not None and order is not None and routed is not None:
        routes, scores = routing.launch(scores, order, routed, density), None
    out = query.new_empty(query.shape)
    if value_dtype.itemsize == 1 and tiles.is_hopper(out.device) and failure(HOPPER_FORM) is None:
        try:
            from . import hopper

            hopper.launch(out, packed, routes)
            return out
        except Exception as error:  # Gluon is experimental, and a release may change it.
            note_failure(HOPPER_FORM, error)
    portable.launch(out, packed, routes)
    return out


int8_attention = Operation("int8_attention", _reference, _launch)


def sparse_attention(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor | None, value_dtype: torch.dtype,
    bias_factors: torch.Tensor | None, video: torch.Tensor, density: float,
) -> torch.Tensor:  # fmt: skip
    """The queries are the last of the keys' tokens. `video` is [batch or 1, queries], and says which may be skipped."""
    count, video = query.shape[1], video.expand(query.shape[:2])
    if mask is not None:  # A summary stands for keys of equal weight.
        video = video & (mask if mask.dtype == torch.bool else mask == mask.amax(1, keepdim=True))[:, -count:]
    order, routed = regroup(query, key[:, -count:], video), video.sum(1, dtype=torch.int32)
    return int8_attention(query, key, value, mask, value_dtype, bias_factors, order, routed, density)
