"""The decoder layer of Mistral and Qwen3. Attention and its cache go through transformers' own interfaces."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from transformers.activations import SiLUActivation
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ..kernels import joint_gemm
from ..kernels.activate import activate, quantize_tokens
from ..kernels.rope import norm_rope
from ..layers.linear import joint_product
from .guard import Fusion
from .projection import Projection
from .steps import activate_project, head_size_obstacle, norm_project, project


class _RMSNorm(NamedTuple):
    weight: torch.Tensor
    eps: float


def _norm_project(x: torch.Tensor, norm: Any, *layers: torch.nn.Module) -> Sequence[torch.Tensor]:
    return norm_project(x, _RMSNorm(norm.weight, norm.variance_epsilon), None, None, *layers)


def _project_out(layer: torch.nn.Module, x: torch.Tensor, up: torch.Tensor | None = None) -> torch.Tensor:
    """`layer(x)`, or `layer(silu(x) * up)`. An encoder waits for the host, so even a lone product avoids cuBLAS."""
    if joint_gemm.suits(x, 1, x.dtype) and (projection := Projection(layer, x.device)).takes_fp8:
        values, scales = quantize_tokens(x) if up is None else activate(x, up, None, False, True)
        return joint_product([projection.layer], values, scales)[0]
    return project(x, layer)[0] if up is None else activate_project(layer, x, up)


def _obstacle(attn: Any, activation: torch.nn.Module, implementation: str | None, kwargs: dict[str, Any]) -> str | None:
    if type(activation) not in (SiLUActivation, torch.nn.SiLU):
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
    implementation = attn.config._attn_implementation
    obstacle = _obstacle(attn, mlp.act_fn, implementation, kwargs)
    if obstacle or position_embeddings is None:
        return obstacle or "no rotary embedding"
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
    attended, _ = ALL_ATTENTION_FUNCTIONS[implementation](
        attn, query, key, value, attention_mask, dropout=0.0, scaling=attn.scaling, sliding_window=window, **kwargs
    )
    x = x + _project_out(attn.o_proj, attended.reshape(*x.shape[:2], -1))

    gate, up = _norm_project(x, layer.post_attention_layernorm, mlp.gate_proj, mlp.up_proj)
    return x + _project_out(mlp.down_proj, gate, up)


def _fusion(family: str, *fingerprints: str) -> Fusion:
    forwards = [f"{family}{part}.forward" for part in ("DecoderLayer", "Attention", "MLP", "RMSNorm")]
    return Fusion(
        f"{family}DecoderLayer", layer_forward, (*forwards, "apply_rotary_pos_emb", "rotate_half"), fingerprints
    )


FUSIONS = (_fusion("Mistral", "d2aa0649f322", "31508d51ffa3"), _fusion("Qwen3", "ac563dfc3a10", "1e52de3c64c2"))
