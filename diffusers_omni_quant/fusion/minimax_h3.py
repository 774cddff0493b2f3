"""MiniMax-H3's block. Each token takes the modulation of its timestep and its modality."""

from __future__ import annotations

from typing import Any

import torch

from .attention import attention
from .guard import Fusion
from .steps import Rope, activate_project, add_gated, head_obstacle, norm_heads, norm_project, project


def block_forward(
    block: Any,
    hidden_states: torch.Tensor,
    temb: torch.Tensor,
    adaln_indices: torch.Tensor,
    rotary_emb: Rope | None,
    attention_mask: torch.Tensor | None = None,
) -> Any:
    x, index, attn, ff = hidden_states, adaln_indices, block.attn, block.ff
    obstacle = head_obstacle(attn.norm_q)
    if obstacle or rotary_emb is None:
        return obstacle or "no rotary embedding"
    shift, scale, gate, ff_shift, ff_scale, ff_gate = (table[None] for table in block.adaln_proj(temb))
    cos, sin = (table[None, :, None] for table in rotary_emb)

    query, key, value = norm_project(x, block.norm1, scale, shift, attn.to_q, attn.to_k, attn.to_v, index=index)
    query = norm_heads(query, attn.norm_q, attn.heads, (cos, sin), halves=cos.shape[3] // 2)
    key = norm_heads(key, attn.norm_k, attn.heads, (cos, sin), halves=cos.shape[3] // 2)
    attended = attention(attn, query, key, value.view(key.shape), attention_mask)
    x = add_gated(x, project(attended, attn.to_out[0])[0], gate, index=index)
    up, silu_input = norm_project(x, block.norm2, ff_scale, ff_shift, ff.net[0].proj, index=index)[0].chunk(2, -1)
    return add_gated(x, activate_project(ff.net[2], silu_input, up), ff_gate, index=index)


FUSIONS = (
    Fusion(
        "MiniMaxH3TransformerBlock",
        block_forward,
        replaces=(
            "MiniMaxH3TransformerBlock.__init__",
            "MiniMaxH3TransformerBlock.forward",
            "MiniMaxH3AttnProcessor.__call__",
            "MiniMaxH3RotaryPosEmbed.forward",
            "FeedForward.forward",
            "_apply_rotary_emb",
        ),
        fingerprints=("ad71d79f054c", "82fdafadf6c5"),
        processors=("MiniMaxH3AttnProcessor",),
    ),
)
