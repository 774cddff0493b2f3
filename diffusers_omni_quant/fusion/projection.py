"""A linear layer as a fused forward sees it: dense or quantized, with or without peft's LoRA around it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from accelerate.hooks import AlignDevicesHook
from torch import nn
from torch.nn import functional

from ..kernels.rows import UNQUANTIZED, RowCode
from ..layers import QuantizedLinear
from ..layers.gradients import PlainInputProduct, multiply_with_gradients
from ..products import Activations, LowRank, add_low_rank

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


def layer_and_terms(module: Any) -> tuple[Any, list[LowRank]]:
    if type(module) in _PLAIN:
        return module, module.low_rank if type(module) is QuantizedLinear else []
    layer, terms = layer_and_terms(module.base_layer)
    downs, ups = module.lora_A, module.lora_B
    return layer, [
        *terms,
        *(LowRank(downs[name].weight, ups[name].weight, module.scaling[name]) for name in _live_adapters(module)),
    ]


class Projections:
    """Layers that read one input. Made for each call, since adapters come and go."""

    def __init__(self, modules: Sequence[nn.Module], device: torch.device) -> None:
        self._layers, self._terms = zip(*map(layer_and_terms, modules), strict=True)
        self._codes = [UNQUANTIZED if type(layer) is nn.Linear else layer.code_on(device) for layer in self._layers]
        # What the kernel before them may write.
        self.takes = self._codes[0] if len(set(self._codes)) == 1 else UNQUANTIZED
        self._cast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind := device.type) else None

    def __call__(
        self, dtype: torch.dtype, values: torch.Tensor, scales: torch.Tensor | None = None, carrier: Any = None
    ) -> list[torch.Tensor]:
        """Takes a kernel's outputs, in the code that it `takes`, or values alone. `dtype` is that of the unrounded."""
        if scales is None or self.takes.dtype is None:
            x = Activations(values if self._cast is None else values.to(self._cast))
        else:
            x = Activations(values, scales, self.takes, self._cast or dtype, carrier)
        if self.takes.dtype is None:
            return [_alone(x, *each) for each in zip(self._layers, self._codes, self._terms, strict=True)]
        return _together(x, self._layers, self.takes, self._terms)


def _together(
    x: Activations, layers: Sequence[QuantizedLinear], code: RowCode, terms: Sequence[list[LowRank]]
) -> list[torch.Tensor]:
    if torch.is_grad_enabled():
        return multiply_with_gradients(x, layers, code, terms)
    updates = layers[0].updates(x, code, terms) if any(terms) and x.values.numel() else [None] * len(layers)
    return [layer.multiply(x, code, update) for layer, update in zip(layers, updates, strict=True)]


def _alone(x: Activations, layer: Any, code: RowCode, terms: list[LowRank]) -> torch.Tensor:
    if code.dtype is not None:
        return _together(x, [layer], code, [terms])[0]
    if type(layer) is nn.Linear:
        out = functional.linear(x.values, layer.weight, layer.bias)
    elif torch.is_grad_enabled():
        out = PlainInputProduct.apply(x.values, layer.bias, layer)
    else:
        out = layer.multiply(x, code)
    return add_low_rank(out, x.values, terms)
