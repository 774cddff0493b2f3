"""Weights in GGML block formats, from a file or encoded while loading."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import nn

from .. import ggml
from ..checkpoints.stored import Stored
from ..kernels.rows import row_scales
from ..layers import GGUFEmbedding, GGUFLinear, PackedWeight
from ..patterns import matches_any, user_pattern_matches
from ..plan import LayerPlan
from .backend import map_rows

# The layers to which mixed recipes such as Q4_K_M give more bits. They go by published names, so that the parts
# of a fused qkv get one type and can be exported.
_ROLES = {
    "value": ("to_v", "add_v_proj", "v_proj", "SelfAttention.v", "*_attn.v"),
    "qkv": ("qkv", "to_qkv"),
    "down": ("down_proj", "wo", "w2", "net.2", "ffn.2"),
}


def role_of(name: str) -> str:
    return next((role for role, patterns in _ROLES.items() if matches_any(patterns, name)), "other")


def fitted(wanted: str, columns: int, fp8_matmul: bool = False) -> LayerPlan:
    chosen = ggml.fitting_type(wanted, columns)
    note = "" if chosen == wanted else f"rows of {columns} fit no {wanted} block"
    return LayerPlan(chosen, fp8_matmul and chosen is not None, note)


def encode(weight: Stored, ggml_type: str) -> torch.Tensor:
    return map_rows(weight.unpacked(), lambda rows: [ggml.encode(rows, ggml_type)])[0]


@dataclass(frozen=True)
class GGUFBackend:
    fp8_matmul: bool
    quant_type: str | None = None
    layer_types: Mapping[str, str] = field(default_factory=dict)

    @property
    def forced(self) -> tuple[str, ...]:
        return tuple(self.layer_types)

    def choose(self, name: str, published_name: str, linear: nn.Linear) -> LayerPlan:
        named = (kind for pattern, kind in self.layer_types.items() if user_pattern_matches(pattern, name))
        quant_type = next(named, self.quant_type)
        assert quant_type is not None
        return fitted(ggml.type_for(quant_type, role_of(published_name)), linear.in_features, self.fp8_matmul)

    def build(self, dense: nn.Module, plan: LayerPlan) -> PackedWeight:
        assert plan.format is not None
        if isinstance(dense, nn.Embedding):
            return GGUFEmbedding(dense, plan.format)
        assert isinstance(dense, nn.Linear)
        return GGUFLinear(dense, plan.format, plan.fp8_matmul)

    def payload(self, layer: PackedWeight, weight: Stored) -> dict[str, torch.Tensor]:
        qweight = weight.read() if weight.packed else encode(weight, layer.format)
        if layer.scale is None:
            return {"qweight": qweight}
        packed = Stored(layer.format, weight.shape, lambda start, stop: qweight[start:stop])
        (scales,) = map_rows(packed, lambda rows: [row_scales(ggml.decode(rows, layer.format, torch.float32))])
        return {"qweight": qweight, "scale": scales.flatten().view(torch.int32)}
