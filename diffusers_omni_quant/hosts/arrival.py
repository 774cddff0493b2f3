"""A model's weights on their way in, each made where diffusers, transformers or a placement wants it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from ..fusion import fused_blocks
from ..fusion.vae import is_known_unet
from ..loading.supply import Supply
from ..loading.warming import Warming
from ..placement import Landing
from ..weights.payload import work_device


class Arrival:
    def __init__(self, model: nn.Module, supply: Supply, landing: Landing | None, warming: Warming | None) -> None:
        """A `warming` that is given is a whole pipeline's, which waits for it after its last model."""
        self._supply, self._landing = supply, landing
        blocks = list(map(model.get_submodule, fused_blocks(model)))
        self._warming = warming or Warming([model], blocks, [model] if blocks and is_known_unet(model) else [])
        self._waits, self._has_begun = warming is None, False
        self.keys = list(supply.sources)
        """Of the state dict, in the order in which to take them."""
        self.is_placed = landing is not None
        """Then the tensors are in their places, and the library must not move them."""
        self.device_map: Any = None
        supply.destination = self._destination
        if landing is not None:
            supply.is_mapped = landing.is_mapped

    def _mapped_device(self, key: str) -> torch.device:
        """Where the library will put a tensor, or the CPU."""
        devices = self.device_map if isinstance(self.device_map, Mapping) else {}
        while key and key not in devices:
            key = key.rpartition(".")[0]
        device = devices.get(key, "cpu")
        is_cuda = torch.cuda.is_available() and (isinstance(device, int) or str(device).startswith("cuda"))
        return torch.device(device if is_cuda else "cpu")

    def _destination(self, key: str) -> torch.Tensor | torch.device:
        tensor = None if self._landing is None else self._landing.tensor_for(key)
        return self._mapped_device(key) if tensor is None else tensor

    def _gpu(self) -> torch.device | None:
        if self._landing is not None:
            return self._landing.device
        return next((device for device in map(self._mapped_device, self.keys) if device.type == "cuda"), None)

    @property
    def stays_on_cpu(self) -> bool:
        return self._gpu() is None

    def take(self, key: str) -> torch.Tensor:
        if not self._has_begun:
            self._has_begun = True
            self._warming.start(self._gpu() or work_device())
        if self._landing is not None:
            self._landing.before(key)
        return self._supply.take(key)

    def check(self) -> None:
        """Once every tensor has been taken."""
        self._supply.finish()

    def finish(self) -> None:
        self.check()
        if self._landing is not None:
            self._landing.finish()
        if self._waits:
            self._warming.wait()
        del self._supply.destination, self._supply.is_mapped  # The cycle would keep the model until the collector runs.

    def close(self) -> None:
        """Stops reading."""
        self._supply.close()
