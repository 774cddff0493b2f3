"""Supplies a planned model's state dict, whose entries are in final form and are made as the library asks."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Generator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..common.errors import InputError
from ..layers import PackedWeight, packed_layers
from ..weights.checkpoints.stored import PLAIN_TYPES, Stored
from ..weights.payload import Order, made, why_not_finite
from .applying import note_origin
from .progress import progress

Destination = Callable[[str], torch.Tensor | torch.device]
"""For a key of the state dict, the tensor to fill or the device to make one on."""


def _natural(name: str) -> list[tuple[bool, int, str]]:
    """transformers asks in this order, and it keeps each block's tensors together."""
    return [(False, int(part), "") if part.isdecimal() else (True, 0, part) for part in name.split(".")]


class Supply:
    """`tensors` are under the dense model's names. `complaint` words the error for one that is not finite."""

    def __init__(
        self,
        model: nn.Module,
        tensors: Mapping[str, Stored],
        ties: Mapping[str, str],
        complaint: Callable[[str, Stored], str],
    ) -> None:
        self.destination: Destination = lambda key: torch.device("cpu")
        self.is_mapped: Callable[[str], bool] = lambda key: False
        self.shows_progress = True
        self._model, self._tensors, self._complaint = model, tensors, complaint
        self._layers = {f"{name}.weight": layer for name, layer in packed_layers(model).items()}
        self._parameters = dict(model.named_parameters(remove_duplicate=False))
        sources = {self._key(name): name for name in tensors}
        # Layers that share their bytes each get the scales, since the libraries tie only parameters.
        for name, layer in self._layers.items():
            if layer.scale is not None and (source := ties.get(name, name)) in tensors and source in self._layers:
                sources.setdefault(name.removesuffix("weight") + "scale", source)
        self.sources = dict(sorted(sources.items(), key=lambda item: _natural(item[0])))
        """The stored tensor that each key is made from, in the order in which to ask for the keys."""
        self._ready: dict[str, torch.Tensor] = {}
        self._making: Generator[None] | None = None

    def _key(self, name: str) -> str:
        return name.removesuffix("weight") + "qweight" if name in self._layers else name

    def layout(self, key: str) -> tuple[tuple[int, ...], torch.dtype]:
        """Parameters come in their final dtype. The libraries have their own rules for buffers."""
        stored = self._tensors[name := self.sources[key]]
        if key != self._key(name):
            return (stored.rows,), torch.int32
        dtype = PLAIN_TYPES.get(stored.format, torch.float32)
        planned = self._parameters.get(key)
        if planned is not None and (name in self._layers or (dtype.is_floating_point and planned.is_floating_point())):
            return tuple(planned.shape), planned.dtype
        return stored.shape, torch.bfloat16 if stored.format.startswith("F8") else dtype

    def _empty(self, key: str) -> torch.Tensor:
        place, (shape, dtype) = self.destination(key), self.layout(key)
        if isinstance(place, torch.Tensor):
            return place if place.dtype == dtype and place.is_contiguous() else place.new_empty(shape, dtype=dtype)
        return torch.empty(shape, dtype=dtype, device=place if place.type == "cuda" else "cpu")

    def _order(self, name: str) -> Order:
        layer: PackedWeight | None = self._layers.get(name)
        empty = functools.partial(self._empty, self._key(name))
        return Order(self._tensors[name], empty, *(() if layer is None else (layer.format, layer.code)))

    def _mapped(self) -> dict[str, torch.Tensor]:
        """The dense tensors that stay in their files. They are copied on write, since users change such weights."""
        files: dict[str, Any] = {}
        found = {}
        for name, stored in self._tensors.items():
            if name in self._layers or stored.packed or stored.extent_of is None or not self.is_mapped(name):
                continue
            (shape, dtype), extent = self.layout(name), stored.extent_of(0)
            if dtype != PLAIN_TYPES[stored.format] or extent.offset % dtype.itemsize or not extent.is_current():
                continue
            if extent.path not in files:
                size = Path(extent.path).stat().st_size
                files[extent.path] = torch.UntypedStorage.from_file(extent.path, shared=False, nbytes=size)
            own = files[extent.path][extent.offset : extent.offset + math.prod(shape) * dtype.itemsize]
            found[name] = torch.empty(0, dtype=dtype, device="cpu").set_(own).view(shape)
        return found

    def _make(self) -> Generator[None]:
        """Yields whenever more is ready."""
        keys: dict[str, list[str]] = {}
        for key, name in self.sources.items():
            keys.setdefault(name, []).append(key)
        total = sum(torch.Size(shape).numel() * dtype.itemsize for shape, dtype in map(self.layout, self.sources))
        label = f"Loading {type(self._model).__name__}"
        unchecked: dict[str, torch.Tensor | bool] = {}
        with contextlib.ExitStack() as stack:
            advance = stack.enter_context(progress(label, total)) if self.shows_progress else lambda size: None
            mapped = self._mapped()
            advance(sum(tensor.nbytes for tensor in mapped.values()))
            self._ready |= mapped
            names = [name for name in keys if name not in mapped]
            results = stack.enter_context(contextlib.closing(made([self._order(name) for name in names], advance)))
            yield
            for name in names:
                self._ready[self._key(name)], scale, unchecked[name] = next(results)
                if not getattr(unchecked[name], "is_cuda", False):
                    self._check({name: unchecked.pop(name)})
                for key in (key for key in keys[name] if key != self._key(name)):
                    assert scale is not None
                    self._ready[key] = self._empty(key).copy_(scale.view(torch.int32))
                    advance(scale.nbytes)
                if name in self._layers:
                    note_origin(self._layers[name], self._tensors[name])
                yield
            self._check(unchecked)

    def _check(self, flags: Mapping[str, torch.Tensor | bool]) -> None:
        for name, is_finite in flags.items():
            if not is_finite:
                raise InputError(self._complaint(name, self._tensors[name]))

    def take(self, key: str) -> torch.Tensor:
        """Each key once. The tensor is not kept, so that the library can write it to disk and free it."""
        self._making = self._making or self._make()
        while key not in self._ready:
            next(self._making)
        return self._ready.pop(key)

    def finish(self) -> None:
        """Raises what the checks on a GPU have found."""
        for _ in self._making or ():
            pass
        self.close()

    def close(self) -> None:
        """Stops reading."""
        if self._making is not None:
            self._making.close()
        self._ready.clear()


def complaint_about(file: str, model: nn.Module) -> Callable[[str, Stored], str]:
    """For a checkpoint or a published file."""
    packed = {f"{name}.weight" for name in packed_layers(model)}

    def complaint(name: str, stored: Stored) -> str:
        if name in packed:
            return f"Cannot quantize {name} of {file}: {why_not_finite(stored)}"
        return f"{name} of {file} has scales that are not finite. Download it again."

    return complaint
