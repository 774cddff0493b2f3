"""The forward pass of a quantized linear layer, with any fused adapters beside the packed weight."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import nn
from torch.nn import functional

from ..common.errors import InputError
from ..formats import FORMATS, Payload
from ..kernels.accumulate import add_product
from ..kernels.rows import UNQUANTIZED, RowCode
from ..products import DENSE, PRODUCTS, Activations
from .base import PackedWeight
from .sharing import rounded_once

LOW_RANK_KEYS = ("delta_down", "delta_up")  # Without "lora" in them, or peft takes them for its own.
INPUT_SCALE = "pre_quant_scale"  # A buffer of float32 viewed as int32, where the format `scales_input`.


class LowRank(NamedTuple):
    """The weight change `scaling * up @ down`."""

    down: torch.Tensor
    up: torch.Tensor
    scaling: float = 1.0


def add_low_rank(out: torch.Tensor, x: torch.Tensor, terms: Sequence[LowRank]) -> torch.Tensor:
    """Add the terms' effect on `x` to a fresh `out`, inside the second product where gradients allow."""
    for down, up, scaling in terms:
        hidden = functional.linear(x, down.to(x.device, x.dtype)).flatten(0, -2)
        if isinstance(scaling, torch.Tensor):  # Hot-swapping makes it one, so that a new value compiles nothing.
            hidden, scaling = hidden * scaling.to(hidden), 1.0
        rows, up = out.view(-1, out.shape[-1]), up.to(x.device, x.dtype).t()
        out = add_product(rows, hidden, up, scaling).view(out.shape)
    return out


def _multiply_to(up: torch.Tensor, down: torch.Tensor, shape: tuple[int, int]) -> bool:
    return up.ndim == down.ndim == 2 and up.shape[1] == len(down) and (len(up), down.shape[1]) == shape


def _scaled(values: torch.Tensor, factors: torch.Tensor | None) -> torch.Tensor:
    return values if factors is None else (values * factors).to(values.dtype)


class _FrozenProduct(torch.autograd.Function):
    """Keeps the packed weight for the backward pass; autograd would keep every decoded one."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, bias: torch.Tensor | None, layer: QuantizedLinear) -> torch.Tensor:
        ctx.format = FORMATS[layer.format]
        ctx.save_for_backward(*layer.payload(), layer.input_scale())
        # Autograd forbids changing a view that a Function returns, and callers do add in place.
        return layer.multiply(Activations(x), layer.code_on(x.device)).clone()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, torch.Tensor | None, None]:
        for_input, for_bias, _ = ctx.needs_input_grad
        *payload, factors = ctx.saved_tensors
        return (
            _scaled(gradient @ ctx.format.decode(Payload(*payload), gradient.dtype), factors) if for_input else None,
            gradient.sum((0, 1)) if for_bias else None,
            None,
        )


class QuantizedLinear(PackedWeight, nn.Linear):  # type: ignore[override]
    dense_class = nn.Linear

    def __init__(self, dense: nn.Linear, format: str, product: str) -> None:
        nn.Module.__init__(self)
        self.in_features, self.out_features, self.product = dense.in_features, dense.out_features, product
        self._init_payload(dense.weight, format, PRODUCTS[product].code(FORMATS[format], self.in_features))
        self.register_parameter("bias", dense.bias)
        if FORMATS[format].scales_input:
            self.register_buffer(INPUT_SCALE, torch.empty(self.in_features, dtype=torch.int32, device="meta"))
        # Not parameters: adapters get fused after offloading hooks have listed those.
        self.low_rank: list[LowRank] = []

    def product_obstacle(self, device: torch.device) -> str | None:
        """Why the dense product stands in for the layer's own on `device`, or None."""
        return PRODUCTS[self.product].obstacle(self.weight_shape, device)

    def code_on(self, device: torch.device) -> RowCode:
        """A layer that scales its input takes it plain, and rounds it afterwards."""
        return UNQUANTIZED if INPUT_SCALE in self._buffers or self.product_obstacle(device) else self.code

    def input_scale(self) -> torch.Tensor | None:
        return None if (factors := self._buffers.get(INPUT_SCALE)) is None else factors.view(torch.float32)

    def multiply(self, x: Activations, code: RowCode) -> torch.Tensor:
        """The packed weight's part of the output, with the bias and with no gradient. `code` is from `code_on`."""
        if (factors := self.input_scale()) is not None:
            x = Activations(_scaled(x.values, factors))
            code = UNQUANTIZED if self.product_obstacle(factors.device) else self.code
        bias, product = self.bias, DENSE if code.dtype is None or not x.values.numel() else self.product
        if bias is not None and bias.dtype != x.dtype:
            bias = bias.to(x.dtype)  # type: ignore[assignment]
        return PRODUCTS[product].matmul(x, FORMATS[self.format], self.payload(), code, bias)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if input.shape[-1] != self.in_features or input.device != self.qweight.device:
            raise RuntimeError(
                f"A quantized layer of width {self.in_features} on {self.qweight.device} "
                f"got an input of shape {tuple(input.shape)} on {input.device}."
            )
        x, bias, device_type = input.reshape(1, -1, self.in_features), self.bias, input.device.type
        if device_type != "meta" and torch.is_autocast_enabled(device_type):
            x = x.to(torch.get_autocast_dtype(device_type))
        if not (torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad))):
            code = self.code_on(x.device)
            out = self.multiply(rounded_once(input, x, code, self), code)
        elif torch.compiler.is_compiling():
            out = functional.linear(x, self.decode(x.dtype), bias)
        else:
            out = _FrozenProduct.apply(x, bias, self)
        return add_low_rank(out, x, self.low_rank).view(*input.shape[:-1], self.out_features)

    def decode(self, dtype: torch.dtype) -> torch.Tensor:
        factors = self.input_scale()
        return super().decode(dtype) if factors is None else (super().decode(torch.float32) * factors).to(dtype)

    def dense_weight(self) -> torch.Tensor:
        if not self.low_rank:
            return super().dense_weight()
        weight = self.decode(torch.float32)
        for down, up, scaling in self.low_rank:
            weight.addmm_(up.to(weight), down.to(weight), alpha=scaling)
        return weight.to(self.compute_dtype)

    def make_dense(self) -> None:
        super().make_dense()
        del self.low_rank, self.product
        self._buffers.pop(INPUT_SCALE, None)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        self.low_rank = [LowRank(fn(down), fn(up), scaling) for down, up, scaling in self.low_rank]
        return super()._apply(fn, recurse)

    def _extra_state(self) -> dict[str, torch.Tensor]:
        return {
            f"{key}_{index}": tensor
            for index, term in enumerate(self.low_rank)
            for key, tensor in zip(LOW_RANK_KEYS, (term.down, term.up), strict=True)
        }

    def take_low_rank(self, take: Callable[[str], torch.Tensor | None], label: str) -> None:
        """Replace the fused adapters with those of a state dict; `take` looks up a key below this layer."""
        self.low_rank = []
        while True:
            down, up = (take(f"{key}_{len(self.low_rank)}") for key in LOW_RANK_KEYS)
            if down is None and up is None:
                return
            if down is None or up is None or not _multiply_to(up, down, self.weight_shape):
                raise InputError(f"A fused adapter of {label} lacks a matrix, or has one of the wrong shape.")
            self.low_rank.append(LowRank(down, up))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        if prefix + "qweight" in state_dict:
            self.take_low_rank(lambda key: state_dict.pop(prefix + key, None), prefix[:-1])
        super()._load_from_state_dict(state_dict, prefix, *args)

    def extra_repr(self) -> str:
        return f"{nn.Linear.extra_repr(self)}, format={self.format}, product={self.product}"
