"""Turns a model on the meta device into a quantized one, and supplies its tensors one at a time.

The host library still places, casts and dispatches them: it sees a state dict that is already in final form,
and whose entries are read, and quantized if need be, only when it asks for them.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping

import torch
from torch import nn

from .backends.backend import Backend
from .blueprint import Blueprint
from .checkpoints.stored import Stored
from .layers import Absent, PackedWeight, hollow_out
from .patterns import matches_any
from .plan import Plan

Supplier = Callable[[], torch.Tensor]


def apply_plan(blueprint: Blueprint, plan: Plan, backend: Backend, dtype: torch.dtype) -> None:
    model = blueprint.model
    for name, layer in plan.layers.items():
        if layer.format is not None:
            model.set_submodule(name, backend.build(model.get_submodule(name), layer))
    for name, message in plan.absent.items():
        if name in blueprint.decoder_layers:
            hollow_out(model.get_submodule(name), message)
        else:
            model.set_submodule(name, Absent(message, not matches_any(blueprint.family.vision, name), dtype))


def packed_layers(model: nn.Module) -> dict[str, PackedWeight]:
    return {name: module for name, module in model.named_modules() if isinstance(module, PackedWeight)}


def suppliers(model: nn.Module, tensors: Mapping[str, Stored], backend: Backend, file: str) -> dict[str, Supplier]:
    """For each entry of the planned model's state dict, a function that makes it from the checkpoint's `tensors`."""
    layers = packed_layers(model)
    pending: dict[str, dict[str, torch.Tensor]] = {}

    def payload_entry(owner: str, key: str) -> torch.Tensor:
        # A layer's bytes and scales are made together, and each is let go once the host has taken it.
        if key not in pending.get(owner, ()):
            try:
                pending[owner] = backend.payload(layers[owner], tensors[f"{owner}.weight"])
            except ValueError as error:
                raise ValueError(f"Cannot quantize {owner}.weight of {file}: {error}") from error
        return pending[owner].pop(key)

    result: dict[str, Supplier] = {}
    for name, stored in tensors.items():
        owner, _, last = name.rpartition(".")
        if last == "weight" and owner in layers:
            for key in ("qweight",) if layers[owner].scale is None else ("qweight", "scale"):
                result[f"{owner}.{key}"] = functools.partial(payload_entry, owner, key)
        else:
            result[name] = functools.partial(_read_dense, stored)
    return result


def _read_dense(stored: Stored) -> torch.Tensor:
    tensor = stored.unpacked().read()
    # diffusers would leave a float8 norm or bias as it is.
    return tensor.to(torch.bfloat16) if stored.format.startswith("F8") else tensor
