"""The product of E4M3 rows, on a GPU's FP8 units."""

from __future__ import annotations

import torch

from ..formats import Format
from ..kernels import fp8_gemm
from ..kernels.rows import E4M3, RowCode
from .product import EightBitProduct


class FP8(EightBitProduct):
    name, label, gemm = "fp8", "FP8 GEMM", fp8_gemm.fp8_gemm

    def code(self, format: Format, columns: int) -> RowCode:
        return E4M3

    def obstacle(self, shape: tuple[int, int], device: torch.device) -> str | None:
        if shape[0] % fp8_gemm.ALIGNMENT or shape[1] % fp8_gemm.ALIGNMENT:
            return f"an FP8 product needs widths that are multiples of {fp8_gemm.ALIGNMENT}"
        return fp8_gemm.fp8_obstacle(device)
