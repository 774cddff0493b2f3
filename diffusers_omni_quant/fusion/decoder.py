"""The decoder layer of Mistral and Qwen3. Attention and its cache go through transformers' own interfaces."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ..common.private import private
from ..kernels.gradients import require_frozen
from ..kernels.rope import norm_rope
from .guard import Fusion
from .steps import RMSNorm, activate_project, head_size_obstacle, norm_project, project

_SILU = (torch.nn.SiLU, private("transformers.activations", "SiLUActivation", "fused decoder layers"))
_ATTENTIONS = private("transformers.modeling_utils", "ALL_ATTENTION_FUNCTIONS", "fused decoder layers")


def _norm_project(x: torch.Tensor, norm: Any, *layers: torch.nn.Module) -> Sequence[torch.Tensor]:
    return norm_project(x, RMSNorm(norm.weight, norm.variance_epsilon), None, None, *layers)


def _obstacle(attn: Any, activation: torch.nn.Module, implementation: str | None, kwargs: dict[str, Any]) -> str | None:
    if _ATTENTIONS is None:
        return "this transformers has no table of attention functions"
    if type(activation) not in _SILU:
        return f"the activation is {type(activation).__name__}"
    if implementation in (None, "eager") or kwargs.get("output_attentions", attn.config.output_attentions):
        return "eager attention, or attention weights are asked for"
    if attn.training and attn.attention_dropout:
        return "dropout is on"
    return head_size_obstacle(attn.head_dim)


def layer_forward(
    layer: Any,
    hidden_states: torch.Tensor,
    attention_mask: torch.Tensor | None = None,
    position_ids: torch.Tensor | None = None,
    cache: Any = None,
    use_cache: bool | None = False,
    position_embeddings: tuple[torch.Tensor, torch.Tensor] | None = None,
    past_key_values: Any = None,
    **kwargs: Any,
) -> Any:
    """`past_key_values` is the name of `cache` before transformers 5.24."""
    x, attn, mlp = hidden_states, layer.self_attn, layer.mlp
    implementation = private(attn.config, "_attn_implementation", "fused text encoders")
    obstacle = _obstacle(attn, mlp.act_fn, implementation, kwargs)
    if obstacle or position_embeddings is None:
        return obstacle or "no rotary embedding"
    if torch.is_grad_enabled():  # Now, since the stock forward could not follow once the cache has been written to.
        require_frozen("a norm's weight", layer.post_attention_layernorm.weight)
    kwargs |= {"position_ids": position_ids, "use_cache": use_cache}

    query, key, value = _norm_project(x, layer.input_layernorm, attn.q_proj, attn.k_proj, attn.v_proj)
    cos, sin = position_embeddings
    if "q_norm" in attn._modules:  # Qwen3
        weights, eps, window = (
            ([attn.q_norm.weight], [attn.k_norm.weight]),
            attn.q_norm.variance_epsilon,
            attn.sliding_window,
        )
    else:
        weights, eps, window = ([], []), 0.0, attn.config.sliding_window
    query, key = norm_rope(query, [query], [key], [], *weights, [cos], [sin], eps, halves=True)
    query, key, value = query.transpose(1, 2), key.transpose(1, 2), value.view(key.shape).transpose(1, 2)
    if cache is not None:
        key, value = cache.update(key, value, attn.layer_idx, kwargs=kwargs)
    elif past_key_values is not None:
        key, value = past_key_values.update(key, value, attn.layer_idx)
    attended, _ = _ATTENTIONS[implementation](
        attn, query, key, value, attention_mask, dropout=0.0, scaling=attn.scaling, sliding_window=window, **kwargs
    )
    x = x + project(attended.reshape(*x.shape[:2], -1), attn.o_proj)[0]

    gate, up = _norm_project(x, layer.post_attention_layernorm, mlp.gate_proj, mlp.up_proj)
    return x + activate_project(mlp.down_proj, gate, up)


def _fusion(family: str, *fingerprints: str) -> Fusion:
    forwards = [f"{family}{part}.forward" for part in ("DecoderLayer", "Attention", "MLP", "RMSNorm")]
    return Fusion(
        f"{family}DecoderLayer", layer_forward, (*forwards, "apply_rotary_pos_emb", "rotate_half"), fingerprints
    )


FUSIONS = (_fusion("Mistral", "d2aa0649f322", "31508d51ffa3"), _fusion("Qwen3", "ac563dfc3a10", "1e52de3c64c2"))
