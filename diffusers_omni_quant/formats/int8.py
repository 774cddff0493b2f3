"""Rotated rows in INT8, with a scale each. The rotation is the largest that the width allows."""

from __future__ import annotations

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..kernels.int8_decode import FEW_TOKENS, int8_decode, thin_product
from ..kernels.rotation import group_for
from ..kernels.rows import RowCode
from .eight_bit import EightBit
from .format import Payload

# None is the one that this package gives a width. Files may have the others.
ROTATIONS = (None, 1024, 64, 16, 4, 1)


def rotation_suffix(columns: int, rotation: int) -> str:
    return "" if rotation == group_for(columns) else f"_R{rotation}"


class INT8(EightBit):
    def __init__(self, rotation: int | None) -> None:
        self.name, self._rotation = "INT8" if rotation is None else f"INT8_R{rotation}", rotation

    def row_bytes(self, columns: int) -> int:
        if columns % (self._rotation or 1):
            raise ValueError(f"a rotation of {self._rotation} columns does not divide {columns}")
        return columns

    def own_code(self, columns: int) -> RowCode:
        return RowCode(torch.int8, self._rotation or group_for(columns))

    def _codes_and_scales(self, payload: Payload) -> tuple[torch.Tensor, torch.Tensor]:
        assert payload.scale is not None
        return payload.qweight.view(torch.int8), payload.scale

    def decode(self, payload: Payload, dtype: torch.dtype) -> torch.Tensor:
        return int8_decode(*self._codes_and_scales(payload), self.own_code(payload.qweight.shape[1]).rotation, dtype)

    def decode_obstacle(self, device: torch.device, code: RowCode) -> str | None:
        return int8_decode.obstacle(device) or thin_product.obstacle(device)

    def linear(self, x: torch.Tensor, payload: Payload, bias: torch.Tensor | None) -> torch.Tensor:
        """A modulation layer sees one token a picture. Decoding its weight would move five times the bytes."""
        batch, tokens, columns = x.shape
        # A compiled graph must not depend on a length that it has left open.
        if not (statically_known_true(batch * tokens <= FEW_TOKENS) and x.numel()):
            return super().linear(x, payload, bias)
        rotation = self.own_code(columns).rotation
        out = thin_product(x.reshape(-1, columns), *self._codes_and_scales(payload), bias, rotation)
        return out.view(batch, tokens, -1)


FORMATS = tuple(map(INT8, ROTATIONS))
