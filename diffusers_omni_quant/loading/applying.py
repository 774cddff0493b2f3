"""Turns a model on the meta device into a quantized one."""

from __future__ import annotations

from torch import nn

from ..layers import Absent, PackedWeight, QuantizedEmbedding, QuantizedLinear, hollow_out
from ..planning.blueprint import Blueprint
from ..planning.patterns import matches_any
from ..planning.plan import Plan
from ..weights.checkpoints.stored import Stored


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
