"""What the formats share whose bytes are a product's operand."""

from __future__ import annotations

import torch

from ..kernels.rows import RowCode
from ..kernels.weight_rounding import round_weight
from .format import Format, Payload


class EightBit(Format):
    def row_bytes(self, columns: int) -> int:
        return columns

    def encode(self, rows: torch.Tensor) -> Payload:
        dtype, rotation = self.own_code(rows.shape[1])
        assert dtype is not None
        return Payload(*round_weight(rows, dtype, rotation))

    def is_operand(self, columns: int, code: RowCode) -> bool:
        return code == self.own_code(columns)

    def operand(self, payload: Payload, code: RowCode) -> tuple[torch.Tensor, torch.Tensor]:
        if code != self.own_code(payload.qweight.shape[1]):
            return super().operand(payload, code)
        assert payload.scale is not None
        return payload.qweight, payload.scale
