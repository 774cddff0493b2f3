"""The MLP and the norms of Mistral's and Qwen3's decoders. Attention, with its cache, stays transformers' own."""

from __future__ import annotations

from typing import Any

import torch

from ..kernels.norm import norm_modulate
from .guard import Fusion
from .steps import activate_project, project


def mlp_forward(mlp: Any, x: torch.Tensor) -> Any:
    if mlp.config.hidden_act != "silu":
        return f"the activation is {mlp.config.hidden_act}"
    gate, up = project(x, mlp.gate_proj, mlp.up_proj)
    return activate_project(mlp.down_proj, gate, up)


def norm_forward(norm: Any, hidden_states: torch.Tensor) -> Any:
    if norm.weight.dtype != hidden_states.dtype:
        return "the norm's weight has another dtype than its input"
    return norm_modulate(hidden_states, norm.weight, None, None, norm.variance_epsilon, False, False)[0]


FUSIONS = (
    *(Fusion(name, mlp_forward, (f"{name}.forward",), ("9e2b20ad1243",)) for name in ("MistralMLP", "Qwen3MLP")),
    Fusion("MistralRMSNorm", norm_forward, ("MistralRMSNorm.forward",), ("ec7bdf90dce7",)),
)
