"""What the diffusers and the transformers quantizer have in common."""

from __future__ import annotations

import contextlib
import functools
import types
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from ..blueprint import Blueprint
from ..checkpoints.matching import checked
from ..checkpoints.stored import Checkpoint, Stored
from ..fusion import fuse_blocks, unfuse_blocks
from ..fusion.projection import is_hooked
from ..layers import PackedWeight, QuantizedLinear
from ..layers.base import packed_key
from ..layers.joined import JoinProjections
from ..loader import apply_plan, packed_layers
from ..patterns import matches_any
from ..plan import Plan
from .configs import BaseConfig
from .planning import make_plan


@dataclass(frozen=True)
class Request:
    """What a wrapped `from_pretrained` knows and the host will not pass on to the quantizer that it builds."""

    checkpoint: Checkpoint | None = None
    pipeline: str = ""
    rehearsed: Checkpoint | None = None
    """The file that the config names, if a pipeline has opened it already. Opening it again may download it again."""
    state_dict: dict[str, Any] = field(default_factory=dict)


_request: ContextVar[Request | None] = ContextVar("request", default=None)


def current_request() -> Request:
    return _request.get() or Request()


@contextlib.contextmanager
def requesting(**details: Any) -> Iterator[None]:
    token = _request.set(Request(**{"pipeline": current_request().pipeline, **details}))
    try:
        yield
    finally:
        _request.reset(token)


def _saved_tensors(dense: Blueprint, checkpoint: Checkpoint) -> dict[str, Stored]:
    """Match a saved model's tensors to the layers that its plan has made, and give those their fused adapters."""
    layers = packed_layers(dense.model)

    def saved_key(key: str) -> str:
        return packed_key(key) if key.removesuffix(".weight") in layers else key

    def read(layer: str, key: str) -> torch.Tensor | None:
        stored = checkpoint.tensors.get(f"{layer}.{key}")
        return None if stored is None else stored.read()

    ties = {saved_key(alias): saved_key(source) for alias, source in dense.ties.items()}
    quantized = Blueprint(dense.model, dense.family, dense.is_sensitive, ties=ties)
    quantized.untie_stored(checkpoint.tensors)
    for name, layer in layers.items():
        if isinstance(layer, QuantizedLinear):
            layer.take_low_rank(functools.partial(read, name))
    return checked(checkpoint, quantized, (), allow_surplus=True)


class SharedQuantizer:
    quantization_config: BaseConfig
    pre_quantized: bool

    is_trainable = True  # Adapters are; the packed weights stay frozen.
    is_compileable = True

    def convert(self, blueprint: Blueprint, checkpoint: Checkpoint, dtype: torch.dtype) -> dict[str, Stored]:
        """Give the model its quantized layers, and return the checkpoint's tensors that it needs."""
        config, model = self.quantization_config, blueprint.model
        if self.pre_quantized:
            assert config.plan is not None
            apply_plan(blueprint, Plan.from_dict(config.plan), config.backend(), dtype)
            tensors = _saved_tensors(blueprint, checkpoint)
        else:
            plan, tensors = make_plan(config, blueprint, checkpoint, current_request().pipeline)
            apply_plan(blueprint, plan, config.backend(), dtype)
            self.quantization_config = config.with_plan(plan)

        float32_modules = self.kept_in_float32(model, dtype)
        for name, layer in packed_layers(model).items():
            if matches_any(float32_modules, name):
                layer.compute_dtype = torch.float32
        for module in model.modules():
            if hasattr(module, "fuse_projections") and packed_layers(module):
                module.fuse_projections = JoinProjections(module)  # type: ignore[assignment]
        if config.fused:
            fuse_blocks(model)
        return tensors

    def kept_in_float32(self, model: Any, dtype: torch.dtype) -> list[str]:
        raise NotImplementedError

    def require_plan_if_saved(self) -> None:
        if self.pre_quantized and self.quantization_config.plan is None:
            raise ValueError(
                f"{type(self.quantization_config).__name__} works with from_pretrained, not from_single_file. Name the "
                'file in the config, as in Model.from_pretrained(base, subfolder="transformer", '
                "quantization_config=GGUFConfig(file))."
            )

    def finish(self, model: Any) -> None:
        for layer in packed_layers(model).values():
            layer.loaded = True
            if isinstance(layer, QuantizedLinear) and not layer.qweight.is_meta:
                layer.to(layer.qweight.device)  # Brings along the fused adapters of a saved model.
        # The hosts read this flag as "cannot be cast", and would refuse `.to(dtype)`, `.half()` and `from_pipe`.
        model.is_quantized = False

    def make_dense(self, model: nn.Module) -> None:
        layers = packed_layers(model).values()
        if offload_groups(model) or any(layer.qweight.is_meta for layer in layers):
            raise RuntimeError("Call dequantize() before sequential or group offloading, which hold packed weights.")
        unfuse_blocks(model)
        for layer in layers:
            _make_layer_dense(layer)
        for module in model.modules():
            module.__dict__.pop("fuse_projections", None)


def models_of(pipeline_or_model: Any) -> dict[str, Any]:
    """By component name, or as "model", and without the wrapper that `torch.compile` adds."""
    parts = {"model": pipeline_or_model} if isinstance(pipeline_or_model, nn.Module) else pipeline_or_model.components
    return {name: getattr(part, "_orig_mod", part) for name, part in parts.items() if isinstance(part, nn.Module)}


def offload_groups(model: nn.Module) -> list[Any]:
    """The groups of weights that diffusers' group offloading moves, if it is on."""
    registries = (
        vars(module)["_diffusers_hook"].hooks for module in model.modules() if "_diffusers_hook" in vars(module)
    )
    return [hooks["group_offloading"].group for hooks in registries if "group_offloading" in hooks]


def _make_layer_dense(layer: PackedWeight) -> None:
    """Hooks keep the bound forward that they found, which is the quantized class's, even after they are removed."""
    hooked = is_hooked(layer)
    layer.make_dense()
    if "_old_forward" in layer.__dict__:
        layer.__dict__["_old_forward"] = types.MethodType(type(layer).forward, layer)
    if not hooked:
        layer.__dict__.pop("forward", None)
