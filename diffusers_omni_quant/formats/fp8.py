"""E4M3 with a scale per row."""

from __future__ import annotations

import torch

from ..kernels.fp8_decode import fp8_decode
from ..kernels.rows import E4M3, RowCode
from .eight_bit import EightBit
from .format import Payload


class FP8(EightBit):
    name = "FP8"

    def own_code(self, columns: int) -> RowCode:
        return E4M3

    def decode(self, payload: Payload, dtype: torch.dtype) -> torch.Tensor:
        assert payload.scale is not None
        return fp8_decode(payload.qweight, payload.scale, dtype)

    def decode_obstacle(self, device: torch.device, code: RowCode) -> str | None:
        return fp8_decode.obstacle(device)


FORMATS = (FP8(),)
