"""Krea 2's block, with grouped keys and gated attention."""

from __future__ import annotations

from typing import Any

import torch

from .guard import Fusion
from .steps import RMSNorm, Rope, Stream, activate_project, add_gated, attend, head_obstacle, norm_project


def _plus_one(norm: Any) -> RMSNorm:
    return RMSNorm(norm.weight.float() + 1, norm.eps)


def block_forward(
    block: Any,
    hidden_states: torch.Tensor,
    temb: torch.Tensor,
    image_rotary_emb: Rope | None,
    attention_mask: torch.Tensor | None = None,
) -> Any:
    x, attn, ff = hidden_states, block.attn, block.ff
    obstacle = head_obstacle(attn.norm_q)
    if obstacle or image_rotary_emb is None:
        return obstacle or "no rotary embedding"
    scale, shift, gate, ff_scale, ff_shift, ff_gate = (temb.unflatten(-1, (6, -1)) + block.scale_shift_table).unbind(-2)

    layers = attn.to_q, attn.to_k, attn.to_v, attn.to_gate
    query, key, value, opening = norm_project(x, _plus_one(block.norm1), scale, shift, *layers)
    stream = Stream(query, key, value, _plus_one(attn.norm_q), _plus_one(attn.norm_k), *image_rotary_emb)
    attended = attend(attn, [stream], attention_mask)
    x = add_gated(x, activate_project(attn.to_out[0], opening, attended, activation="sigmoid"), gate)
    silu_input, up = norm_project(x, _plus_one(block.norm2), ff_scale, ff_shift, ff.gate, ff.up)
    return add_gated(x, activate_project(ff.down, silu_input, up), ff_gate)


FUSIONS = (
    Fusion(
        "Krea2TransformerBlock",
        block_forward,
        replaces=(
            "Krea2TransformerBlock.forward",
            "Krea2AttnProcessor.__call__",
            "Krea2RMSNorm.forward",
            "Krea2SwiGLU.forward",
            "apply_rotary_emb",
        ),
        fingerprints=("88b69a3f7fc2",),
        processors=("Krea2AttnProcessor",),
    ),
)
