"""Whether a model's state dict, as it is now, would load as the same model. Saves and exports ask before they write."""

from __future__ import annotations

from typing import Any
from weakref import WeakSet

import torch
import transformers
from diffusers.models.attention_processor import Attention
from torch import nn

from ..common.errors import InputError
from ..layers import Absent, PackedWeight
from ..layers.joined import JOINS
from ..planning.configs import BaseConfig
from ..planning.plan import Plan
from .models import check_loaded, config_of, offload_groups

dequantized: WeakSet[nn.Module] = WeakSet()
"""These are plain models again, and may be saved over the folders that they came from."""


def has_our_layers(model: nn.Module) -> bool:
    is_ours = isinstance(config_of(model), BaseConfig)
    return is_ours or any(isinstance(module, PackedWeight | Absent) for module in model.modules())


def check_savable(model: Any, label: str) -> None:
    if isinstance(nets := getattr(model, "nets", None), nn.ModuleList):  # Several ControlNets save one by one.
        for net in nets:
            check_savable(net, label)
        return
    is_transformers = isinstance(model, transformers.PreTrainedModel)
    saves_adapter_alone = is_transformers and getattr(model, "_hf_peft_config_loaded", False)
    if saves_adapter_alone or any(hasattr(module, "base_layer") for module in model.modules()):
        raise InputError(
            f"{label} has adapters attached, and would not load again. Call unload_lora_weights() "
            "before saving, after fuse_lora() if their effect should stay."
        )
    check_loaded(model, label)
    state = model.state_dict()
    # transformers fetches what its own device map has offloaded. Group offloading to disk leaves uninitialized memory.
    fetches = is_transformers and len(set(getattr(model, "hf_device_map", {}).values())) > 1
    on_meta = any(isinstance(tensor, torch.Tensor) and tensor.is_meta for tensor in state.values())
    if (on_meta and not fetches) or any(group.offload_to_disk_path for group in offload_groups(model)):
        raise InputError(f"{label} is offloaded layer by layer or to disk. Save or export it before offloading.")
    _check_plan(model, state, label)
    if not on_meta:
        _check_copies(model, label)


def _check_plan(model: Any, state: dict[str, Any], label: str) -> None:
    """A load builds the layers that the plan records, and nothing else."""
    plan = config.plan if isinstance(config := config_of(model), BaseConfig) else None
    if plan is None and any(isinstance(module, Absent) for module in model.modules()):
        raise InputError(
            f"{label} was loaded without some of its parts, and cannot be saved once dequantized. "
            "Save it quantized, or load it whole."
        )
    planned = {name: layer for name, layer in (plan or Plan()).layers.items() if layer.format}
    held = {key.removesuffix(".qweight") for key in state if key.endswith(".qweight")}
    if plan is None and not has_our_layers(model):  # Other libraries name their tensors so too.
        return
    for name in sorted(held | planned.keys()):
        layer, wanted = model.get_submodule(name) if name in held else None, planned.get(name)
        found = getattr(layer, "format", "unquantized")
        if wanted is None or (found, getattr(layer, "product", wanted.product)) != (wanted.format, wanted.product):
            raise InputError(
                f"{label} would not load again: its layer {name} is not what its quantization_config records. "
                "Finish an interrupted quantize(), or call dequantize() and quantize() after changing layers."
            )


def fused_copies(model: nn.Module) -> dict[str, list[Any]]:
    """The layers that `fuse_qkv_projections` made of dense ones, each with those. A load knows only the parts."""
    return {
        f"{name}.{join}".lstrip("."): [getattr(module, part) for part in parts]
        for name, module in model.named_modules()
        for join, parts in JOINS.items()
        if type(getattr(module, join, None)) is nn.Linear and all(getattr(module, part, None) for part in parts)
    }


def _check_copies(model: nn.Module, label: str) -> None:
    for name, parts in fused_copies(model).items():
        attention: Any = model.get_submodule(name.rpartition(".")[0])
        if isinstance(attention, Attention) and "Fused" not in type(attention.processor).__name__:
            continue  # Unfusing this class leaves the copy behind, unused.
        weight = model.get_parameter(f"{name}.weight")
        if not torch.equal(weight, torch.cat([part.weight.to(weight) for part in parts])):
            raise InputError(
                f"{name} of {label} has changed apart from the layers that it was fused from, and only those load "
                "again. Fuse adapters before fuse_qkv_projections(), or call unfuse_qkv_projections() to drop it."
            )
