"""The gradient of an 8-bit product's input, by a product in INT8 that is rotated along the outputs."""

from __future__ import annotations

import torch

from ..formats import Format, Payload
from ..kernels.activate import activate, rotate_tokens
from ..kernels.fp8_decode import fp8_decode
from ..kernels.int8_decode import int8_decode
from ..kernels.rotation import group_for
from ..kernels.rows import RowCode
from ..kernels.scaled_gemm import add_update
from ..kernels.transposing import transposed_operand
from .int8 import INT8
from .product import Update

_INT8 = INT8()


def input_gradient(
    gradient: torch.Tensor, format: Format, weight: Payload, code: RowCode, update: Update | None = None
) -> torch.Tensor:
    """`gradient @ weight`, rotated as the input's rows are in `code`, plus the update."""
    assert code.dtype is not None
    codes, scales = format.operand(weight, code)
    codes, (hidden, up) = codes.view(code.dtype), update or (None, None)
    if _INT8.obstacle((codes.shape[1], codes.shape[0]), gradient.device):
        return add_update(gradient @ decoded(codes, scales, RowCode(code.dtype), gradient.dtype), hidden, up)
    rotation = group_for(len(codes))
    # An output with small weights often has a large gradient. With the scales on this side, the two cancel.
    rows = activate.run(gradient, scales.view(1, 1, -1), None, "identity", torch.int8, rotation)
    return _INT8.gemm(*rows, *transposed_operand.run(codes, rotation), None, gradient.dtype, hidden, up)


def decoded(codes: torch.Tensor, scales: torch.Tensor, code: RowCode, dtype: torch.dtype) -> torch.Tensor:
    """Rounded rows as a matrix of floats, with their rotation undone."""
    codes, scales = codes.flatten(0, -2), scales.view(-1)
    if code.dtype == torch.int8:
        return int8_decode.run(codes, scales, code.rotation, dtype)
    return fp8_decode.run(codes.view(torch.uint8), scales, dtype)


def as_update(hidden_gradient: torch.Tensor, down: torch.Tensor, code: RowCode) -> Update:
    """An adapter's share of the input's gradient."""
    columns = rotate_tokens(down[None], code.rotation)[0].t()
    return Update(hidden_gradient, columns.to(hidden_gradient.dtype, memory_format=torch.contiguous_format))
