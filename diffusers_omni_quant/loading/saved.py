"""Loads what `save_pretrained` wrote: its plan is applied as it stands, and nothing is quantized again."""

from __future__ import annotations

import functools

import torch

from ..common.errors import InputError
from ..formats import FORMATS, Payload
from ..layers import PackedWeight, QuantizedLinear, packed_layers
from ..layers.base import packed_key
from ..planning.blueprint import Blueprint
from ..planning.matching import checked
from ..planning.plan import Plan
from ..planning.planner import check_saved
from ..weights.checkpoints.stored import TYPE_NAMES, Checkpoint, Stored
from .applying import Supplier, apply_plan, note_origin


def restore_plan(blueprint: Blueprint, plan: Plan) -> None:
    check_saved(plan, blueprint)
    apply_plan(blueprint, plan)


def saved_suppliers(dense: Blueprint, checkpoint: Checkpoint) -> dict[str, Supplier]:
    """Match a saved model's tensors to the layers that its plan has made, and give those their fused adapters."""
    layers, checkpoint = packed_layers(dense.model), dense.with_own_names(checkpoint)

    def saved_key(key: str) -> str:
        return packed_key(key) if key.removesuffix(".weight") in layers else key

    def read(layer: str, key: str) -> torch.Tensor | None:
        stored = checkpoint.tensors.get(f"{layer}.{key}")
        return None if stored is None else stored.read()

    ties = {saved_key(alias): saved_key(source) for alias, source in dense.ties.items()}
    quantized = Blueprint(dense.model, dense.family, dense.is_sensitive, ties=ties)
    quantized.untie_stored(checkpoint.tensors)
    for name, layer in layers.items():
        _check_layout(name, layer, checkpoint)
        if isinstance(layer, QuantizedLinear):
            layer.take_low_rank(functools.partial(read, name), f"{name} in {checkpoint.name}")
    tensors = checked(checkpoint, quantized, (), allow_surplus=True)

    def qweight_of(name: str) -> torch.Tensor:
        qweight, scale = tensors[f"{name}.qweight"].read(), read(name, "scale")
        check_finite(layers[name], Payload(qweight, None if scale is None else scale.view(torch.float32)), name)
        note_origin(layers[name], tensors[f"{name}.qweight"])
        return qweight

    supplied: dict[str, Supplier] = {name: stored.read for name, stored in tensors.items()}
    return supplied | {
        key: functools.partial(qweight_of, name) for name in layers if (key := f"{name}.qweight") in tensors
    }


def _check_layout(name: str, layer: PackedWeight, checkpoint: Checkpoint) -> None:
    """The hosts would convert a payload of another dtype by value."""
    for key, wanted in (("qweight", layer.qweight), ("scale", layer.scale)):
        found: Stored | None = checkpoint.tensors.get(f"{name}.{key}")
        if found is None or wanted is None:
            continue
        if (found.format, found.shape) != (TYPE_NAMES[wanted.dtype], wanted.shape):
            raise InputError(
                f"{checkpoint.name} holds {name}.{key} as {found.format} {found.shape}, and a {layer.format} layer has "
                f"{TYPE_NAMES[wanted.dtype]} {tuple(wanted.shape)}. Use the files as they were saved."
            )


def check_finite(layer: PackedWeight, payload: Payload, name: str) -> None:
    if not FORMATS[layer.format].is_finite(payload):
        raise InputError(
            f"The saved layer {name} has {layer.format} scales that are not finite. "
            "Its file is damaged, or does not belong to this config.json. Copy or save the model again."
        )
