"""Adapters on quantized layers. A fused one stays beside the packed weight: rounded into it, a weak one is lost."""

from __future__ import annotations

import contextlib
import importlib.util
from collections.abc import Callable
from typing import Any

import diffusers.loaders
import torch
from accelerate.utils import align_module_device

from ..common.errors import InputError
from ..common.interrupts import uninterrupted
from ..common.private import private
from ..layers import LowRank, QuantizedLinear, packed_layers
from ..layers.joined import JoinedLinear
from ..placement import changing, is_placed
from . import deferring
from .models import models_of, offload_groups
from .undo import undone_on_failure
from .wrapping import wrap

_MAY_FAIL = {"load_lora_weights", "load_lora_adapter", "load_adapter", "add_adapter", "fuse_lora"}
_QUICK = {
    *("set_adapter", "set_adapters", "enable_lora", "disable_lora", "enable_adapters", "disable_adapters"),
    *("unfuse_lora", "unload_lora", "unload_lora_weights", "delete_adapter", "delete_adapters"),
}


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
    base, last = lora.get_base_layer(), -1
    while lora.merged_adapters:
        name = lora.merged_adapters.pop()
        if name not in lora.lora_A:  # Deleted while it was fused. It stays so, as in a dense layer.
            last -= 1
            continue
        for part in packed_parts(lora):
            part.low_rank.pop(last)
        if (bias := lora.__dict__.get("_biases_before", {}).pop(name, None)) is not None:
            base.bias.data.copy_(bias)


def _concerns_us(owner: Any) -> bool:
    return any(is_placed(model) or packed_layers(model) for model in models_of(owner).values())


def _whole_or_undone(original: Callable[..., Any], owner: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A load that fails part-way has unfused the other adapters, removed offloading, and left empty adapters."""
    if deferring.is_deferring() or not _concerns_us(owner):  # A pipeline's call makes its models' calls.
        return original(owner, *args, **kwargs)
    models = models_of(owner).values()
    # Such offloading is put back before the call ends, and takes the weights out of reach.
    is_offloaded = any(offload_groups(model) or any(each.is_meta for each in model.parameters()) for model in models)

    def change() -> Any:
        waiting: Any = contextlib.nullcontext([]) if is_offloaded else deferring.deferring()
        with waiting as steps:
            result = original(owner, *args, **kwargs)
            past_undoing.enter_context(uninterrupted())
        for step in steps:
            step.run()
        return result

    with changing(*models), contextlib.ExitStack() as past_undoing:
        return undone_on_failure(change, owner, bool(kwargs.get("hotswap")))


def _uninterrupted(original: Callable[..., Any], owner: Any, /, *args: Any, **kwargs: Any) -> Any:
    with uninterrupted() if _concerns_us(owner) else contextlib.nullcontext():
        return original(owner, *args, **kwargs)


def _by_kind_of_layer(quantized: Callable[..., None], deferred: Callable[..., None]) -> Callable[..., Any]:
    def method(original: Callable[..., Any], layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        with uninterrupted():  # Undoing relies on the layer's list of fused adapters, in a dense layer too.
            dense = deferred if deferring.is_deferring() else original
            return (quantized if packed_parts(layer) else dense)(layer, *args, **kwargs)

    return method


def install() -> None:
    loaders = [getattr(diffusers.loaders, name) for name in dir(diffusers.loaders) if name.endswith("LoraLoaderMixin")]
    feature = "undoing a failed change of adapters"
    owners = [
        *loaders,
        private("diffusers.loaders.lora_base", "LoraBaseMixin", feature),
        private("diffusers.loaders", "PeftAdapterMixin", feature),
        private("transformers.integrations", "PeftAdapterMixin", feature),
    ]
    for owner in filter(None, owners):
        for name in vars(owner).keys() & _MAY_FAIL:
            wrap(owner, name, _whole_or_undone)
        for name in vars(owner).keys() & _QUICK:
            wrap(owner, name, _uninterrupted)
    if importlib.util.find_spec("peft") is not None:
        for kind in ("Linear", "Conv2d"):
            layer = private("peft.tuners.lora", kind, "fusing adapters")
            wrap(layer, "merge", _by_kind_of_layer(merge, deferring.merge))
            wrap(layer, "unmerge", _by_kind_of_layer(unmerge, deferring.unmerge))
