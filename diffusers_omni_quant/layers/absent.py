"""Stand-ins for the parts of a text encoder that were not loaded.

A pipeline that reads hidden state 30 still calls the later layers and `lm_head`. Those return a tensor with no
values, so every state keeps its index and the error comes only if the result is used.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import nn

from ..common.private import tree_leaves, tree_map_only


class MissingPartError(RuntimeError):
    """A call needed a part of the model that was not loaded."""


class Unavailable(torch.Tensor):
    """Can be sliced, moved and passed on; any computation raises."""

    message: str
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: type[Unavailable], like: torch.Tensor, device: torch.device, message: str) -> Unavailable:
        tensor = torch.Tensor._make_wrapper_subclass(cls, like.shape, dtype=like.dtype, device=device)
        tensor.message = message
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:  # type: ignore[override]
        kwargs = dict(kwargs or {})
        source = next(x for x in tree_leaves((args, kwargs)) if isinstance(x, cls))
        if not (func.is_view or func is torch.ops.aten._to_copy.default):
            raise MissingPartError(source.message)
        device = kwargs.pop("device", None) or source.device
        shaped = func(torch.empty(source.shape, dtype=source.dtype, device="meta"), *args[1:], **kwargs)
        return tree_map_only(torch.Tensor, lambda like: cls(like, device, source.message), shaped)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Unavailable({self.message!r})"


@torch.compiler.disable
def _unavailable(message: str, hidden_states: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    if isinstance(hidden_states, Unavailable):
        return hidden_states
    return Unavailable(hidden_states, hidden_states.device, message)


class Absent(nn.Module):
    """With `on_text_path`, a call returns an unavailable tensor; otherwise it raises at once."""

    def __init__(self, message: str, on_text_path: bool, dtype: torch.dtype) -> None:
        super().__init__()
        self.message, self.on_text_path = message, on_text_path
        self.dtype = dtype  # Vision-language models cast pixels to it before they call the tower.

    def forward(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        if not self.on_text_path:
            raise MissingPartError(self.message)
        return _unavailable(self.message, *args)


def hollow_out(layer: nn.Module, message: str) -> None:
    """Empty a decoder layer but keep its class, by which transformers finds the hidden states to record."""
    layer._modules.clear()
    layer._parameters.clear()
    layer.forward = functools.partial(_skip_layer, message)


def _skip_layer(message: str, *args: Any, **kwargs: Any) -> torch.Tensor:
    return _unavailable(message, *args, **kwargs)
