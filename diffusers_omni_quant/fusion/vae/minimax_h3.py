"""MiniMax-H3's decoder is a transformer. Its residual stream may be float32 around 16-bit layers."""

from __future__ import annotations

from typing import Any

import torch

from ...kernels.norm import norm_modulate
from ...kernels.row_rope import row_rope
from ..attention import attention
from ..guard import Fusion
from ..steps import Rope, activate_project, add_gated, head_size_obstacle, project


def block_forward(block: Any, hidden_states: torch.Tensor, rotary_emb: Rope | None = None) -> Any:
    attn, ff, dtype = block.attn, block.ff, block.attn.to_q.weight.dtype
    obstacle = head_size_obstacle(attn.dim_head)
    if obstacle or rotary_emb is None:
        return obstacle or "no rotary embedding"

    def normed(norm: Any) -> torch.Tensor:
        return norm_modulate(x, norm.weight, None, None, norm.eps, False, None, 1)[0].to(dtype)

    x = hidden_states.to(torch.promote_types(hidden_states.dtype, block.scale1.dtype))
    (cos, sin), no_weight = rotary_emb, x.new_ones(attn.dim_head)
    projected = project(normed(block.norm1), attn.to_q, attn.to_k, attn.to_v)
    query, key, value = (each.unflatten(2, (attn.heads, -1)) for each in projected)
    query = row_rope(query, no_weight, cos, sin, attn.norm_q.eps, cos.shape[3] // 2)
    key = row_rope(key, no_weight, cos, sin, attn.norm_k.eps, cos.shape[3] // 2)
    x = add_gated(x, project(attention(attn, query, key, value, None), attn.to_out[0])[0], block.scale1[None, None])
    up, silu_input = project(normed(block.norm2), ff.net[0].proj)[0].chunk(2, -1)
    return add_gated(x, activate_project(ff.net[2], silu_input, up), block.scale2[None, None])


FUSION = Fusion(
    "MiniMaxH3VideoTransformerBlock",
    block_forward,
    replaces=(
        "MiniMaxH3VideoTransformerBlock.__init__",
        "MiniMaxH3VideoTransformerBlock.forward",
        "MiniMaxH3VideoAttnProcessor.__call__",
        "MiniMaxH3VideoRotaryPosEmbed.forward",
        "FeedForward.forward",
    ),
    fingerprints=("d65044939edb", "74a00a46cc6d"),
    processors=("MiniMaxH3VideoAttnProcessor",),
)
