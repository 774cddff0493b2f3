"""Adapters beside a packed weight, which is never changed for them.

With an 8-bit product, an adapter's down projection is one more such product, of the same rounded input. Its rows have
scales of their own, so a weak adapter is as precise as a strong one. The up projection joins the layer's own product.

Nothing is kept between calls. Hot swaps and optimizers write to an adapter in ways that no cache could notice, and
rounding a few rows takes microseconds.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.nn import functional

from ..kernels.accumulate import add_product
from ..kernels.activate import quantize_tokens
from ..kernels.rows import RowCode
from .product import Activations, EightBitProduct, Update


class LowRank(NamedTuple):
    """The weight change `scaling * up @ down`. The scaling may be a tensor, so that a new value compiles nothing."""

    down: torch.Tensor
    up: torch.Tensor
    scaling: float = 1.0


def add_low_rank(out: torch.Tensor, x: torch.Tensor, terms: Sequence[LowRank]) -> torch.Tensor:
    """Add the terms' effect on an unrounded `x` to a fresh `out`, inside the second product where gradients allow."""
    for down, up, scaling in terms:
        hidden = functional.linear(x, down.to(x.device, x.dtype)).flatten(0, -2)
        if isinstance(scaling, torch.Tensor):
            hidden, scaling = hidden * scaling.to(hidden), 1.0
        rows, up = out.view(-1, out.shape[-1]), up.to(x.device, x.dtype).t()
        out = add_product(rows, hidden, up, scaling).view(out.shape)
    return out


def joined(tensors: list[torch.Tensor], dim: int) -> torch.Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors, dim)


def _scale_rows(scales: torch.Tensor, terms: Sequence[LowRank]) -> None:
    factors = [term.scaling for term in terms]
    if not torch.compiler.is_compiling() and len(set(factors)) == 1 and not isinstance(factors[0], torch.Tensor):
        if factors[0] != 1:  # The usual cases, in one launch or none.
            scales.mul_(factors[0])
        return
    for part, factor in zip(scales.split([term.down.shape[0] for term in terms], 1), factors, strict=True):
        part.mul_(factor.to(part.device) if isinstance(factor, torch.Tensor) else factor)


def project_down(
    product: EightBitProduct, x: Activations, code: RowCode, terms_by_layer: Sequence[Sequence[LowRank]]
) -> list[Update | None]:
    """What each of several layers has to add for its terms, from one pass over their input."""
    terms, device = [term for terms in terms_by_layer for term in terms], x.values.device
    downs, scales = quantize_tokens(joined([term.down.to(device) for term in terms], 0)[None], *code)
    _scale_rows(scales, terms)
    hidden = product.gemm(*x.in_code(code), downs[0], scales, None, x.dtype)
    ups = [joined([term.up.to(device, x.dtype) for term in terms], 1) if terms else None for terms in terms_by_layer]
    parts = hidden.split_with_sizes([0 if up is None else up.shape[1] for up in ups], -1) if len(ups) > 1 else [hidden]
    return [None if up is None else Update(part, up) for part, up in zip(parts, ups, strict=True)]
