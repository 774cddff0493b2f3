"""Turns a model on the meta device into a quantized one, and supplies its tensors one at a time.

The host library still places, casts and dispatches them: it sees a state dict that is already in final form,
and whose entries are read, and quantized if need be, only when it asks for them.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping

import torch
from torch import nn

from ..common.errors import InputError
from ..layers import Absent, PackedWeight, QuantizedEmbedding, QuantizedLinear, hollow_out
from ..planning.blueprint import Blueprint
from ..planning.patterns import matches_any
from ..planning.plan import Plan
from ..weights.checkpoints.stored import Stored
from ..weights.payload import make_payload

Supplier = Callable[[], torch.Tensor]


def apply_plan(blueprint: Blueprint, plan: Plan) -> None:
    """Afterwards each tensor has the shape and dtype that it will have once it is loaded."""
    model = blueprint.model
    for name, parameter in model.named_parameters():
        if parameter.is_floating_point() and matches_any(blueprint.kept_in_float32, name):
            parameter.data = parameter.data.float()
    for name, layer in plan.layers.items():
        if layer.format is None:
            continue
        if isinstance(dense := blueprint.layers[name], nn.Embedding):
            model.set_submodule(name, QuantizedEmbedding(dense, layer.format))
        else:
            model.set_submodule(name, QuantizedLinear(dense, layer.format, layer.product))
    for name, reason in plan.absent.items():
        message = f"This call needs {name} of {blueprint.name}: {reason}"
        if name in blueprint.decoder_layers:
            hollow_out(model.get_submodule(name), message)
        else:
            model.set_submodule(name, Absent(message, not matches_any(blueprint.family.vision, name), blueprint.dtype))


def note_origin(layer: PackedWeight, stored: Stored) -> None:
    if stored.extent_of is not None and stored.format in (layer.format, "U8"):
        layer.origin = stored.extent_of(0)


def suppliers(
    layers: Mapping[str, PackedWeight], tensors: Mapping[str, Stored], ties: Mapping[str, str], file: str
) -> dict[str, Supplier]:
    """For each entry of the planned model's state dict, a function that makes it from the checkpoint's `tensors`."""
    qweights: dict[str, torch.Tensor] = {}
    scales: dict[str, torch.Tensor] = {}

    def make(owner: str) -> None:
        # A layer's bytes and scales are made together, and the bytes are let go once the host has taken them.
        try:
            qweights[owner], scale = make_payload(tensors[f"{owner}.weight"], layers[owner].format, layers[owner].code)
        except InputError as error:
            raise InputError(f"Cannot quantize {owner}.weight of {file}: {error}") from error
        note_origin(layers[owner], tensors[f"{owner}.weight"])
        if scale is not None:
            scales[owner] = scale.view(torch.int32)

    def qweight_of(owner: str) -> torch.Tensor:
        if owner not in qweights:
            make(owner)
        return qweights.pop(owner)

    def scale_of(owner: str) -> torch.Tensor:
        if owner not in scales:
            make(owner)
        return scales[owner].clone()

    result: dict[str, Supplier] = {}
    for name, stored in tensors.items():
        owner, _, last = name.rpartition(".")
        if last != "weight" or owner not in layers:
            result[name] = functools.partial(_read_dense, stored, f"{name} of {file}")
            continue
        result[f"{owner}.qweight"] = functools.partial(qweight_of, owner)
        # Layers that share their bytes each get the scales, since the hosts tie only parameters.
        for holder in (owner, *(alias.removesuffix(".weight") for alias, source in ties.items() if source == name)):
            if holder in layers and layers[holder].scale is not None:
                result[f"{holder}.scale"] = functools.partial(scale_of, owner)
    return result


def _read_dense(stored: Stored, label: str) -> torch.Tensor:
    tensor = stored.unpacked().read()
    if stored.packed and not bool(tensor.isfinite().all()):
        raise InputError(f"{label} has scales that are not finite. Download it again.")
    # diffusers would leave a float8 norm or bias as it is.
    return tensor.to(torch.bfloat16) if stored.format.startswith("F8") else tensor
