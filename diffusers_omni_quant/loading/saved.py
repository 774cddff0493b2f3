"""Loads what `save_pretrained` wrote: its weights stay as they are, and nothing is quantized again."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping
from dataclasses import replace

import torch

from ..common.errors import InputError
from ..families import unwrapped
from ..formats import FORMATS, Payload
from ..kernels.rows import UNQUANTIZED
from ..layers import PackedWeight, QuantizedLinear, packed_layers
from ..layers.base import packed_key
from ..planning.blueprint import Blueprint
from ..planning.matching import checked
from ..planning.plan import Plan
from ..weights.checkpoints.stored import TYPE_NAMES, Checkpoint, RowReader, Stored
from .supply import Supply


def untie_saved(blueprint: Blueprint, names: Iterable[str]) -> None:
    """For a blueprint that has its plan, given the names of the saved tensors."""
    markers = {unwrapped(f"{path}.weight") for path in packed_layers(blueprint.model)}  # Empty, and never tied.
    blueprint.untie_stored([name.replace(".qweight", ".weight") for name in names if unwrapped(name) not in markers])


def saved_supply(dense: Blueprint, checkpoint: Checkpoint, saved: Plan) -> Supply:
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
        is_scaled_for_product = not FORMATS[layer.format].has_scale(layer.weight_shape[1], UNQUANTIZED)
        if is_scaled_for_product and getattr(layer, "product", None) != saved.layers[name].product:
            quantized.shapes.pop(f"{name}.scale", None)  # It is measured again, as for a file.
        _check_layout(name, layer, checkpoint)
        if isinstance(layer, QuantizedLinear):
            layer.take_low_rank(functools.partial(read, name), f"{name} in {checkpoint.name}")
    tensors = as_packed(layers, checked(checkpoint, quantized, (), allow_surplus=True))
    return Supply(dense.model, tensors, {}, lambda name, stored: _damage(name.removesuffix(".weight"), stored.format))


def as_packed(layers: Mapping[str, PackedWeight], saved: Mapping[str, Stored]) -> dict[str, Stored]:
    """With each layer's bytes and scales as one packed `weight`."""

    def as_floats(scale: Stored | None) -> RowReader | None:
        return None if scale is None else lambda start, stop: scale.read_rows(start, stop).view(torch.float32)

    tensors = dict(saved)
    for name, layer in layers.items():
        if (qweight := tensors.pop(f"{name}.qweight", None)) is not None:
            scales = as_floats(tensors.pop(f"{name}.scale", None))
            tensors[f"{name}.weight"] = replace(
                qweight, format=layer.format, shape=layer.weight_shape, read_scales=scales
            )
    return tensors


def _check_layout(name: str, layer: PackedWeight, checkpoint: Checkpoint) -> None:
    """The libraries would convert a payload of another dtype by value."""
    for key, wanted in (("qweight", layer.qweight), *layer.named_buffers(recurse=False)):
        found: Stored | None = checkpoint.tensors.get(f"{name}.{key}")
        if found is None:
            continue
        if (found.format, found.shape) != (TYPE_NAMES[wanted.dtype], wanted.shape):
            raise InputError(
                f"{checkpoint.name} holds {name}.{key} as {found.format} {found.shape}, and a {layer.format} layer has "
                f"{TYPE_NAMES[wanted.dtype]} {tuple(wanted.shape)}. Use the files as they were saved."
            )


def _damage(name: str, format: str) -> str:
    return (
        f"The saved layer {name} has {format} scales that are not finite. "
        "Its file is damaged, or does not belong to this config.json. Copy or save the model again."
    )


def check_finite(layer: PackedWeight, payload: Payload, name: str) -> None:
    if not FORMATS[layer.format].is_finite(payload):
        raise InputError(_damage(name, layer.format))
