"""A format is how a weight is stored. How it is multiplied is a `Product`'s concern, and any pair works."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch.nn import functional

from ..kernels.activate import quantize_tokens
from ..kernels.rows import UNQUANTIZED, RowCode


class Payload(NamedTuple):
    """A packed matrix. Both tensors are addressed by row, so rows can be split, reordered and joined as they are."""

    qweight: torch.Tensor
    """uint8 `[rows, row_bytes]`."""
    scale: torch.Tensor | None = None
    """float32 `[rows]`: the format's own scale for each row, or else that of the 8-bit operand that it decodes to."""


class Format:
    name: str
    scales_input = False
    """Whether the layer has a factor for each column of its input, which the payload does not include."""

    def row_bytes(self, columns: int) -> int:
        """Raises ValueError for a width that the format cannot hold."""
        raise NotImplementedError

    def own_code(self, columns: int) -> RowCode:
        """The code that the rows are stored in, with a scale each. A product that takes it rounds nothing again."""
        return UNQUANTIZED

    def has_scale(self, columns: int, code: RowCode) -> bool:
        """Whether the payload has a scale, in a layer whose product takes `code`."""
        return self.own_code(columns) != UNQUANTIZED

    def encode(self, rows: torch.Tensor) -> Payload:
        """In one step, and with no wait for a GPU. Rows that are not finite give a payload that `is_finite` refuses."""
        raise NotImplementedError

    def operand_scale(self, qweight: torch.Tensor, code: RowCode) -> torch.Tensor:
        """The payload's scale, where `has_scale` asks for one that neither a file nor `encode` gives."""
        raise NotImplementedError

    def is_finite(self, payload: Payload) -> torch.Tensor | bool:
        """As a tensor, so that the caller chooses when to wait for a GPU."""
        return payload.scale is None or payload.scale.isfinite().all()

    def decode(self, payload: Payload, dtype: torch.dtype) -> torch.Tensor:
        raise NotImplementedError

    def decode_obstacle(self, device: torch.device, code: RowCode) -> str | None:
        """Why torch, and not a Triton kernel, decodes this format on `device` for a product that takes `code`."""
        raise NotImplementedError

    def is_operand(self, columns: int, code: RowCode) -> bool:
        """Whether a product that takes `code` reads the bytes as they are."""
        return False

    def operand(self, payload: Payload, code: RowCode) -> tuple[torch.Tensor, torch.Tensor]:
        """The bytes of the rows in `code`, and their scales. A format with a shorter way overrides this."""
        values, scales = quantize_tokens(self.decode(payload, torch.bfloat16)[None], *code)
        return values[0], scales.view(-1)

    def linear(self, x: torch.Tensor, payload: Payload, bias: torch.Tensor | None) -> torch.Tensor:
        """The product with activations that stay unquantized."""
        return functional.linear(x, self.decode(payload, x.dtype), bias)
