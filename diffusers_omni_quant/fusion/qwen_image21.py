"""Qwen-Image-2.1's block. The prompt and the reference images are a causal prefix, whose keys can be cached."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from .attention import attention
from .guard import Fusion
from .steps import Stream, activate_project, add_gated, head_obstacle, norm_project, project, roped_streams

Segments = Sequence[tuple[int, int, bool]]  # Each one's start and end, and whether it is text.


def _by_segments(
    attn: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    segments: Segments,
    valid: torch.Tensor | None,
) -> torch.Tensor:
    """Each segment sees those before it, and all of itself unless it is text."""
    outputs = []
    for start, end, is_text in (*segments, (segments[-1][1] if segments else 0, key.shape[1], False)):
        mask = None if valid is None else valid[:, None, None, :end]
        if is_text:
            causal = torch.ones(1, 1, end - start, end, dtype=torch.bool, device=key.device).tril(start)
            mask = causal if mask is None else causal & mask
        outputs.append(attention(attn, query[:, start:end], key[:, :end], value[:, :end], mask, backend=None))
    return torch.cat(outputs, 1)


def block_forward(
    block: Any,
    hidden_states: torch.Tensor,
    modulation: torch.Tensor,
    rotary_emb: torch.Tensor | None = None,
    attention_mask: torch.Tensor | None = None,
    target_token_mask: torch.Tensor | None = None,
    layer_cache: Any = None,
    kv_cache_mode: str | None = None,
    cache_write_slice: slice | None = None,
    segments: Segments | None = None,
    key_valid: torch.Tensor | None = None,
) -> Any:
    x, attn, mlp = hidden_states, block.attn, block.img_mlp
    obstacle = head_obstacle(attn.norm_q)
    if obstacle or rotary_emb is None:
        return obstacle or "no rotary embedding"
    table, index = modulation[:, None], target_token_mask
    if index is not None:  # The prefix takes the last row, which is made for timestep zero.
        table = torch.cat([table[-1:].expand(len(x), -1, -1), table[:-1]], 1)
    (scale, _, ff_scale, _), (_, gate, _, ff_gate) = table.chunk(4, -1), table.tanh().chunk(4, -1)

    projections = norm_project(x, block.img_norm1, scale, None, attn.to_q, attn.to_k, attn.to_v, index=index)
    query, key, value = roped_streams(
        [Stream(projections[0], projections[1], projections[2], attn.norm_q, attn.norm_k, rotary_emb)]
    )
    if layer_cache is not None and kv_cache_mode == "extract" and cache_write_slice is not None:
        layer_cache.store(key[:, cache_write_slice].clone(), value[:, cache_write_slice].clone())
    elif layer_cache is not None and kv_cache_mode == "cached":
        key, value = (torch.cat(pair, 1) for pair in zip(layer_cache.get(), (key, value), strict=True))
    if segments is None:
        attended = attention(attn, query, key, value, attention_mask)
    else:
        attended = _by_segments(attn, query, key, value, segments, key_valid)
    x = add_gated(x, project(attended, attn.to_out[0])[0], gate, index=index)

    silu_input, up = norm_project(x, block.img_norm2, ff_scale, None, mlp.gate_layer, mlp.proj, index=index)
    return add_gated(x, activate_project(mlp.out, silu_input, up), ff_gate, clip=True, index=index)


FUSIONS = (
    Fusion(
        "QwenImage21TransformerBlock",
        block_forward,
        replaces=(
            "QwenImage21TransformerBlock.forward",
            "QwenImage21TransformerBlock._modulate",
            "QwenImage21AttnProcessor.__call__",
            "QwenImage21SwiGLUFeedForward.__init__",
            "QwenImage21SwiGLUFeedForward.forward",
            "_qwenimage21_prepare_qkv",
            "_select_modulation_rows",
            "apply_rotary_emb_qwen",
        ),
        fingerprints=("2b3b4732b676", "6a34e6b68071"),
        processors=("QwenImage21AttnProcessor",),
    ),
)
