"""Methods of the libraries that read a model's parameters as if they were dense, or move them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import nn

from ..fusion import drop_graphs
from ..layers import packed_layers
from ..layers.base import dense_state_dicts
from .models import drop_from_config


def num_parameters(
    original: Callable[..., int], model: Any, only_trainable: bool = False, exclude_embeddings: bool = False
) -> int:
    """The dense model's count. The libraries count packed bytes, and know a token table by the name `weight`."""
    count = original(model, only_trainable, exclude_embeddings)
    layers = () if only_trainable else reversed(packed_layers(model).values())
    for layer in {id(layer.qweight): layer for layer in layers}.values():  # Of tied layers, the first.
        is_left_out = exclude_embeddings and isinstance(layer, nn.Embedding)
        count += (0 if is_left_out else layer.weight.numel()) - layer.qweight.numel()
    return count


def without_graphs(original: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """For `.to()` and its kin, which offloading calls to make room."""
    drop_graphs(model)
    return original(model, *args, **kwargs)


def from_model(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """For `from_transformer` and `from_unet`, which copy a model's config and parts of its state dict."""
    sources = [each for each in (*args, *kwargs.values()) if isinstance(each, nn.Module)]
    if not any(map(packed_layers, sources)):
        return original(*args, **kwargs)
    with dense_state_dicts():
        made = original(*args, **kwargs)
    drop_from_config(made, "quantization_config")
    return made
