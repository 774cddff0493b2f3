"""What the formats with group scales share. Their rows are laid out as `kernels/unpack.py` says. They are only read."""

from __future__ import annotations

import torch

from ..kernels.rows import RowCode
from ..kernels.unpack import Packing, unpack, unpack_operand
from .format import Format, Payload


class Grouped(Format):
    def __init__(self, name: str, packing: Packing, multiple: int) -> None:
        """Widths are multiples of `multiple`, which keeps a row's planes whole and its floats aligned."""
        self.name, self.packing, self.multiple = name, packing, multiple

    def row_bytes(self, columns: int) -> int:
        if columns % self.multiple:
            raise ValueError(f"{self.name} needs a width that is a multiple of {self.multiple}, not {columns}")
        return self.packing.row_bytes(columns)

    def has_scale(self, columns: int, code: RowCode) -> bool:
        return True

    def is_finite(self, payload: Payload) -> torch.Tensor | bool:
        start = self.packing.codes_start(self.packing.columns(payload.qweight.shape[1]))
        table, scales = payload.qweight[:, :start].tensor_split([self.packing.table_bytes], 1)
        if self.packing.scales in ("e4m3", "e8m0"):
            is_sound = ((scales | (128 if self.packing.scales == "e4m3" else 0)) != 255).all()
        else:
            is_sound = _are_finite(scales)
        return super().is_finite(payload) & is_sound & _are_finite(table)

    def decode(self, payload: Payload, dtype: torch.dtype) -> torch.Tensor:
        return unpack(payload.qweight, payload.scale, *self.packing, dtype)

    def decode_obstacle(self, device: torch.device, code: RowCode) -> str | None:
        return unpack.obstacle(device) or unpack_operand.obstacle(device)

    def operand(self, payload: Payload, code: RowCode) -> tuple[torch.Tensor, torch.Tensor]:
        assert payload.scale is not None and code.dtype is not None
        return unpack_operand(payload.qweight, payload.scale, *self.packing, code.dtype, code.rotation)


def _are_finite(data: torch.Tensor) -> torch.Tensor:
    return (data.flatten().clone().view(torch.float32) if data.numel() else data).isfinite().all()
