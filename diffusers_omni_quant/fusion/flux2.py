"""FLUX.2's double and single blocks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from .guard import Fusion
from .steps import (
    Modulated,
    Rope,
    Stream,
    activate_project,
    add_gated,
    attend,
    head_obstacle,
    joint_attention,
    norm_project,
)


def _chunks(modulation: torch.Tensor, count: int) -> Sequence[torch.Tensor]:
    return (modulation[:, None] if modulation.ndim == 2 else modulation).chunk(count, -1)


def _obstacle(block: Any, attention_kwargs: dict[str, Any]) -> str | None:
    if any(key != "attention_mask" for key in attention_kwargs):
        return "extra attention arguments"
    return head_obstacle(block.attn.norm_q)


def _feed_forward(x: torch.Tensor, norm: Any, ff: Any, modulation: Sequence[torch.Tensor], clip: bool) -> torch.Tensor:
    shift, scale, gate = modulation[3:]
    silu_input, up = norm_project(x, norm, scale, shift, ff.linear_in)[0].chunk(2, -1)
    return add_gated(x, activate_project(ff.linear_out, silu_input, up), gate, clip)


def double_block(
    block: Any,
    hidden_states: torch.Tensor,
    encoder_hidden_states: torch.Tensor,
    temb_mod_img: torch.Tensor,
    temb_mod_txt: torch.Tensor,
    image_rotary_emb: Rope | None = None,
    joint_attention_kwargs: dict[str, Any] | None = None,
) -> Any:
    extras = joint_attention_kwargs or {}
    obstacle = _obstacle(block, extras)
    if obstacle or image_rotary_emb is None:
        return obstacle or "no rotary embedding"
    (cos, sin), length = image_rotary_emb, encoder_hidden_states.shape[1]
    text_modulation, image_modulation = _chunks(temb_mod_txt, 6), _chunks(temb_mod_img, 6)
    text, image = joint_attention(
        block.attn,
        Modulated(encoder_hidden_states, block.norm1_context, text_modulation, (cos[:length], sin[:length])),
        Modulated(hidden_states, block.norm1, image_modulation, (cos[length:], sin[length:])),
        extras.get("attention_mask"),
    )
    return (
        _feed_forward(text, block.norm2_context, block.ff_context, text_modulation, clip=True),
        _feed_forward(image, block.norm2, block.ff, image_modulation, clip=False),
    )


def single_block(
    block: Any,
    hidden_states: torch.Tensor,
    encoder_hidden_states: torch.Tensor | None,
    temb_mod: torch.Tensor,
    image_rotary_emb: Rope | None = None,
    joint_attention_kwargs: dict[str, Any] | None = None,
    split_hidden_states: bool = False,
    text_seq_len: int | None = None,
) -> Any:
    extras = joint_attention_kwargs or {}
    obstacle = _obstacle(block, extras)
    if obstacle or image_rotary_emb is None:
        return obstacle or "no rotary embedding"
    x, attn = hidden_states, block.attn
    if encoder_hidden_states is not None:
        text_seq_len, x = encoder_hidden_states.shape[1], torch.cat([encoder_hidden_states, x], 1)
    shift, scale, gate = _chunks(temb_mod, 3)
    (projected,) = norm_project(x, block.norm, scale, shift, attn.to_qkv_mlp_proj)
    query, key, value, silu_input, up = projected.split([attn.inner_dim] * 3 + [attn.mlp_hidden_dim] * 2, -1)
    stream = Stream(query, key, value, attn.norm_q, attn.norm_k, *image_rotary_emb)
    attended = attend(attn, [stream], extras.get("attention_mask"))
    x = add_gated(x, activate_project(attn.to_out, silu_input, up, plain=attended), gate, clip=True)
    return (x[:, :text_seq_len], x[:, text_seq_len:]) if split_hidden_states else x


_SHARED = ("Flux2Modulation.split", "Flux2SwiGLU.forward", "apply_rotary_emb")

FUSIONS = (
    Fusion(
        "Flux2TransformerBlock",
        double_block,
        replaces=(
            *_SHARED,
            "Flux2TransformerBlock.forward",
            "Flux2Attention.forward",
            "Flux2AttnProcessor.__call__",
            "Flux2FeedForward.forward",
            "_get_projections",
        ),
        fingerprints=("95fa1bda4355",),
        processors=("Flux2AttnProcessor",),
    ),
    Fusion(
        "Flux2SingleTransformerBlock",
        single_block,
        replaces=(
            *_SHARED,
            "Flux2SingleTransformerBlock.forward",
            "Flux2ParallelSelfAttention.forward",
            "Flux2ParallelSelfAttnProcessor.__call__",
        ),
        fingerprints=("e4353dd9b693",),
        processors=("Flux2ParallelSelfAttnProcessor",),
    ),
)
