"""Wan's block, which also serves image-to-video, and VACE's control block."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from .attention import attention
from .guard import Fusion
from .steps import Rope, add_gated, gelu_feed_forward, head_size_obstacle, norm_heads, norm_project, project

_TEXT_TOKENS = 512  # An input picture's tokens come before them.


def _attend_to(attn: Any, query: torch.Tensor, context: torch.Tensor, norm: Any, *layers: nn.Module) -> torch.Tensor:
    key, value = project(context, *layers)
    key = norm_heads(key, norm, attn.heads)
    return attention(attn, query, key, value.view(key.shape), None, parallel_config=None)


def _cross_attention(x: torch.Tensor, norm: Any, attn: Any, context: torch.Tensor) -> torch.Tensor:
    is_normed = isinstance(norm, nn.LayerNorm)
    (query,) = norm_project(x, norm, None, norm.bias[None, None], attn.to_q) if is_normed else project(x, attn.to_q)
    query = norm_heads(query, attn.norm_q, attn.heads)
    if attn.add_k_proj is None:
        attended = _attend_to(attn, query, context, attn.norm_k, attn.to_k, attn.to_v)
    else:
        attended = _attend_to(attn, query, context[:, -_TEXT_TOKENS:], attn.norm_k, attn.to_k, attn.to_v)
        picture = context[:, :-_TEXT_TOKENS]
        attended = attended + _attend_to(attn, query, picture, attn.norm_added_k, attn.add_k_proj, attn.add_v_proj)
    return add_gated(x, project(attended, attn.to_out[0])[0], None)


def _obstacle(block: Any, context: torch.Tensor, rope: Rope | None) -> str | None:
    if block.attn2.add_k_proj is not None and context.shape[1] <= _TEXT_TOKENS:
        return "an image-to-video model is given no picture"
    return "no rotary embedding" if rope is None else head_size_obstacle(block.attn1.inner_dim // block.attn1.heads)


def block_forward(
    block: Any,
    hidden_states: torch.Tensor,
    encoder_hidden_states: torch.Tensor,
    temb: torch.Tensor,
    rotary_emb: Rope,
) -> Any:
    if obstacle := _obstacle(block, encoder_hidden_states, rotary_emb):
        return obstacle
    x, attn = hidden_states, block.attn1
    modulation = (block.scale_shift_table.float() + (temb if temb.ndim == 4 else temb[:, None])).unbind(2)
    query, key, value = norm_project(x, block.norm1, modulation[1], modulation[0], attn.to_q, attn.to_k, attn.to_v)
    query, key = (
        norm_heads(query, attn.norm_q, attn.heads, rotary_emb),
        norm_heads(key, attn.norm_k, attn.heads, rotary_emb),
    )
    attended = attention(attn, query, key, value.view(key.shape), None)
    x = add_gated(x, project(attended, attn.to_out[0])[0], modulation[2])
    x = _cross_attention(x, block.norm2, block.attn2, encoder_hidden_states)
    return gelu_feed_forward(x, block.norm3, block.ffn, modulation[3:])


def control_block(
    block: Any,
    hidden_states: torch.Tensor,
    encoder_hidden_states: torch.Tensor,
    control_hidden_states: torch.Tensor,
    temb: torch.Tensor,
    rotary_emb: Rope,
) -> Any:
    if obstacle := _obstacle(block, encoder_hidden_states, rotary_emb):
        return obstacle
    x = control_hidden_states if block.proj_in is None else block.proj_in(control_hidden_states) + hidden_states
    x = block_forward(block, x, encoder_hidden_states, temb, rotary_emb)
    return None if block.proj_out is None else block.proj_out(x), x


def _fusion(block: str, forward: Any, *fingerprints: str) -> Fusion:
    replaces = (f"{block}.__init__", f"{block}.forward", "WanAttnProcessor.__call__", "FeedForward.forward")
    return Fusion(block, forward, replaces, fingerprints, ("WanAttnProcessor",))


FUSIONS = (
    _fusion("WanTransformerBlock", block_forward, "8b68c7491c71"),
    _fusion("WanVACETransformerBlock", control_block, "173185c0a3aa"),
)
