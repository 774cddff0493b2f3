"""A product is how a layer multiplies. It takes its operand from a weight of any format."""

from __future__ import annotations

from typing import NamedTuple

import torch

from ..formats import Format, Payload
from ..kernels.activate import quantize_tokens, quantize_with_carrier
from ..kernels.rows import UNQUANTIZED, RowCode
from ..kernels.runtime import Operation


class Activations:
    """The [batch, tokens, width] input of one or more projections. Those that take one code share its rounding."""

    def __init__(
        self,
        values: torch.Tensor,
        scales: torch.Tensor | None = None,
        code: RowCode = UNQUANTIZED,
        dtype: torch.dtype | None = None,
        carrier: torch.Tensor | None = None,
    ) -> None:
        """Values that are in a code already are given only to products that take that code.

        `carrier` takes the gradient of the rounded values, if they need one.
        """
        self.values, self.dtype, self.carrier = values, dtype or values.dtype, carrier
        self._code, self._rounded = code, (values, scales)

    def in_code(self, code: RowCode) -> tuple[torch.Tensor, torch.Tensor]:
        if code != self._code and self.values.requires_grad and torch.is_grad_enabled():
            rounded, row_scales, self.carrier = quantize_with_carrier(self.values, *code)
            self._code, self._rounded = code, (rounded, row_scales)
        elif code != self._code:
            self._code, self._rounded = code, quantize_tokens(self.values, *code)
        values, scales = self._rounded
        assert scales is not None
        return values, scales


class Update(NamedTuple):
    """`hidden @ up.T`, which a product adds to its result."""

    hidden: torch.Tensor
    up: torch.Tensor


class Product:
    name: str
    label: str
    """For `report()`."""

    def code(self, format: Format, columns: int) -> RowCode:
        """The code in which it takes the rows of the input and of the weight."""
        raise NotImplementedError

    def obstacle(self, shape: tuple[int, int], device: torch.device) -> str | None:
        """Why the dense product has to stand in for a weight of `shape` on `device`, or None."""
        raise NotImplementedError


class EightBitProduct(Product):
    gemm: Operation

    def matmul(
        self,
        x: Activations,
        format: Format,
        weight: Payload,
        code: RowCode,
        bias: torch.Tensor | None,
        update: Update | None,
    ) -> torch.Tensor:
        return self.gemm(*x.in_code(code), *format.operand(weight, code), bias, x.dtype, *update or ())
