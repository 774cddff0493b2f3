"""The Hadamard rotation that spreads a row's outliers over their neighbours before the row is rounded to INT8.

Each run of `group` columns is multiplied by a Kronecker power of a 4 x 4 matrix that has -1 on its anti-diagonal and 1
elsewhere, over sqrt(group). That is ComfyUI's matrix. It is its own inverse, so rotating both factors of a product
leaves the product as it was.
"""

from __future__ import annotations

import torch

from .runtime import jit, tl

GROUPS = (1024, 256, 64, 16, 4, 1)


def group_for(columns: int) -> int:
    """The rotation that this package gives rows of that width. 1 is none."""
    return 256 if columns % 256 == 0 else 64 if columns % 64 == 0 else 16 if columns % 16 == 0 else 1


def rotated(values: torch.Tensor, group: int) -> torch.Tensor:
    """By sums in the kernel's order. A matrix product would round by the device, the batch and the TF32 setting."""
    if group == 1:
        return values
    shape, stride = values.shape, 1
    values = (values * group**-0.5).reshape(-1, group).t().contiguous()  # So that each sum runs along long rows.
    count = values.shape[1]
    while stride < group:
        a, b, c, d = values.view(group // (4 * stride), 4, stride * count).unbind(1)
        first_sum, first_gap, second_sum, second_gap = a + b, a - b, c + d, c - d
        parts = (first_sum + second_gap, first_sum - second_gap, second_sum + first_gap, second_sum - first_gap)
        values, stride = torch.stack(parts, 1), 4 * stride
    return values.view(group, count).t().contiguous().view(shape)


@jit
def _rotate_digit(values: tl.tensor, STRIDE: tl.constexpr) -> tl.tensor:
    # A flip is free between values that one thread holds, and one shuffle between lanes.
    quads = tl.reshape(values, (values.numel // (4 * STRIDE), 2, 2, STRIDE))
    neighbours = tl.flip(quads, 2)
    return tl.reshape(quads + neighbours + tl.flip(quads - neighbours, 1), values.shape)


@jit
def rotate(values: tl.tensor, GROUP: tl.constexpr) -> tl.tensor:
    """`rotated` for a float32 tile whose elements, in order, are whole groups."""
    if GROUP > 1:
        values *= GROUP**-0.5
        for digit in tl.static_range(5):
            if 4**digit < GROUP:
                values = _rotate_digit(values, 4**digit)
    return values
