"""What the kernels' backward passes share. Each of those stands beside its forward.

Rounding passes a gradient straight through. Rounded rows cannot have one themselves, so a kernel that rounds returns
a third tensor, their carrier, which has their shape and no memory. Its gradient is rotated as the rows are.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional


class NoGradientError(NotImplementedError):
    """A kernel is asked for a gradient that its backward does not give."""


def require_frozen(what: str, *tensors: torch.Tensor | None) -> None:
    if any(tensor is not None and tensor.requires_grad for tensor in tensors):
        raise NoGradientError(f"{what} needs a gradient")


def carrier(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return torch.empty_strided(shape, (0,) * len(shape), dtype=dtype, device=device)


def with_carrier(ctx: Any, values: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype) -> tuple[torch.Tensor, ...]:
    """The outputs of a `Function` that makes rows. Its backward finds their gradient with `of_rows`."""
    ctx.set_materialize_grads(False)
    if not scales.numel():
        ctx.mark_non_differentiable(scales)
        return values, scales
    ctx.mark_non_differentiable(values, scales)
    return values, scales, carrier(values.shape, dtype, values.device)


def of_rows(gradients: tuple[Any, ...]) -> Any:
    return gradients[0] if len(gradients) == 2 else gradients[2]


def first_order(backward: Callable[..., tuple[Any, ...]]) -> Any:
    """For a `Function`'s backward. torch's `once_differentiable` would let a gradient penalty pass as a constant."""

    @functools.wraps(backward)
    def checked(ctx: Any, *gradients: torch.Tensor | None) -> tuple[Any, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "Fused blocks and 8-bit products have no second derivative. For create_graph=True, load with "
                "fused=False and activation_scheme='none', or for GGUF with fused=False and compute='exact'."
            )
        found = backward(ctx, *gradients) if any(each is not None for each in gradients) else ()
        return *found, *(None,) * (len(ctx.needs_input_grad) - len(found))

    return staticmethod(checked)


def pull_back(function: Callable[..., torch.Tensor], gradient: torch.Tensor, *inputs: torch.Tensor) -> list[Any]:
    """A backward's torch reference: autograd, in float32, through the forward's."""
    with torch.enable_grad():
        leaves = [each.detach().float().requires_grad_() for each in inputs]
        found = torch.autograd.grad(function(*leaves), leaves, gradient.float())
    return [each.to(like.dtype).contiguous() for each, like in zip(found, inputs, strict=True)]


def by_table_row(by_token: torch.Tensor, shape: torch.Size, index: torch.Tensor | None) -> torch.Tensor:
    """A modulation's gradient, from each token's share."""
    if index is not None:  # As a product, since `index_add` sums in another order each time.
        by_token = functional.one_hot(index.long(), shape[1]).t().to(by_token.dtype) @ by_token
    return by_token.sum_to_size(shape)
