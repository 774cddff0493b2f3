"""A linear layer whose weight stays in a GGML block format, and is decoded for each call."""

from __future__ import annotations

import torch
from torch import nn

from .. import ggml
from .base import PackedWeight
from .linear import QuantizedLinear


class BlockWeight(PackedWeight):
    def decode(self, qweight: torch.Tensor, scale: torch.Tensor | None, dtype: torch.dtype) -> torch.Tensor:
        return ggml.decode(qweight, self.format, dtype)

    def decode_obstacle(self, device: torch.device) -> str | None:
        return ggml.decode_obstacle(self.format, device)


class GGUFLinear(BlockWeight, QuantizedLinear):  # type: ignore[override]
    """With `fp8_matmul`, `scale` holds each row's peak over 448, so that blocks decode straight to E4M3."""

    def __init__(self, dense: nn.Linear, ggml_type: str, fp8_matmul: bool) -> None:
        packed_width = ggml.row_bytes(ggml_type, dense.in_features)
        super().__init__(dense, ggml_type, packed_width, scaled=fp8_matmul, fp8_matmul=fp8_matmul)

    def decode_obstacle(self, device: torch.device) -> str | None:
        return ggml.decode_obstacle(self.format, device, to_fp8=self.runs_fp8(device))

    def fp8_weight(self) -> torch.Tensor:
        assert self.scale is not None
        return ggml.decode_to_fp8(self.qweight, self.format, self.scale.view(torch.float32))
