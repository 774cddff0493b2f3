"""How a quantized module holds its weight.

The payload is plain integer parameters: `qweight` (bytes) and, where needed, `scale` (float32 viewed as int32).
Offloading, sharding and saving then move them like any parameter, and `.to(dtype)` leaves them alone.
`weight` is a read-only stand-in with the logical shape and dtype, because much host code looks at those.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn, Self

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only


def packed_key(key: str) -> str:
    """The state dict key that holds a packed layer's bytes, given the key of the dense layer's weight."""
    return key.removesuffix("weight") + "qweight"


def _refuse_write() -> NoReturn:
    raise RuntimeError(
        "A quantized layer's weight cannot be changed in place: the change would be rounded away. "
        "Call model.dequantize() first, or keep the change as a LoRA adapter."
    )


class WeightProxy(torch.Tensor):
    """Has the weight's shape, dtype and device at no cost, and decodes the weight when its values are used."""

    layer: PackedWeight
    _is_hf_initialized = True  # Or transformers fills it with random numbers.
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: type[WeightProxy], layer: PackedWeight) -> WeightProxy:
        proxy = torch.Tensor._make_wrapper_subclass(
            cls, layer.weight_shape, dtype=layer.compute_dtype, device=layer.qweight.device
        )
        proxy.layer = layer
        return proxy

    @property
    def data(self) -> torch.Tensor:
        return self

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        _refuse_write()

    def __setitem__(self, index: Any, value: Any) -> None:
        _refuse_write()

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if func is torch.ops.aten.detach.default:
            return cls(args[0].layer)
        if func._schema.is_mutable and any(isinstance(x, cls) for x in tree_leaves((args[0], kwargs.get("out")))):
            _refuse_write()
        args, kwargs = tree_map_only(cls, lambda proxy: proxy.layer.dense_weight(), (args, kwargs))
        return func(*args, **kwargs)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"{self.layer.format} weight of shape {tuple(self.shape)}, as {self.dtype} on {self.device}"


class PackedWeight(nn.Module):
    """The part that quantized linear layers and embeddings share."""

    dense_class: type[nn.Module]
    format: str
    weight_shape: tuple[int, int]
    compute_dtype: torch.dtype
    qweight: nn.Parameter
    scale: nn.Parameter | None

    def _init_payload(
        self, format: str, shape: tuple[int, int], row_bytes: int, scaled: bool, dtype: torch.dtype
    ) -> None:
        """Start with the payload on the meta device, for the loader to fill."""

        def empty(*size: int, dtype: torch.dtype) -> nn.Parameter:
            return nn.Parameter(torch.empty(size, dtype=dtype, device="meta"), requires_grad=False)

        self.format, self.weight_shape, self.compute_dtype = format, shape, dtype
        self.qweight = empty(shape[0], row_bytes, dtype=torch.uint8)
        self.register_parameter("scale", empty(shape[0], dtype=torch.int32) if scaled else None)
        self.loaded = False
        self._is_hf_initialized = True

    def decode(self, qweight: torch.Tensor, scale: torch.Tensor | None, dtype: torch.dtype) -> torch.Tensor:
        raise NotImplementedError

    def decode_obstacle(self, device: torch.device) -> str | None:
        """Why torch decodes this weight on `device` and not a Triton kernel, or None."""
        raise NotImplementedError

    def dense_weight(self) -> torch.Tensor:
        return self.decode(self.qweight, self.scale, self.compute_dtype)

    @property
    def weight(self) -> torch.Tensor:
        return self.dense_weight() if torch.compiler.is_compiling() else WeightProxy(self)

    def make_dense(self) -> None:
        """Become the plain module, in place, so that adapters and other references to it stay valid."""
        weight = self.dense_weight()
        del self.qweight, self.scale, self.format, self.weight_shape, self.compute_dtype, self.loaded
        self.__class__ = self.dense_class  # type: ignore[assignment]
        self._parameters = {"weight": nn.Parameter(weight), **self._parameters}

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        self.compute_dtype = fn(torch.empty(0, dtype=self.compute_dtype)).dtype
        return super()._apply(fn, recurse)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        # An empty `weight` makes a load without this package fail on its shape, where a missing one would only
        # warn. FLUX.1's LoRA loader reads the key too. While loading, the hosts would look for its parameter.
        if self.loaded:
            destination[prefix + "weight"] = torch.empty(0, dtype=self.compute_dtype)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        if prefix + "weight" in state_dict and state_dict[prefix + "weight"].numel() == 0:
            del state_dict[prefix + "weight"]
        super()._load_from_state_dict(state_dict, prefix, *args)
