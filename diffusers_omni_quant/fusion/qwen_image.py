"""Qwen-Image's block."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn import functional

from .guard import Fusion
from .steps import (
    Modulated,
    gelu_feed_forward,
    head_obstacle,
    joint_attention,
    project,
)


def block_forward(
    block: Any,
    hidden_states: torch.Tensor,
    encoder_hidden_states: torch.Tensor,
    encoder_hidden_states_mask: torch.Tensor | None,
    temb: torch.Tensor,
    image_rotary_emb: tuple[torch.Tensor, torch.Tensor] | None = None,
    joint_attention_kwargs: dict[str, Any] | None = None,
    modulate_index: torch.Tensor | None = None,
) -> Any:
    if joint_attention_kwargs:
        return "extra attention arguments"
    obstacle = head_obstacle(block.attn.norm_q)
    if obstacle or image_rotary_emb is None:
        return obstacle or "no rotary embedding"

    activated = functional.silu(temb)[:, None]
    (per_image,) = project(activated, block.img_mod[1])
    if modulate_index is not None:  # Reference tokens take the second half of the batch, made for timestep zero.
        noisy, clean = per_image.chunk(2)
        per_image = torch.where(modulate_index[..., None] == 0, noisy, clean)
    image_modulation = per_image.chunk(6, -1)
    text_modulation = project(activated.chunk(2)[0] if block.zero_cond_t else activated, block.txt_mod[1])[0].chunk(
        6, -1
    )
    mask = None
    if encoder_hidden_states_mask is not None:
        mask = functional.pad(encoder_hidden_states_mask, (0, hidden_states.shape[1]), value=1)[:, None, None]

    text, image = joint_attention(
        block.attn,
        Modulated(encoder_hidden_states, block.txt_norm1, text_modulation, (image_rotary_emb[1], None)),
        Modulated(hidden_states, block.img_norm1, image_modulation, (image_rotary_emb[0], None)),
        mask,
    )
    return (
        gelu_feed_forward(text, block.txt_norm2, block.txt_mlp, text_modulation[3:], clip=True),
        gelu_feed_forward(image, block.img_norm2, block.img_mlp, image_modulation[3:], clip=True),
    )


FUSIONS = (
    Fusion(
        "QwenImageTransformerBlock",
        block_forward,
        replaces=(
            "QwenImageTransformerBlock.__init__",
            "QwenImageTransformerBlock.forward",
            "QwenImageTransformerBlock._modulate",
            "QwenDoubleStreamAttnProcessor2_0.__call__",
            "apply_rotary_emb_qwen",
            "FeedForward.forward",
        ),
        fingerprints=("72fd096f55ca", "d64164aebb7e"),
        processors=("QwenDoubleStreamAttnProcessor2_0",),
    ),
)
