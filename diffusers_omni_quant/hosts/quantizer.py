"""What the diffusers and the transformers quantizer have in common."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from diffusers import ModelMixin
from torch import nn

from ..common.forwards import class_forward, replace_forward
from ..common.strict_json import parse_json
from ..fusion import fuse_blocks, serves_attention, unfuse_blocks
from ..layers import PackedWeight, QuantizedLinear, packed_layers
from ..layers.joined import JoinedLinear, JoinProjections
from ..loading.applying import apply_plan
from ..loading.load import Load
from ..loading.saved import saved_supply
from ..placement import changing
from ..planning.blueprint import Blueprint
from ..planning.configs import BaseConfig
from ..planning.risks import warn_of_risks
from ..planning.saved import as_it_runs
from ..weights.checkpoints.files import open_shards
from ..weights.sources import File
from . import patches, steps
from .arrival import Arrival
from .building import current_request
from .models import offload_groups
from .savable import dequantized


class Job(NamedTuple):
    request: Any
    """What the user asked for, by which the same call is known again."""
    config: BaseConfig
    """With the whole plan. The model's own config has only as much of it as has been carried out."""


class SharedQuantizer:
    quantization_config: BaseConfig
    pre_quantized: bool
    job: Job | None = None
    """For a model that was quantized after its load."""

    is_trainable = True  # Adapters are; the packed weights stay frozen.
    is_compileable = True

    _device_map: Any = None
    _arrival: Arrival | None = None
    _has_saved_products = True

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        """The libraries call this again once they have worked out a map by module."""
        self._device_map = device_map
        if self._arrival is not None:
            self._arrival.device_map = device_map

    def convert(self, model: Any, blueprint_of: Callable[[Any], Blueprint], files: Sequence[str]) -> Arrival:
        """Give the model its quantized layers, and return what supplies its state dict."""
        config, request = self.quantization_config, current_request()
        if self.pre_quantized:
            blueprint = blueprint_of(model)
            self.quantization_config = as_it_runs(config, blueprint)
            saved, plan = config.plan, self.quantization_config.plan
            assert saved is not None and plan is not None
            apply_plan(blueprint, plan)
            self._has_saved_products = plan.layers == saved.layers
            if (file := Path(files[0]).with_name("config.json")).is_file():
                parse_json(file.read_bytes(), str(file))  # Of a key given twice, the libraries take the last.
            supply = saved_supply(blueprint, open_shards([File.at(Path(name)) for name in files]), saved)
        elif request.weights is None:
            raise RuntimeError("Something has replaced from_pretrained since diffusers_omni_quant was imported.")
        else:
            load = request.load or Load(config, blueprint_of(model), request.weights, request.pipeline)
            self.quantization_config, blueprint, supply = load.config, load.blueprint, load.supply()
        self._equip(blueprint, model)
        self._arrival = Arrival(model, supply, request.watch and request.watch(model, supply.sources), request.warming)
        self._arrival.device_map = self._device_map
        return self._arrival

    def _equip(self, blueprint: Blueprint, model: Any) -> None:
        if packed_layers(model):
            warn_of_risks(blueprint)
        for module in model.modules():
            if hasattr(module, "fuse_projections") and packed_layers(module):
                module.fuse_projections = JoinProjections(module)
        if self.quantization_config.fused:
            fuse_blocks(model, self.quantization_config.attention, self.quantization_config.attention_density)
        self._follow_steps()
        if self.quantization_config.attention and isinstance(model, ModelMixin) and not serves_attention(model):
            warnings.warn(
                f"{blueprint.name} keeps its own attention: 8-bit attention needs fused or compiled blocks.",
                stacklevel=2,
            )

    def adopt(self, blueprint: Blueprint) -> None:
        """Take on a model that was quantized after its load."""
        self._equip(blueprint, blueprint.model)
        self.finish(blueprint.model)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A process that unpickles a quantized model has loaded none."""
        vars(self).update(state)
        patches.install()
        self._follow_steps()

    def _follow_steps(self) -> None:
        if self.quantization_config.attention == "sparse":
            steps.install()

    def finish(self, model: Any) -> None:
        if (arrival := vars(self).pop("_arrival", None)) is not None:
            arrival.finish()
        patches.install()
        for layer in packed_layers(model).values():
            layer.loaded = True
            if isinstance(layer, QuantizedLinear) and not layer.qweight.is_meta:
                layer.to(layer.qweight.device)  # Brings along the fused adapters of a saved model.
        # The libraries read this flag as "cannot be cast", and would refuse `.to(dtype)`, `.half()` and `from_pipe`.
        model.is_quantized = False

    def make_dense(self, model: nn.Module) -> None:
        layers = packed_layers(model).values()
        if offload_groups(model) or any(layer.qweight.is_meta for layer in layers):
            raise RuntimeError("Call dequantize() before sequential or group offloading, which hold packed weights.")
        growth = sum(layer.weight.nbytes for layer in layers if not layer.qweight.is_cpu)
        with changing(model, room=growth, replaces=True):
            dequantized.add(model)
            unfuse_blocks(model)
            for layer in layers:
                _make_layer_dense(layer)
            for name, module in model.named_modules():
                module.__dict__.pop("fuse_projections", None)
                if isinstance(module, JoinedLinear) and name.endswith(".base_layer"):
                    _make_layer_dense(module)


def _make_layer_dense(layer: PackedWeight | JoinedLinear) -> None:
    before = class_forward(layer)
    layer.make_dense()
    replace_forward(layer, before, class_forward(layer))
