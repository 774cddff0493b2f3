"""Puts a pipeline or a model back as it was, when a change of its adapters fails part-way."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from ..common.forwards import diffusers_hooks
from ..common.interrupts import uninterrupted
from ..layers import PackedWeight
from ..layers.joined import JoinedLinear
from .models import models_of

_CONTAINERS = (dict, OrderedDict, list, set)


def undone_on_failure(change: Callable[[], Any], owner: Any, swaps_adapters: bool) -> Any:
    """Large weights are not copied: what fusing did to a dense one is reversed instead."""
    modules = [module for model in models_of(owner).values() for module in model.modules()]
    contents = [(container, container.copy()) for container in _containers(owner, modules)]
    fused = {module: list(module.merged_adapters) for module in modules if "merged_adapters" in vars(module)}
    parameters = [parameter for module in modules for parameter in module.parameters(recurse=False)]
    trainable = [parameter.requires_grad for parameter in parameters]
    # FLUX.1's adapters overwrite norms, and a fused adapter may change a bias.
    written: list[torch.Tensor] = [parameter for parameter in parameters if parameter.ndim <= 1]
    if swaps_adapters:
        written += [tensor for layer in fused for tensor in _adapter_tensors(layer)]
    values = [(tensor, tensor.detach().clone()) for tensor in written if not tensor.is_meta]
    try:
        return change()
    except BaseException:
        with uninterrupted(), torch.no_grad():
            changed = [layer for layer, names in fused.items() if layer.merged_adapters != names]
            _unfuse(changed)
            for container, before in contents:
                container.clear()
                (container.extend if isinstance(container, list) else container.update)(before)
            for parameter, flag in zip(parameters, trainable, strict=True):
                parameter.requires_grad = flag
            _write_back(values)
            _fuse_again(changed)
            _write_back(values)  # Fusing again has added the biases a second time.
        raise


def _containers(owner: Any, modules: list[nn.Module]) -> Iterator[Any]:
    """The attributes of everything that a load changes, and the lists and dicts among those."""
    holders = [owner]
    for module in modules:
        holders += [module, vars(module).get("_diffusers_hook"), vars(module).get("_internal_dict")]
        holders += [hook.fn_ref for hook in diffusers_hooks(module).values()]
    for attributes in (vars(holder) for holder in holders if holder is not None):
        yield attributes
        yield from (value for value in attributes.values() if type(value) in _CONTAINERS)


def _adapter_tensors(layer: Any) -> list[torch.Tensor]:
    own = [parameter for name, parameter in layer.named_parameters() if not name.startswith("base_layer.")]
    return own + [scale for scale in getattr(layer, "scaling", {}).values() if isinstance(scale, torch.Tensor)]


def _write_back(values: list[tuple[torch.Tensor, torch.Tensor]]) -> None:
    for tensor, before in values:
        if not tensor.is_meta and not torch.equal(tensor, before := before.to(tensor.device)):
            tensor.data.copy_(before)


def _unfuse(layers: list[Any]) -> None:
    for layer in layers:
        if layer.merged_adapters:
            layer.unmerge()


def _fuse_again(layers: list[Any]) -> None:
    """A quantized layer keeps its fused adapters in a list, which is back already."""
    for layer in layers:
        if layer.merged_adapters and not isinstance(layer.get_base_layer(), PackedWeight | JoinedLinear):
            names, layer.merged_adapters = layer.merged_adapters, []
            layer.merge(adapter_names=names)
