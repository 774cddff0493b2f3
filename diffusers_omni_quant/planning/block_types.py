"""The GGML block type that a type or recipe gives a layer."""

from __future__ import annotations

from .. import ggml
from .patterns import matches_any

# The layers to which mixed recipes such as Q4_K_M give more bits. They go by published names, so that the parts
# of a fused qkv get one type and can be exported.
_ROLES = {
    "value": ("to_v", "add_v_proj", "v_proj", "SelfAttention.v", "*_attn.v", "attn.wv"),
    "qkv": ("qkv", "to_qkv", "qkv_proj"),
    "down": ("down_proj", "DenseReluDense.wo", "w2", "net.2", "ffn.2", "^blocks.*.mlp.fc2"),
}


def block_type(quant_type: str, published_name: str, columns: int) -> tuple[str | None, str]:
    """The type, or None if no block divides the rows, with a note if it is not the one that was asked for."""
    role = next((role for role, patterns in _ROLES.items() if matches_any(patterns, published_name)), "other")
    wanted = ggml.type_for(quant_type, role)
    chosen = ggml.fitting_type(wanted, columns)
    return chosen, "" if chosen == wanted else f"rows of {columns} fit no {wanted} block"
