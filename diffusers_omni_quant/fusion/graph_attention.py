"""Puts 8-bit attention in place of torch's in a traced block. diffusers' default backend ends in that call."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn import functional

from ..kernels.attention import int8_attention
from .attention import int8_obstacle, value_dtype

_NAMES = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")


def _attend(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
    dtype = value_dtype(query.device)
    by_token = (each.transpose(1, 2) for each in (query, key, value))
    return int8_attention.custom_op(*by_token, None if mask is None else mask[:, 0, 0], dtype).transpose(1, 2)


def _call_obstacle(given: dict[str, Any]) -> str | None:
    """Comparing a size that is still open makes Dynamo compile again when the answer changes."""
    query, key, value = (given[name].meta["example_value"] for name in _NAMES[:3])
    mask = None if given.get("attn_mask") is None else given["attn_mask"].meta["example_value"]
    if any(given.get(name) for name in ("dropout_p", "is_causal", "scale")):
        return "it is causal, or has dropout or a scale of its own"
    if query.ndim != 4 or value.shape != key.shape or not query.dtype == key.dtype == value.dtype:
        return "the queries, keys and values differ in kind"
    return int8_obstacle(query.transpose(1, 2), key.transpose(1, 2), mask)


def use_int8_attention(graph: torch.fx.GraphModule) -> str:
    """Returns what `report()` says of it."""
    notes = []
    for node in graph.graph.find_nodes(op="call_function", target=functional.scaled_dot_product_attention):
        given = dict(zip(_NAMES, node.args, strict=False)) | node.kwargs
        if obstacle := _call_obstacle(given):
            notes.append(f"the stock attention where {obstacle}")
        else:
            notes.append("8-bit attention")
            node.target, node.args, node.kwargs = _attend, tuple(given.get(name) for name in _NAMES[:4]), {}
    graph.recompile()
    return "; ".join(dict.fromkeys(notes))
