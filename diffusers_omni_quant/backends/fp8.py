"""E4M3 weights with a scale per output row."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import nn

from ..checkpoints.stored import FP8, Stored
from ..kernels.rows import finish_rows
from ..layers import FP8Linear, PackedWeight
from ..plan import LayerPlan
from .backend import map_rows


def quantize_weight(rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Bytes and scales. In torch, so that every machine makes the same ones and a load waits for no compiler."""
    values, scales = finish_rows(rows.float(), rows.dtype, quantize=True)
    return values.view(torch.uint8), scales.flatten()


@dataclass(frozen=True)
class FP8Backend:
    fp8_matmul: bool
    forced: tuple[str, ...] = ()

    def choose(self, name: str, published_name: str, linear: nn.Linear) -> LayerPlan:
        return LayerPlan(FP8, self.fp8_matmul)

    def build(self, dense: nn.Module, plan: LayerPlan) -> PackedWeight:
        assert isinstance(dense, nn.Linear)
        return FP8Linear(dense, plan.fp8_matmul)

    def payload(self, layer: PackedWeight, weight: Stored) -> dict[str, torch.Tensor]:
        if weight.read_scales is None:
            qweight, scales = map_rows(weight, quantize_weight)
        else:
            qweight, scales = weight.read(), weight.read_scales(0, weight.rows)
        if not bool(scales.isfinite().all()):
            raise ValueError("it has values that are not finite")
        return {"qweight": qweight, "scale": scales.view(torch.int32)}
