"""A linear layer as a fused forward sees it: dense or quantized, with or without peft's LoRA around it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from accelerate.hooks import AlignDevicesHook
from torch import nn
from torch.nn import functional

from ..kernels.rows import UNQUANTIZED
from ..layers import LowRank, QuantizedLinear
from ..layers.linear import add_low_rank
from ..products import Activations

_PLAIN = (QuantizedLinear, nn.Linear)


def is_hooked(module: Any, device: torch.device | None = None) -> bool:
    """Whether calling the module does more than its class's forward, given an input that is on `device`."""
    if module._forward_pre_hooks or (module._forward_hooks and not _only_records_outputs(module)):
        return True
    # accelerate and diffusers hook by replacing `forward`, and leave the bound method there when they unhook.
    if "forward" not in module.__dict__:
        return False
    forward = module.forward
    if device is not None and _only_moves_inputs_to(module.__dict__.get("_hf_hook"), device):
        forward = getattr(forward, "__wrapped__", forward)
    return getattr(forward, "__func__", None) is not type(module).forward


def _only_records_outputs(module: Any) -> bool:
    """transformers leaves such a hook on every attention module. It is idle unless attention weights are asked for."""
    origins = (getattr(hook, "__module__", None) for hook in module._forward_hooks.values())
    return all(origin == "transformers.utils.output_capturing" for origin in origins)


def _only_moves_inputs_to(hook: Any, device: torch.device) -> bool:
    """A device map puts such a hook on every module that it does not offload."""
    if type(hook) is not AlignDevicesHook or hook.offload or hook.execution_device is None:
        return False
    target = torch.device(hook.execution_device)
    return target.type == device.type and target.index in (None, device.index)


def _is_lora(module: nn.Module) -> bool:
    return type(module).__name__ == "Linear" and type(module).__module__ == "peft.tuners.lora.layer"


def _live_adapters(lora: Any) -> Iterator[str]:
    if not (lora.disable_adapters or lora.merged):
        yield from (name for name in lora.active_adapters if name in lora.lora_A)


def projection_obstacle(module: Any, device: torch.device) -> str | None:
    if is_hooked(module, device):
        return "hooks on inner modules"
    if type(module) in _PLAIN:
        return None
    if not _is_lora(module) or type(module.base_layer) not in _PLAIN:
        return f"a linear layer is wrapped in {type(module).__name__}"
    if module.disable_adapters and module.merged:
        return "an adapter is about to be unfused"
    for name in _live_adapters(module):
        dropout = module.lora_dropout[name]
        if (
            name in module.lora_variant
            or module.lora_bias[name]
            or (dropout.training and type(dropout) is not nn.Identity)
        ):
            return "an adapter is more than a low-rank product"
        if is_hooked(module.lora_A[name], device) or is_hooked(module.lora_B[name], device):
            return "hooks on inner modules"
    return projection_obstacle(module.base_layer, device)


class Projection:
    """Made for each call, since adapters come and go."""

    def __init__(self, module: Any, device: torch.device) -> None:
        self.terms: list[LowRank] = []
        if type(module) not in _PLAIN:
            self.terms = [
                LowRank(module.lora_A[name].weight, module.lora_B[name].weight, module.scaling[name])
                for name in _live_adapters(module)
            ]
            module = module.base_layer
        self.layer, self.is_dense = module, type(module) is nn.Linear
        if not self.is_dense:
            self.terms += module.low_rank
        self._code = UNQUANTIZED if self.is_dense else module.code_on(device)
        # What the kernel before it may write: adapters read the activations unrotated and unrounded.
        self.takes = UNQUANTIZED if self.terms else self._code

    def __call__(self, x: Activations) -> torch.Tensor:
        layer = self.layer
        out = functional.linear(x.values, layer.weight, layer.bias) if self.is_dense else layer.multiply(x, self._code)
        return add_low_rank(out, x.values, self.terms) if self.terms else out
