"""The product in the model's dtype: activations stay as they are. It runs everywhere."""

from __future__ import annotations

import torch

from ..formats import Format
from ..kernels.rows import UNQUANTIZED, RowCode
from .product import Product


class Dense(Product):
    name, label = "dense", "dense GEMM"

    def code(self, format: Format, columns: int) -> RowCode:
        return UNQUANTIZED

    def obstacle(self, shape: tuple[int, int], device: torch.device) -> str | None:
        return None
