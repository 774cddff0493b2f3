"""FLUX 3's blocks, whose attention and feed-forward layer read one input, modulated token by token."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from .guard import Fusion
from .steps import Rope, Stream, activate_project, add_gated, attend, head_obstacle, joined_norm_project, project


def _streams(
    block: Any, xs: Sequence[torch.Tensor], modulations: Sequence[torch.Tensor], rope: Rope
) -> list[torch.Tensor]:
    attn, ff = block.attn, block.ff
    shifts, scales, gates = zip(*(modulation.chunk(3, -1) for modulation in modulations), strict=True)
    query, key, value, hidden = joined_norm_project(
        xs, block.norm, scales, shifts, attn.to_q, attn.to_k, attn.to_v, ff.linear_in
    )
    attended = attend(attn, [Stream(query, key, value, attn.norm_q, attn.norm_k, *rope)], None)
    silu_input, up = hidden.chunk(2, -1)
    update = project(attended, attn.to_out[0])[0] + activate_project(ff.linear_out, silu_input, up)
    return [add_gated(*each) for each in zip(xs, update.split([x.shape[1] for x in xs], 1), gates, strict=True)]


def mode_block(block: Any, hidden_states: torch.Tensor, temb_mod: torch.Tensor, image_rotary_emb: Rope) -> Any:
    return head_obstacle(block.attn.norm_q) or _streams(block, [hidden_states], [temb_mod], image_rotary_emb)[0]


def single_block(
    block: Any,
    hidden_states: torch.Tensor,
    encoder_hidden_states: torch.Tensor,
    temb_mod: torch.Tensor,
    temb_mod_context: torch.Tensor,
    image_rotary_emb: Rope,
) -> Any:
    xs, modulations = [encoder_hidden_states, hidden_states], [temb_mod_context, temb_mod]
    return head_obstacle(block.attn.norm_q) or tuple(_streams(block, xs, modulations, image_rotary_emb))


def _fusion(block: str, forward: Any, *fingerprints: str) -> Fusion:
    shared = ("Flux3AttnProcessor.__call__", "Flux3FeedForward.forward", "Flux3SwiGLU.forward", "apply_rotary_emb")
    return Fusion(block, forward, (f"{block}.forward", *shared), fingerprints, ("Flux3AttnProcessor",))


FUSIONS = (
    _fusion("Flux3ModeTransformerBlock", mode_block, "7ed442f1ca9a"),
    _fusion("Flux3SingleTransformerBlock", single_block, "68baa4563e14"),
)
