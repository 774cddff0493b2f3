"""A linear layer with E4M3 weights and a scale per output row."""

from __future__ import annotations

import torch
from torch import nn

from ..kernels.fp8_decode import fp8_decode
from .linear import QuantizedLinear

FP8 = "FP8"


class FP8Linear(QuantizedLinear):
    def __init__(self, dense: nn.Linear, fp8_matmul: bool) -> None:
        super().__init__(dense, FP8, dense.in_features, scaled=True, fp8_matmul=fp8_matmul)

    def decode(self, qweight: torch.Tensor, scale: torch.Tensor | None, dtype: torch.dtype) -> torch.Tensor:
        assert scale is not None
        return fp8_decode(qweight, scale.view(torch.float32), dtype)

    def decode_obstacle(self, device: torch.device) -> str | None:
        return fp8_decode.obstacle(device)

    def fp8_weight(self) -> torch.Tensor:
        return self._parameters["qweight"]  # type: ignore[return-value]
