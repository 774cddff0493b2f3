"""LTX-2's block: a video and a sound stream, each attending to itself, to the prompt and to the other."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from .attention import attention
from .guard import Fusion
from .steps import Rope, add_gated, gelu_feed_forward, head_size_obstacle, norm_heads, norm_project, project

Mask = torch.Tensor | None


def _modulation(table: torch.Tensor, temb: torch.Tensor | None) -> Sequence[torch.Tensor]:
    return (table[None, None] if temb is None else table + temb.unflatten(-1, table.shape)).unbind(2)


def _query_layers(attn: Any) -> list[torch.nn.Module]:
    return [attn.to_q] if attn.to_gate_logits is None else [attn.to_q, attn.to_gate_logits]


def _heads(x: torch.Tensor, norm: Any, attn: Any, rope: Rope | None) -> torch.Tensor:
    if rope is None:
        return norm_heads(x, norm, attn.heads)
    if attn.rope_type == "split":
        return norm_heads(x, norm, attn.heads, (rope[0].transpose(1, 2), rope[1].transpose(1, 2)), attn.head_dim // 2)
    cos, sin = (table.unflatten(-1, (attn.heads, -1)) for table in rope)
    return norm_heads(x, norm, attn.heads, (cos, sin))


def _attend(
    attn: Any, projections: Sequence[torch.Tensor], mask: Mask, ropes: Sequence[Rope | None] = (None, None)
) -> torch.Tensor:
    """`projections` are the key, the value and those of `_query_layers`."""
    key, value, query, *logits = projections
    query, key = _heads(query, attn.norm_q, attn, ropes[0]), _heads(key, attn.norm_k, attn, ropes[1])
    out = attention(attn, query, key, value.view(key.shape), None if mask is None else mask[:, None])
    if logits:
        out = (out.view(query.shape) * (2 * logits[0].sigmoid())[..., None]).flatten(2)
    return project(out, attn.to_out[0])[0]


def _alone(
    block: Any,
    stream: str,
    x: torch.Tensor,
    modulation: Sequence[torch.Tensor],
    rope: Rope | None,
    mask: Mask,
    prompt: torch.Tensor,
    prompt_temb: torch.Tensor | None,
    prompt_mask: Mask,
) -> torch.Tensor:
    """One stream's attention to itself and to its prompt. `stream` is the start of its modules' names."""
    norm, attn, (shift, scale, gate) = (
        getattr(block, f"{stream}norm1"),
        getattr(block, f"{stream}attn1"),
        modulation[:3],
    )
    projections = norm_project(x, norm, scale, shift, attn.to_k, attn.to_v, *_query_layers(attn))
    x = add_gated(x, _attend(attn, projections, mask, (rope, rope)), gate)

    if block.cross_attn_adaln:
        shift, scale = _modulation(getattr(block, f"{stream}prompt_scale_shift_table").to(x.dtype), prompt_temb)
        prompt = torch.addcmul(shift, prompt, 1 + scale)
    norm, attn = getattr(block, f"{stream}norm2"), getattr(block, f"{stream}attn2")
    query_shift, query_scale, query_gate = modulation[6:] or (None, None, None)
    queries = norm_project(x, norm, query_scale, query_shift, *_query_layers(attn))
    return add_gated(x, _attend(attn, [*project(prompt, attn.to_k, attn.to_v), *queries], prompt_mask), query_gate)


def _obstacle(block: Any, masks: Sequence[Mask], is_perturbed: bool) -> str | None:
    if is_perturbed and block.perturbed_attn:
        return "spatio-temporal guidance perturbs it"
    if getattr(block.ff.net[0], "approximate", None) != "tanh" or type(block.ff.net[0]).__name__ != "GELU":
        return "the activation is not the tanh form of GELU"
    if any(mask is not None and mask.ndim != 3 for mask in masks) or block.attn1.norm_q.weight is None:
        return "a mask or a query norm is of an unusual kind"
    return head_size_obstacle(block.attn1.head_dim) or head_size_obstacle(block.audio_attn1.head_dim)


def block_forward(
    block: Any,
    hidden_states: torch.Tensor,
    audio_hidden_states: torch.Tensor,
    encoder_hidden_states: torch.Tensor,
    audio_encoder_hidden_states: torch.Tensor,
    temb: torch.Tensor,
    temb_audio: torch.Tensor,
    temb_ca_scale_shift: torch.Tensor,
    temb_ca_audio_scale_shift: torch.Tensor,
    temb_ca_gate: torch.Tensor,
    temb_ca_audio_gate: torch.Tensor,
    temb_prompt: torch.Tensor | None = None,
    temb_prompt_audio: torch.Tensor | None = None,
    video_rotary_emb: Rope | None = None,
    audio_rotary_emb: Rope | None = None,
    ca_video_rotary_emb: Rope | None = None,
    ca_audio_rotary_emb: Rope | None = None,
    encoder_attention_mask: Mask = None,
    audio_encoder_attention_mask: Mask = None,
    self_attention_mask: Mask = None,
    audio_self_attention_mask: Mask = None,
    a2v_cross_attention_mask: Mask = None,
    v2a_cross_attention_mask: Mask = None,
    use_a2v_cross_attention: bool = True,
    use_v2a_cross_attention: bool = True,
    perturbation_mask: Mask = None,
    all_perturbed: bool | None = None,
) -> Any:
    masks = [encoder_attention_mask, audio_encoder_attention_mask, self_attention_mask, audio_self_attention_mask]
    masks += [a2v_cross_attention_mask, v2a_cross_attention_mask]
    if obstacle := _obstacle(block, masks, perturbation_mask is not None or bool(all_perturbed)):
        return obstacle
    for_video, for_audio = (
        _modulation(block.scale_shift_table, temb),
        _modulation(block.audio_scale_shift_table, temb_audio),
    )
    prompt = encoder_hidden_states, temb_prompt, encoder_attention_mask
    video = _alone(block, "", hidden_states, for_video, video_rotary_emb, self_attention_mask, *prompt)
    prompt = audio_encoder_hidden_states, temb_prompt_audio, audio_encoder_attention_mask
    audio = _alone(
        block, "audio_", audio_hidden_states, for_audio, audio_rotary_emb, audio_self_attention_mask, *prompt
    )

    # Each table holds a scale and a shift for attention to the sound, the same for attention to the video, and a gate.
    video_table, audio_table = (
        block.video_a2v_cross_attn_scale_shift_table,
        block.audio_a2v_cross_attn_scale_shift_table,
    )
    of_video, of_audio = (
        _modulation(video_table[:4], temb_ca_scale_shift),
        _modulation(audio_table[:4], temb_ca_audio_scale_shift),
    )
    seen, heard = (video, block.audio_to_video_norm), (audio, block.video_to_audio_norm)
    if use_a2v_cross_attention:
        attn = block.audio_to_video_attn
        projections = [*norm_project(*heard, of_audio[0], of_audio[1], attn.to_k, attn.to_v)]
        projections += norm_project(*seen, of_video[0], of_video[1], *_query_layers(attn))
        update = _attend(attn, projections, a2v_cross_attention_mask, (ca_video_rotary_emb, ca_audio_rotary_emb))
        video = add_gated(video, update, video_table[4] + temb_ca_gate)
    if use_v2a_cross_attention:
        attn = block.video_to_audio_attn
        projections = [*norm_project(*seen, of_video[2], of_video[3], attn.to_k, attn.to_v)]
        projections += norm_project(*heard, of_audio[2], of_audio[3], *_query_layers(attn))
        update = _attend(attn, projections, v2a_cross_attention_mask, (ca_audio_rotary_emb, ca_video_rotary_emb))
        audio = add_gated(audio, update, audio_table[4] + temb_ca_audio_gate)
    return (
        gelu_feed_forward(video, block.norm3, block.ff, for_video[3:6]),
        gelu_feed_forward(audio, block.audio_norm3, block.audio_ff, for_audio[3:6]),
    )


_PROCESSORS = ("LTX2AudioVideoAttnProcessor", "LTX2PerturbedAttnProcessor")

FUSIONS = (
    Fusion(
        "LTX2VideoTransformerBlock",
        block_forward,
        replaces=(
            "LTX2VideoTransformerBlock.forward",
            "LTX2VideoTransformerBlock.get_mod_params",
            *(f"{processor}.__call__" for processor in _PROCESSORS),
            "FeedForward.forward",
            "apply_interleaved_rotary_emb",
            "apply_split_rotary_emb",
        ),
        fingerprints=("f0f6ee086e05",),
        processors=_PROCESSORS,
    ),
)
