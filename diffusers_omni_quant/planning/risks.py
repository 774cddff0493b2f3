"""What a user should hear of at load, because the model will be larger or worse than its config suggests."""

from __future__ import annotations

import math
import warnings

import torch
from torch import nn

from .blueprint import Blueprint
from .patterns import abridged

_LARGE_SHARE = 0.25


def other_weights(model: nn.Module) -> dict[str, nn.Parameter]:
    """Matrices and kernels that belong to no linear layer or token table, and so are never packed."""
    return {
        f"{path}.{name}".lstrip("."): parameter
        for path, module in model.named_modules()
        if not isinstance(module, nn.Linear | nn.Embedding)
        for name, parameter in module.named_parameters(recurse=False)
        if parameter.ndim > 1
    }


def warn_of_risks(blueprint: Blueprint) -> None:
    others = {name: parameter.numel() for name, parameter in other_weights(blueprint.model).items()}
    share = sum(others.values()) / sum(map(math.prod, blueprint.shapes.values()))
    if share >= _LARGE_SHARE:
        largest = abridged(name for name, size in others.items() if size == max(others.values()))
        warnings.warn(
            f"{share:.0%} of {blueprint.name} is in tensors that are no linear layers, and stays unquantized. "
            f"The largest are {largest}; report() lists them.",
            stacklevel=2,
        )
    if blueprint.dtype == torch.float16 and blueprint.family.overflows_float16:
        warnings.warn(
            f"{blueprint.family.name} is known to overflow in float16, quantized or not, which gives black pictures. "
            "Load it with dtype=torch.bfloat16.",
            stacklevel=2,
        )
