"""ComfyUI's 3- to 6-bit formats. Each unpacks to rotated INT8, so the INT8 product rounds nothing again."""

from __future__ import annotations

import torch

from ..kernels.rows import RowCode
from ..kernels.unpack import Packing, unpack
from .format import Payload
from .grouped import Grouped
from .int8 import INT8, ROTATIONS


class NarrowINT8(Grouped):
    def __init__(self, name: str, packing: Packing, rotation: int | None) -> None:
        self._wide = INT8(rotation)
        super().__init__(name + self._wide.name.removeprefix("INT8"), packing, 64)

    def row_bytes(self, columns: int) -> int:
        return super().row_bytes(self._wide.row_bytes(columns))

    def own_code(self, columns: int) -> RowCode:
        return self._wide.own_code(columns)

    def _widened(self, payload: Payload) -> Payload:
        return Payload(unpack(payload.qweight, None, *self.packing, torch.int8).view(torch.uint8), payload.scale)

    def decode(self, payload: Payload, dtype: torch.dtype) -> torch.Tensor:
        return self._wide.decode(self._widened(payload), dtype)

    def operand(self, payload: Payload, code: RowCode) -> tuple[torch.Tensor, torch.Tensor]:
        return self._wide.operand(self._widened(payload), code)


_PACKINGS = {"W4A4": Packing(4, "centred")} | {
    f"W{bits}A8{suffix}": Packing(bits, "table" if bits < 5 else "centred", scales)
    for bits in (3, 4, 5, 6)
    for suffix, scales in (("", "e4m3"), ("_F32", "f32"))
}
FORMATS = tuple(NarrowINT8(name, packing, rotation) for name, packing in _PACKINGS.items() for rotation in ROTATIONS)
