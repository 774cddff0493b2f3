"""`fuse_qkv_projections` for quantized attention, where diffusers would build dense copies of the weights."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from .backlink import Backlink
from .base import WeightProxy

JOINS = {
    "to_qkv": ("to_q", "to_k", "to_v"),
    "to_kv": ("to_k", "to_v"),
    "to_added_qkv": ("add_q_proj", "add_k_proj", "add_v_proj"),
    "to_added_kv": ("add_k_proj", "add_v_proj"),
}


class JoinedLinear(nn.Linear):
    """Holds no weights: q, k and v can differ in format, and adapters on them keep working. It takes adapters too."""

    format = "joined"

    def __init__(self, attention: nn.Module, names: tuple[str, ...]) -> None:
        nn.Module.__init__(self)
        self.owner, self.names = Backlink(attention), names
        self.in_features, self.out_features = self.parts[0].in_features, sum(part.out_features for part in self.parts)
        self.weight_shape = (self.out_features, self.in_features)

    @property
    def parts(self) -> list[Any]:
        return [getattr(self.owner.module, name) for name in self.names]

    @property
    def weight(self) -> torch.Tensor:  # type: ignore[override]
        return self.dense_weight() if torch.compiler.is_compiling() else WeightProxy(self, self.parts[0].weight)

    @property
    def bias(self) -> torch.Tensor | None:  # type: ignore[override]
        return None if self.parts[0].bias is None else torch.cat([part.bias for part in self.parts])

    def dense_weight(self) -> torch.Tensor:
        return torch.cat([part.weight for part in self.parts])

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return torch.cat([part(input) for part in self.parts], -1)

    def make_dense(self) -> None:
        """Become the copy that diffusers would have made, so that an adapter on it can be fused."""
        weight, bias = self.dense_weight(), self.bias
        del self.owner, self.names, self.weight_shape
        self.__class__ = nn.Linear  # type: ignore[assignment]
        self._parameters = {"weight": nn.Parameter(weight), "bias": None if bias is None else nn.Parameter(bias)}


class JoinProjections:
    """Takes the place of one attention module's `fuse_projections`."""

    def __init__(self, attention: nn.Module) -> None:
        self.owner = Backlink(attention)

    def __call__(self, fuse: bool = True) -> None:
        attention = self.owner.module
        if not getattr(attention, "_supports_qkv_fusion", True):
            return
        # Attention classes differ in which joins they use, and an unused one costs nothing.
        for name, names in JOINS.items():
            widths = {getattr(getattr(attention, part, None), "in_features", None) for part in names}
            if len(widths) == 1 and None not in widths and not hasattr(attention, name):
                setattr(attention, name, JoinedLinear(attention, names))
        attention.fused_projections = fuse
