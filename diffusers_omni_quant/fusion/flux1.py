"""The double and single blocks of FLUX.1, and of Chroma, which is given its modulation and a mask."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from .attention import Pairwise
from .guard import Fusion
from .steps import (
    Modulated,
    Rope,
    Stream,
    activate_project,
    add_gated,
    attend,
    gelu_feed_forward,
    head_obstacle,
    joint_attention,
    norm_project,
)

Extras = dict[str, Any] | None


def _obstacle(block: Any, rope: Rope | None, extras: Extras) -> str | None:
    if extras:
        return "extra attention arguments"
    return "no rotary embedding" if rope is None else head_obstacle(block.attn.norm_q)


def _modulation(norm: Any, temb: torch.Tensor, count: int) -> Sequence[torch.Tensor]:
    return norm.linear(norm.silu(temb))[:, None].chunk(count, -1)


def _pairwise(mask: torch.Tensor | None) -> Pairwise | None:
    return None if mask is None else Pairwise(mask)


def _double(
    block: Any,
    text: torch.Tensor,
    image: torch.Tensor,
    modulations: Sequence[Sequence[torch.Tensor]],
    rope: Any,
    mask: Any,
) -> tuple[torch.Tensor, torch.Tensor]:
    (cos, sin), length, (for_text, for_image) = rope, text.shape[1], modulations
    text, image = joint_attention(
        block.attn,
        Modulated(text, block.norm1_context.norm, for_text, (cos[:length], sin[:length])),
        Modulated(image, block.norm1.norm, for_image, (cos[length:], sin[length:])),
        mask,
    )
    return (
        gelu_feed_forward(text, block.norm2_context, block.ff_context, for_text[3:], clip=True),
        gelu_feed_forward(image, block.norm2, block.ff, for_image[3:]),
    )


def _single(block: Any, x: torch.Tensor, modulation: Sequence[torch.Tensor], rope: Any, mask: Any) -> torch.Tensor:
    attn, (shift, scale, gate) = block.attn, modulation
    query, key, value, hidden = norm_project(
        x, block.norm.norm, scale, shift, attn.to_q, attn.to_k, attn.to_v, block.proj_mlp
    )
    attended = attend(attn, [Stream(query, key, value, attn.norm_q, attn.norm_k, *rope)], mask)
    return add_gated(x, activate_project(block.proj_out, hidden, None, attended, "gelu"), gate, clip=True)


def double_block(
    block: Any,
    hidden_states: torch.Tensor,
    encoder_hidden_states: torch.Tensor,
    temb: torch.Tensor,
    image_rotary_emb: Rope | None = None,
    joint_attention_kwargs: Extras = None,
) -> Any:
    if obstacle := _obstacle(block, image_rotary_emb, joint_attention_kwargs):
        return obstacle
    modulations = [_modulation(norm, temb, 6) for norm in (block.norm1_context, block.norm1)]
    return _double(block, encoder_hidden_states, hidden_states, modulations, image_rotary_emb, None)


def single_block(
    block: Any,
    hidden_states: torch.Tensor,
    encoder_hidden_states: torch.Tensor,
    temb: torch.Tensor,
    image_rotary_emb: Rope | None = None,
    joint_attention_kwargs: Extras = None,
) -> Any:
    if obstacle := _obstacle(block, image_rotary_emb, joint_attention_kwargs):
        return obstacle
    x, length = torch.cat([encoder_hidden_states, hidden_states], 1), encoder_hidden_states.shape[1]
    x = _single(block, x, _modulation(block.norm, temb, 3), image_rotary_emb, None)
    return x[:, :length], x[:, length:]


def chroma_double_block(
    block: Any,
    hidden_states: torch.Tensor,
    encoder_hidden_states: torch.Tensor,
    temb: torch.Tensor,
    image_rotary_emb: Rope | None = None,
    attention_mask: torch.Tensor | None = None,
    joint_attention_kwargs: Extras = None,
) -> Any:
    if obstacle := _obstacle(block, image_rotary_emb, joint_attention_kwargs):
        return obstacle
    modulations = [temb[:, 6:].split(1, 1), temb[:, :6].split(1, 1)]
    return _double(
        block, encoder_hidden_states, hidden_states, modulations, image_rotary_emb, _pairwise(attention_mask)
    )


def chroma_single_block(
    block: Any,
    hidden_states: torch.Tensor,
    temb: torch.Tensor,
    image_rotary_emb: Rope | None = None,
    attention_mask: torch.Tensor | None = None,
    joint_attention_kwargs: Extras = None,
) -> Any:
    if obstacle := _obstacle(block, image_rotary_emb, joint_attention_kwargs):
        return obstacle
    return _single(block, hidden_states, temb.split(1, 1), image_rotary_emb, _pairwise(attention_mask))


def _fusion(block: str, forward: Any, norm: str, *fingerprints: str) -> Fusion:
    shared = ("FluxAttention.forward", "FluxAttnProcessor.__call__", "FeedForward.forward")
    replaces = (f"{block}.__init__", f"{block}.forward", f"{norm}.forward", *shared)
    return Fusion(block, forward, replaces, fingerprints, ("FluxAttnProcessor",))


FUSIONS = (
    _fusion("FluxTransformerBlock", double_block, "AdaLayerNormZero", "41d8bea92a14"),
    _fusion("FluxSingleTransformerBlock", single_block, "AdaLayerNormZeroSingle", "5d16d5e0d2fa"),
    _fusion("ChromaTransformerBlock", chroma_double_block, "ChromaAdaLayerNormZeroPruned", "841c5e964544"),
    _fusion(
        "ChromaSingleTransformerBlock",
        chroma_single_block,
        "ChromaAdaLayerNormZeroSinglePruned",
        "edcf1d6ebc34",
        "1d71914f0932",
    ),
)
