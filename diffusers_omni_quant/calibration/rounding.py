"""Rounds one weight with the moments of its inputs, and never worse than without them."""

from __future__ import annotations

import torch

from .. import ggml
from .moments import Moments

# Shares of each diagonal entry, and of their mean, that are added to it. They allow for prompts unlike the sample's.
_OWN_DAMPING, _SHARED_DAMPING = 0.2, 0.05
_FEWEST_TOKENS = 32
_ROWS_AT_ONCE = 4096


def _damped(total: torch.Tensor, tokens: int) -> torch.Tensor:
    """Also allows for chance in the sample, by the shrinkage of Ledoit and Wolf (2004) for vectors of length 1.

    A few tokens suffice for inputs that span few directions, as a modulation layer's do. Otherwise they count little.
    """
    diagonal, result, energy = total.diagonal(), total.clone(), (torch.linalg.norm(total) / total.trace()).square()
    chance = (1 - energy).clamp_min(0) / tokens
    structure = (energy - 1 / len(total) - chance).maximum(chance / 100 + torch.finfo(total.dtype).tiny)
    result.diagonal().add_(diagonal * _OWN_DAMPING + diagonal.mean() * (_SHARED_DAMPING + chance / structure))
    return result


def weight_errors(weight: torch.Tensor, packed: torch.Tensor, ggml_type: str) -> torch.Tensor:
    return ggml.decode(packed, ggml_type, torch.float32).sub_(weight)


def output_errors(weight: torch.Tensor, packed: torch.Tensor, ggml_type: str, total: torch.Tensor) -> torch.Tensor:
    """Each row's squared error on the inputs whose moments are `total`."""
    pairs = zip(weight.split(_ROWS_AT_ONCE), packed.split(_ROWS_AT_ONCE), strict=True)
    return torch.cat([((errors := weight_errors(*pair, ggml_type)) @ total * errors).sum(1) for pair in pairs])


def calibrated(weight: torch.Tensor, ggml_type: str, moments: Moments) -> tuple[torch.Tensor, str]:
    """The packed rows, and a note if they are plainly rounded."""
    plain, total = ggml.encode(weight, ggml_type), moments.total.to(weight.device)
    if moments.tokens < _FEWEST_TOKENS:
        return plain, f"plain rounding: calibration gave it {'too little' if moments.tokens else 'no'} input"
    try:
        feedback = ggml.Feedback(_damped(total, moments.tokens))
    except torch.linalg.LinAlgError:
        return plain, "plain rounding: its inputs were all zero, or not finite"
    packed = ggml.encode(weight, ggml_type, feedback)
    is_better = output_errors(weight, packed, ggml_type, total) < output_errors(weight, plain, ggml_type, total)
    return torch.where(is_better[:, None], packed, plain), ""
