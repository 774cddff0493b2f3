"""The product of rotated INT8 rows."""

from __future__ import annotations

import torch

from ..formats import Format
from ..kernels import int8_gemm
from ..kernels.rotation import group_for
from ..kernels.rows import RowCode
from .product import EightBitProduct


class INT8(EightBitProduct):
    name, label, gemm = "int8", "INT8 GEMM", int8_gemm.int8_gemm

    def code(self, format: Format, columns: int) -> RowCode:
        """A weight that is in INT8 already keeps its rotation, so that it is not rounded again."""
        own = format.own_code(columns)
        return own if own.dtype == torch.int8 else RowCode(torch.int8, group_for(columns))

    def obstacle(self, shape: tuple[int, int], device: torch.device) -> str | None:
        if shape[1] >= int8_gemm.MOST_COLUMNS:
            return f"a sum of {shape[1]} INT8 products could overflow"
        return int8_gemm.int8_obstacle(device)


def is_int8_fast(shape: tuple[int, int]) -> bool:
    """Whether this machine's GPU multiplies by such a weight faster in INT8 than in 16 bits."""
    device = torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")
    return INT8().obstacle(shape, device) is None and not int8_gemm.has_slow_int8(device)
