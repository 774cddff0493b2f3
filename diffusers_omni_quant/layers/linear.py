"""The forward pass of a quantized linear layer, with any fused adapters beside the packed weight."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self, cast

import torch
from torch import nn
from torch.nn import functional

from ..kernels import fp8_gemm as gemm
from ..kernels.accumulate import add_product
from ..kernels.activate import quantize_tokens
from ..kernels.joint_gemm import joint_gemm
from .base import PackedWeight

LOW_RANK_KEYS = ("delta_down", "delta_up")  # Without "lora" in them, or peft takes them for its own.


class LowRank(NamedTuple):
    """The weight change `scaling * up @ down`."""

    down: torch.Tensor
    up: torch.Tensor
    scaling: float = 1.0


class Activations:
    """The [batch, tokens, width] input of one or more projections, which is quantized at most once."""

    def __init__(self, values: torch.Tensor, scales: torch.Tensor | None = None, dtype: torch.dtype | None = None):
        self.dtype = dtype or values.dtype
        self.dense = values  # Only FP8 products are given activations that come with scales.
        self._quantized = None if scales is None else _as_matrices(values, scales)

    def quantized(self) -> tuple[torch.Tensor, torch.Tensor]:
        """E4M3 values and their scales, with a row for each token."""
        if self._quantized is None:
            self._quantized = _as_matrices(*quantize_tokens(self.dense))
        return self._quantized


def _as_matrices(values: torch.Tensor, scales: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return values.view(-1, values.shape[2]), scales.view(-1, 1)


def add_low_rank(out: torch.Tensor, x: torch.Tensor, terms: Sequence[LowRank]) -> torch.Tensor:
    """Add the terms' effect on `x` to a fresh `out`, inside the second product where gradients allow."""
    for down, up, scaling in terms:
        hidden = functional.linear(x, down.to(x.device, x.dtype)).flatten(0, -2)
        if isinstance(scaling, torch.Tensor):  # Hot-swapping makes it one, so that a new value compiles nothing.
            hidden, scaling = hidden * scaling.to(hidden), 1.0
        rows, up = out.view(-1, out.shape[-1]), up.to(x.device, x.dtype).t()
        out = add_product(rows, hidden, up, scaling).view(out.shape)
    return out


def _cast(bias: torch.Tensor | None, dtype: torch.dtype) -> torch.Tensor | None:
    return bias if bias is None or bias.dtype == dtype else bias.to(dtype)


def joint_product(
    layers: Sequence[QuantizedLinear], values: torch.Tensor, scales: torch.Tensor
) -> Sequence[torch.Tensor]:
    """Each layer's `fp8_product` of the same quantized input, as slices of one bfloat16 tensor."""
    weights, widths = [layer.fp8_weight() for layer in layers], [layer.out_features for layer in layers]
    weight_scales = [cast(torch.Tensor, layer.scale) for layer in layers]
    biases, filled = [layer.bias for layer in layers], []
    if any(bias is not None for bias in biases):
        for bias, width in zip(biases, widths, strict=True):
            filled.append((scales.new_zeros(width) if bias is None else bias).bfloat16())
    return joint_gemm(values, scales, weights, weight_scales, filled).split_with_sizes(widths, -1)


class _FrozenProduct(torch.autograd.Function):
    """Keeps the packed weight for the backward pass; autograd would keep every decoded one."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, bias: torch.Tensor | None, layer: QuantizedLinear) -> torch.Tensor:
        ctx.decode = layer.decode
        ctx.save_for_backward(layer.qweight, layer.scale)
        # Autograd forbids changing a view that a Function returns, and callers do add in place.
        return layer.product(Activations(x), bias).clone()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, torch.Tensor | None, None]:
        for_input, for_bias, _ = ctx.needs_input_grad
        return (
            gradient @ ctx.decode(*ctx.saved_tensors, gradient.dtype) if for_input else None,
            gradient.sum((0, 1)) if for_bias else None,
            None,
        )


class QuantizedLinear(PackedWeight, nn.Linear):  # type: ignore[override]
    dense_class = nn.Linear

    def __init__(self, dense: nn.Linear, format: str, row_bytes: int, scaled: bool, fp8_matmul: bool) -> None:
        nn.Module.__init__(self)
        self.in_features, self.out_features = dense.in_features, dense.out_features
        self._init_payload(format, (self.out_features, self.in_features), row_bytes, scaled, dense.weight.dtype)
        self.register_parameter("bias", dense.bias)
        self.fp8_matmul = fp8_matmul
        # Not parameters: adapters get fused after offloading hooks have listed those.
        self.low_rank: list[LowRank] = []

    def fp8_weight(self) -> torch.Tensor:
        """The weight divided by `scale`, in E4M3."""
        raise NotImplementedError

    def fp8_obstacle(self, device: torch.device) -> str | None:
        if self.in_features % gemm.ALIGNMENT or self.out_features % gemm.ALIGNMENT:
            return f"an FP8 product needs widths that are multiples of {gemm.ALIGNMENT}"
        return gemm.fp8_obstacle(device)

    def runs_fp8(self, device: torch.device) -> bool:
        return self.fp8_matmul and self.fp8_obstacle(device) is None

    def product(self, x: Activations, bias: torch.Tensor | None) -> torch.Tensor:
        """The packed weight's part of the output, with no gradient."""
        if self.runs_fp8(x.dense.device) and x.dense.numel():
            return self.fp8_product(x, bias)
        return functional.linear(x.dense, self.decode(self.qweight, self.scale, x.dtype), _cast(bias, x.dtype))

    def fp8_product(self, x: Activations, bias: torch.Tensor | None) -> torch.Tensor:
        scale = self._parameters["scale"]  # An attribute's detour through `Module.__getattr__` shows in a profile.
        assert scale is not None
        batch, tokens, _ = x.dense.shape
        out = gemm.fp8_gemm(*x.quantized(), self.fp8_weight(), scale.view(torch.float32), _cast(bias, x.dtype), x.dtype)
        return out.view(batch, tokens, self.out_features)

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
            out = self.product(Activations(x), bias)
        elif torch.compiler.is_compiling():
            out = functional.linear(x, self.decode(self.qweight, self.scale, x.dtype), bias)
        else:
            out = _FrozenProduct.apply(x, bias, self)
        return add_low_rank(out, x, self.low_rank).view(*input.shape[:-1], self.out_features)

    def dense_weight(self) -> torch.Tensor:
        if not self.low_rank:
            return super().dense_weight()
        weight = self.decode(self.qweight, self.scale, torch.float32)
        for down, up, scaling in self.low_rank:
            weight.addmm_(up.to(weight), down.to(weight), alpha=scaling)
        return weight.to(self.compute_dtype)

    def make_dense(self) -> None:
        super().make_dense()
        del self.low_rank, self.fp8_matmul

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        self.low_rank = [LowRank(fn(down), fn(up), scaling) for down, up, scaling in self.low_rank]
        return super()._apply(fn, recurse)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for index, term in enumerate(self.low_rank if self.loaded else ()):
            for key, tensor in zip(LOW_RANK_KEYS, term, strict=False):
                destination[f"{prefix}{key}_{index}"] = tensor

    def take_low_rank(self, take: Callable[[str], torch.Tensor | None]) -> None:
        """Replace the fused adapters with those of a state dict; `take` looks up a key below this layer."""
        self.low_rank = []
        while True:
            down, up = (take(f"{key}_{len(self.low_rank)}") for key in LOW_RANK_KEYS)
            if down is None or up is None:
                return
            self.low_rank.append(LowRank(down, up))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        if prefix + "qweight" in state_dict:
            self.take_low_rank(lambda key: state_dict.pop(prefix + key, None))
        super()._load_from_state_dict(state_dict, prefix, *args)

    def extra_repr(self) -> str:
        return f"{nn.Linear.extra_repr(self)}, format={self.format}"
