"""Z-Image's block, which serves its main stack and both refiners."""

from __future__ import annotations

from typing import Any

import torch

from ..kernels.residual import gated_residual
from .guard import Fusion
from .steps import Stream, activate_project, attend, head_obstacle, norm_project, project


def _add_normed(x: torch.Tensor, update: torch.Tensor, gate: torch.Tensor | None, norm: Any) -> torch.Tensor:
    return gated_residual(x, update, None if gate is None else gate.tanh(), norm.weight, norm.eps, False, None)


def block_forward(
    block: Any,
    x: torch.Tensor,
    attn_mask: torch.Tensor | None,
    freqs_cis: torch.Tensor | None,
    adaln_input: torch.Tensor | None = None,
    noise_mask: torch.Tensor | None = None,
    adaln_noisy: torch.Tensor | None = None,
    adaln_clean: torch.Tensor | None = None,
) -> Any:
    attn, ff = block.attention, block.feed_forward
    obstacle = head_obstacle(attn.norm_q)
    if obstacle or freqs_cis is None:
        return obstacle or "no rotary embedding"

    attention_scale = attention_gate = ff_scale = ff_gate = None
    if block.modulation:
        if noise_mask is None:
            modulation = block.adaLN_modulation(adaln_input)[:, None]
        else:  # Reference tokens have a modulation of their own.
            noisy, clean = block.adaLN_modulation(adaln_noisy), block.adaLN_modulation(adaln_clean)
            modulation = torch.where(noise_mask[..., None] == 1, noisy[:, None], clean[:, None])
        attention_scale, attention_gate, ff_scale, ff_gate = modulation.chunk(4, -1)
    if attn_mask is not None and attn_mask.ndim == 2:
        attn_mask = attn_mask[:, None, None]

    query, key, value = norm_project(x, block.attention_norm1, attention_scale, None, attn.to_q, attn.to_k, attn.to_v)
    attended = attend(attn, [Stream(query, key, value, attn.norm_q, attn.norm_k, freqs_cis)], attn_mask)
    x = _add_normed(x, project(attended, attn.to_out[0])[0], attention_gate, block.attention_norm2)
    silu_input, up = norm_project(x, block.ffn_norm1, ff_scale, None, ff.w1, ff.w3)
    return _add_normed(x, activate_project(ff.w2, silu_input, up), ff_gate, block.ffn_norm2)


FUSIONS = (
    Fusion(
        "ZImageTransformerBlock",
        block_forward,
        replaces=(
            "ZImageTransformerBlock.__init__",
            "ZImageTransformerBlock.forward",
            "ZSingleStreamAttnProcessor.__call__",
            "FeedForward.forward",
            "FeedForward._forward_silu_gating",
            "select_per_token",
        ),
        fingerprints=("68a379bef31f",),
        processors=("ZSingleStreamAttnProcessor",),
    ),
)
