"""Adapters on quantized layers. A fused one stays beside the packed weight: rounded into it, a weak one is lost."""

from __future__ import annotations

import copy
import importlib.util
from collections.abc import Callable
from typing import Any

import torch
import transformers
from accelerate.utils import align_module_device

from ..common.errors import InputError
from ..common.private import private
from ..layers import LowRank, QuantizedLinear, packed_layers
from ..layers.joined import JoinedLinear
from ..placement.fitting import placed
from .wrapping import wrap


def packed_parts(lora: Any) -> list[QuantizedLinear]:
    """The quantized layers that make up an adapter's base layer, row by row. Empty if any of it is dense."""
    base = lora.get_base_layer()
    parts = [getattr(part, "base_layer", part) for part in base.parts] if isinstance(base, JoinedLinear) else [base]
    return parts if all(isinstance(part, QuantizedLinear) for part in parts) else []


def _values(linear: torch.nn.Module, name: str) -> torch.Tensor:
    with align_module_device(linear):  # Sequential offloading leaves adapters on the meta device.
        return getattr(linear, name).detach().clone()


def merge(lora: Any, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
    from peft.tuners.tuners_utils import check_adapters_to_merge

    base = lora.get_base_layer()
    for name in check_adapters_to_merge(lora, adapter_names) or ():
        if name not in lora.lora_A:
            continue
        if name in lora.lora_variant:
            raise InputError(
                f"The adapter {name!r} is not plain LoRA, and cannot be fused into a quantized layer. Leave it unfused."
            )
        scaling = float(lora.scaling[name])
        term = LowRank(_values(lora.lora_A[name], "weight"), _values(lora.lora_B[name], "weight") * scaling)
        if safe_merge and not (term.down.isfinite().all() and term.up.isfinite().all()):
            raise InputError(f"The adapter {name!r} has values that are not finite, and was not fused.")
        if lora.lora_bias[name]:
            if isinstance(base, JoinedLinear) or base.bias is None or base.bias.is_meta:
                raise InputError(f"The adapter {name!r} has a bias, and the layer has none in memory to fuse it into.")
            lora.__dict__.setdefault("_biases_before", {})[name] = base.bias.detach().clone()
            base.bias.data += _values(lora.lora_B[name], "bias").to(base.bias) * scaling
        parts = packed_parts(lora)
        for part, up in zip(parts, term.up.split([part.out_features for part in parts]), strict=True):
            part.low_rank.append(term if part is base else LowRank(term.down.clone(), up.clone()))
        lora.merged_adapters.append(name)


def unmerge(lora: Any) -> None:
    base = lora.get_base_layer()
    while lora.merged_adapters:
        name = lora.merged_adapters.pop()
        for part in packed_parts(lora):
            part.low_rank.pop()
        if (bias := lora.__dict__.get("_biases_before", {}).pop(name, None)) is not None:
            base.bias.data.copy_(bias)


def load_or_undo(original: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A load that fails part-way leaves layers wrapped in adapters that have no weights."""
    if placement := placed(model):  # Swapping an adapter writes into the one that is there.
        placement.turns.keep_one_copy()
    if not packed_layers(model):
        return original(model, *args, **kwargs)
    children = {module: dict(module._modules) for module in model.modules()}
    adapters = [each for module in children if hasattr(module, "base_layer") for each in module.modules()]
    settings = {
        module: {key: copy.copy(value) for key, value in vars(module).items() if isinstance(value, dict | list | str)}
        for module in adapters
        if not isinstance(module, torch.nn.Linear)
    }
    joins = {module: module.fused_projections for module in children if "fused_projections" in vars(module)}
    configs = dict(getattr(model, "peft_config", {}))
    try:
        return original(model, *args, **kwargs)
    except BaseException:
        for module, state in settings.items():
            vars(module).update(state)
        for module, before in children.items():
            module._modules = before
        for module, joined in joins.items():
            module.fused_projections = joined
        model.peft_config, model._hf_peft_config_loaded = configs, bool(configs)
        if not configs:
            del model.peft_config
        raise


def _on_quantized_layers(replacement: Callable[..., None]) -> Callable[..., Any]:
    def method(original: Callable[..., Any], layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        chosen = replacement if packed_parts(layer) else original
        return chosen(layer, *args, **kwargs)

    return method


def install() -> None:
    wrap(
        private("diffusers.loaders", "PeftAdapterMixin", "undoing a failed adapter load"),
        "load_lora_adapter",
        load_or_undo,
    )
    wrap(transformers.PreTrainedModel, "load_adapter", load_or_undo)
    if importlib.util.find_spec("peft") is not None:
        lora_layer = private("peft.tuners.lora", "Linear", "fusing adapters")
        wrap(lora_layer, "merge", _on_quantized_layers(merge))
        wrap(lora_layer, "unmerge", _on_quantized_layers(unmerge))
