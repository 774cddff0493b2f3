"""How a quantized module holds its weight.

The payload is plain integer tensors: the parameter `qweight` (bytes) and, where needed, `scale` (float32 viewed as
int32). Offloading, sharding and saving then move them like any other, and `.to(dtype)` leaves them alone. `scale` is a
buffer because QLoRA recipes convert every 1-D parameter to float32, by value.
`weight` is a read-only stand-in with the logical shape and dtype, because much of diffusers looks at those.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NoReturn, Self

import torch
from torch import nn

from ..common.private import tree_leaves, tree_map_only
from ..formats import FORMATS, Payload
from ..kernels.rows import RowCode

_wants_dense_state: ContextVar[bool] = ContextVar("wants_dense_state", default=False)


@contextlib.contextmanager
def dense_state_dicts() -> Iterator[None]:
    """Meanwhile `state_dict()` reads like the dense model's. Each weight is decoded when its values are used."""
    token = _wants_dense_state.set(True)
    try:
        yield
    finally:
        _wants_dense_state.reset(token)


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

    layer: Any
    _is_hf_initialized = True  # Or transformers fills it with random numbers.
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: type[WeightProxy], layer: Any, like: torch.Tensor | None = None) -> WeightProxy:
        """`like` gives the dtype and device, for a layer that has no payload of its own."""
        dtype, device = (layer.compute_dtype, layer.qweight.device) if like is None else (like.dtype, like.device)
        proxy = torch.Tensor._make_wrapper_subclass(cls, layer.weight_shape, dtype=dtype, device=device)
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
            return cls(args[0].layer, args[0])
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
    """A key of `FORMATS`. The name pickles, and `torch.compile` guards on it cheaply."""
    code: RowCode
    """What the layer's product takes."""
    weight_shape: tuple[int, int]
    compute_dtype: torch.dtype
    qweight: nn.Parameter
    scale: torch.Tensor | None
    origin: Any = None
    """The `Extent` of the file that `qweight` was read from, so that placement need not keep it in memory."""

    def _init_payload(self, dense: torch.Tensor, format: str, code: RowCode) -> None:
        """Start with the payload on the meta device, for the loader to fill."""
        rows, columns = dense.shape
        self.format, self.code, self.weight_shape, self.compute_dtype = format, code, (rows, columns), dense.dtype
        qweight = torch.empty(rows, FORMATS[format].row_bytes(columns), dtype=torch.uint8, device="meta")
        self.qweight = nn.Parameter(qweight, requires_grad=False)
        scale = torch.empty(rows, dtype=torch.int32, device="meta")
        self.register_buffer("scale", scale if FORMATS[format].has_scale(columns, code) else None)
        self.loaded = False
        self._is_hf_initialized = True

    def payload(self) -> Payload:
        # Read as attributes, each would first fail the ordinary lookup, and small blocks wait for the CPU.
        scale, qweight = self._buffers["scale"], self._parameters["qweight"]
        assert qweight is not None
        return Payload(qweight, None if scale is None else scale.view(torch.float32))

    def decode(self, dtype: torch.dtype) -> torch.Tensor:
        return FORMATS[self.format].decode(self.payload(), dtype)

    def dense_weight(self) -> torch.Tensor:
        return self.decode(self.compute_dtype)

    @property
    def weight(self) -> torch.Tensor:
        return self.dense_weight() if torch.compiler.is_compiling() else WeightProxy(self)

    def make_dense(self) -> None:
        """Become the plain module, in place, so that adapters and other references to it stay valid."""
        weight = self.dense_weight()
        del self.qweight, self.scale, self.format, self.code, self.weight_shape, self.compute_dtype, self.loaded
        vars(self).pop("origin", None)
        self.__class__ = self.dense_class  # type: ignore[assignment]
        self._parameters = {"weight": nn.Parameter(weight), **self._parameters}

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        self.compute_dtype = fn(torch.empty(0, dtype=self.compute_dtype)).dtype
        return super()._apply(fn, recurse)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        # An empty `weight` makes a load without this package fail on its shape, where a missing one would only
        # warn. FLUX.1's LoRA loader reads the key too. While loading, the libraries would look for its parameter.
        if self.loaded:
            destination[prefix + "weight"] = torch.empty(0, dtype=self.compute_dtype)
            destination.update({prefix + key: tensor for key, tensor in self._extra_state().items()})
        if _wants_dense_state.get():
            for key in ("qweight", *self._buffers, *self._extra_state()):
                destination.pop(prefix + key, None)
            destination[prefix + "weight"] = self.weight

    def _extra_state(self) -> dict[str, torch.Tensor]:
        return {}

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        if prefix + "weight" in state_dict and state_dict[prefix + "weight"].numel() == 0:
            del state_dict[prefix + "weight"]
        if prefix + "qweight" in state_dict:
            self.origin = None
            if self.qweight.is_cpu and not self.qweight.untyped_storage().resizable():  # Perhaps mapped read-only.
                self.qweight.data = self.qweight.data.clone()
        super()._load_from_state_dict(state_dict, prefix, *args)


def packed_layers(model: nn.Module) -> dict[str, PackedWeight]:
    return {name: module for name, module in model.named_modules() if isinstance(module, PackedWeight)}
