"""Adds a matrix product to a tensor without copying that tensor."""

from __future__ import annotations

import torch


@torch.library.custom_op("omni_quant::add_product_", mutates_args=("total",))
def _add_product_(total: torch.Tensor, left: torch.Tensor, right: torch.Tensor, factor: float) -> None:
    total.addmm_(left, right, alpha=factor)


def add_product(total: torch.Tensor, left: torch.Tensor, right: torch.Tensor, factor: float) -> torch.Tensor:
    """`total + factor * left @ right`, written over `total` unless gradients are on."""
    if torch.is_grad_enabled():
        return torch.addmm(total, left, right, alpha=factor)
    if not torch.compiler.is_compiling():
        return total.addmm_(left, right, alpha=factor)
    # Inductor gives `addmm_` a new buffer and a copy to fill it, but lets a custom op write in place.
    _add_product_(total, left, right, factor)
    return total
