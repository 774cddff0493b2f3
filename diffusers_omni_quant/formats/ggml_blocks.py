"""GGML's block types. Each decodes straight to an 8-bit operand, given the scale of the operand's rows."""

from __future__ import annotations

import torch

from .. import ggml
from ..kernels.rows import UNQUANTIZED, RowCode
from ..kernels.weight_rounding import weight_scales
from .format import Format, Payload


class Blocks(Format):
    def __init__(self, name: str) -> None:
        self.name = name

    def row_bytes(self, columns: int) -> int:
        return ggml.row_bytes(self.name, columns)

    def has_scale(self, columns: int, code: RowCode) -> bool:
        return code != UNQUANTIZED

    def encode(self, rows: torch.Tensor) -> Payload:
        return Payload(ggml.encode(rows, self.name, wait=False, chunk=rows.numel()))

    def operand_scale(self, qweight: torch.Tensor, code: RowCode) -> torch.Tensor:
        assert code.dtype is not None
        return weight_scales(ggml.decode(qweight, self.name, torch.float32), code.dtype, code.rotation)

    def is_finite(self, payload: Payload) -> torch.Tensor | bool:
        return super().is_finite(payload) & ggml.has_finite_scales(payload.qweight, self.name)

    def decode(self, payload: Payload, dtype: torch.dtype) -> torch.Tensor:
        return ggml.decode(payload.qweight, self.name, dtype)

    def decode_obstacle(self, device: torch.device, code: RowCode) -> str | None:
        return ggml.decode_obstacle(self.name, device, to_operand=code != UNQUANTIZED)

    def operand(self, payload: Payload, code: RowCode) -> tuple[torch.Tensor, torch.Tensor]:
        assert code.dtype is not None and payload.scale is not None
        return ggml.decode_to_operand(
            payload.qweight, self.name, payload.scale, code.dtype, code.rotation
        ), payload.scale


FORMATS = tuple(Blocks(name) for name in ggml.FORMATS)
