"""The forward pass of a quantized linear layer, with any fused adapters beside the packed weight."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import nn
from torch.nn import functional

from ..common.errors import InputError
from ..formats import FORMATS
from ..kernels.rows import UNQUANTIZED, RowCode
from ..products import EIGHT_BIT, PRODUCTS, Activations, LowRank, Update, add_low_rank, project_down
from .base import PackedWeight
from .gradients import PlainInputProduct, multiply_with_gradients, scaled
from .sharing import rounded_once

LOW_RANK_KEYS = ("delta_down", "delta_up")  # Without "lora" in them, or peft takes them for its own.
INPUT_SCALE = "pre_quant_scale"  # A buffer of float32 viewed as int32, where the format `scales_input`.
_MOST_SAMPLES = 65535  # CUDA's limit on a grid's second axis, along which kernels lay a batch.


def _multiply_to(up: torch.Tensor, down: torch.Tensor, shape: tuple[int, int]) -> bool:
    return up.ndim == down.ndim == 2 and up.shape[1] == len(down) and (len(up), down.shape[1]) == shape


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

    def updates(self, x: Activations, code: RowCode, terms: Sequence[Sequence[LowRank]]) -> list[Update | None]:
        """For `multiply`, of this layer and of others that take `x` in the same 8-bit `code`."""
        return project_down(EIGHT_BIT[self.product], x, code, terms)

    def multiply(self, x: Activations, code: RowCode, update: Update | None = None) -> torch.Tensor:
        """The packed weight's part of the output, with the bias and with no gradient. `code` is from `code_on`."""
        if (factors := self.input_scale()) is not None:
            x = Activations(scaled(x.values, factors))
            code = UNQUANTIZED if self.product_obstacle(factors.device) else self.code
        bias, format = self._parameters["bias"], FORMATS[self.format]
        if bias is not None and bias.dtype != x.dtype:
            bias = bias.to(x.dtype)  # type: ignore[assignment]
        if code.dtype is None or not x.values.numel():
            return format.linear(x.values, self.payload(), bias)
        return EIGHT_BIT[self.product].matmul(x, format, self.payload(), code, bias, update)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        # Small models wait for this code, so it spares lookups through `nn.Module` and views of three dimensions.
        shape, device, parameters = input.shape, input.device, self._parameters
        bias, qweight = parameters["bias"], parameters["qweight"]
        assert qweight is not None
        if shape[-1] != self.in_features or device != qweight.device:
            raise RuntimeError(
                f"A quantized layer of width {self.in_features} on {qweight.device} "
                f"got an input of shape {tuple(shape)} on {device}."
            )
        is_batch = len(shape) == 3 and shape[0] <= _MOST_SAMPLES
        x, device_type = input if is_batch else input.reshape(1, -1, self.in_features), device.type
        if device_type != "meta" and torch.is_autocast_enabled(device_type):
            x = x.to(torch.get_autocast_dtype(device_type))
        terms = self.low_rank
        if not (torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad))):
            code, update = self.code_on(device), None
            activations = rounded_once(input, x, code, self)
            if terms and code.dtype is not None and x.numel():
                (update,), terms = self.updates(activations, code, [terms]), []
            out = self.multiply(activations, code, update)
        elif torch.compiler.is_compiling():
            out = functional.linear(x, self.decode(x.dtype), bias)
        elif (code := self.code_on(device)).dtype is None or not x.numel():
            out = PlainInputProduct.apply(x, bias, self)
        else:
            (out,), terms = multiply_with_gradients(Activations(x), [self], code, [terms]), []
        out = add_low_rank(out, x, terms) if terms else out
        return out if is_batch else out.view(*shape[:-1], self.out_features)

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
