"""A block with adapters as the compiler sees it: each LoRA is a term of its layer, and each scale is a tensor.

Traced through peft, a block would be compiled again for another adapter's name or scale, and its adapters would not
ride in the product.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ..layers import QuantizedLinear
from ..layers.backlink import Backlink
from ..layers.joined import JoinedLinear
from ..products import LowRank, add_low_rank
from .projection import layer_and_terms, projection_obstacle


class AdaptedLinear(nn.Linear):
    low_rank: list[LowRank]

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return add_low_rank(super().forward(input), input, self.low_rank)


def with_plain_adapters(block: nn.Module, device: torch.device) -> nn.Module:
    """It shares all tensors with the block, which stays as it is. Without adapters, it is the block."""

    @functools.cache
    def as_tensor(scale: Any) -> torch.Tensor:
        return scale if isinstance(scale, torch.Tensor) else torch.full((), scale, dtype=torch.float32, device=device)

    return _plain(block, device, as_tensor)


def _changed(module: nn.Module, kind: type[nn.Module], **attributes: Any) -> Any:
    copy = object.__new__(kind)
    vars(copy).update(vars(module), **attributes)
    vars(copy).pop("forward", None)  # It is bound to the original.
    return copy


def _plain(module: Any, device: torch.device, as_tensor: Callable[[Any], Any]) -> nn.Module:
    is_wrapper = "base_layer" in module._modules
    if (is_wrapper or vars(module).get("low_rank")) and projection_obstacle(module, device) is None:
        layer, terms = layer_and_terms(module)
        terms = [LowRank(down, up, as_tensor(scale)) for down, up, scale in terms]
        kind = QuantizedLinear if type(layer) is QuantizedLinear else AdaptedLinear
        return _changed(layer, kind, low_rank=terms) if terms else layer
    if is_wrapper and "scaling" in vars(module):  # DoRA and its kin run peft's code.
        return _changed(module, type(module), scaling={name: as_tensor(each) for name, each in module.scaling.items()})
    children = {
        name: None if each is None else _plain(each, device, as_tensor) for name, each in module._modules.items()
    }
    if children == module._modules:
        return module
    copy = _changed(module, type(module), _modules=children)
    children |= {
        name: _changed(child, JoinedLinear, owner=Backlink(copy))
        for name, child in children.items()
        if type(child) is JoinedLinear
    }
    return copy
