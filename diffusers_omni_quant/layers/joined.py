"""`fuse_qkv_projections` for quantized attention, where diffusers would build dense copies of the weights."""

from __future__ import annotations

import torch
from torch import nn

from .backlink import Backlink

_JOINS = {
    "to_qkv": ("to_q", "to_k", "to_v"),
    "to_kv": ("to_k", "to_v"),
    "to_added_qkv": ("add_q_proj", "add_k_proj", "add_v_proj"),
    "to_added_kv": ("add_k_proj", "add_v_proj"),
}


class JoinedLinear(nn.Module):
    """Holds no weights: q, k and v can differ in format, and adapters on them keep working."""

    def __init__(self, attention: nn.Module, parts: tuple[str, ...]) -> None:
        super().__init__()
        self.owner, self.parts = Backlink(attention), parts

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return torch.cat([getattr(self.owner.module, part)(input) for part in self.parts], -1)


class JoinProjections:
    """Takes the place of one attention module's `fuse_projections`."""

    def __init__(self, attention: nn.Module) -> None:
        self.owner = Backlink(attention)

    def __call__(self, fuse: bool = True) -> None:
        attention = self.owner.module
        if not getattr(attention, "_supports_qkv_fusion", True):
            return
        # Attention classes differ in which joins they use, and an unused one costs nothing.
        for name, parts in _JOINS.items():
            if all(getattr(attention, part, None) is not None for part in parts):
                setattr(attention, name, JoinedLinear(attention, parts))
        attention.fused_projections = fuse
