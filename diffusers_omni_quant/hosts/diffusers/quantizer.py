"""The quantizer that diffusers calls while it loads a model."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from diffusers.quantizers import DiffusersQuantizer
from torch import nn

from ...planning.configs import BaseConfig
from ..arrival import Arrival
from ..models import drop_from_config
from ..quantizer import SharedQuantizer
from .models import blueprint_of


class _LazyStateDict(Mapping[str, torch.Tensor]):
    def __init__(self, model: Any, arrival: Arrival) -> None:
        self.model, self.arrival = model, arrival

    def __getitem__(self, name: str) -> torch.Tensor:
        tensor, (owner, _, last) = self.arrival.take(name), name.rpartition(".")
        # diffusers writes the buffers of a module on "disk" there, and then expects them in memory.
        if tensor.is_cpu and last in dict((module := self.model.get_submodule(owner)).named_buffers(recurse=False)):
            setattr(module, last, tensor)
        return tensor

    def __contains__(self, name: object) -> bool:
        return name in self.arrival.keys

    def __iter__(self) -> Iterator[str]:
        with contextlib.closing(self.arrival):  # Also if diffusers' loop is interrupted.
            yield from self.arrival.keys
            self.arrival.check()

    def __len__(self) -> int:
        return len(self.arrival.keys)


class OmniDiffusersQuantizer(SharedQuantizer, DiffusersQuantizer):
    """Reads the checkpoint itself, a few rows at a time: the shards that diffusers maps would stay resident."""

    use_keep_in_fp32_modules = True
    supports_parallel_loading = False
    is_serializable = True

    def __init__(self, quantization_config: BaseConfig, **kwargs: Any) -> None:
        DiffusersQuantizer.__init__(self, quantization_config, **kwargs)
        self._files: list[str] = []
        self._pending: _LazyStateDict | None = None

    def maybe_update_loaded_keys(self, loaded_keys: list[str], checkpoint_files: list[str]) -> list[str]:
        self._files = checkpoint_files
        return []

    def update_missing_keys(self, model: Any, missing_keys: list[str], prefix: str) -> list[str]:
        return []  # `convert` has already raised for any.

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        files, self._files = self._files, []
        self._pending = _LazyStateDict(model, self.convert(model, blueprint_of, files))
        model.register_to_config(quantization_config=self.quantization_config)

    def adopt(self, blueprint: Any) -> None:
        blueprint.model.register_to_config(quantization_config=self.quantization_config)
        super().adopt(blueprint)

    def maybe_update_state_dict(self, state_dict: dict[str, Any]) -> Mapping[str, torch.Tensor]:
        """In place of the first shard, the whole model; in place of the others, nothing."""
        pending, self._pending = self._pending, None
        return {} if pending is None else pending

    def check_if_quantized_param(self, *args: Any, **kwargs: Any) -> bool:
        """This is how diffusers lets a quantizer put a tensor into the model, and so keep it from moving."""
        return self._arrival is not None and self._arrival.is_placed

    def create_quantized_param(self, model: Any, value: torch.Tensor, name: str, *args: Any, **kwargs: Any) -> None:
        owner, _, last = name.rpartition(".")
        old = getattr(module := model.get_submodule(owner), last)
        setattr(module, last, nn.Parameter(value, old.requires_grad) if isinstance(old, nn.Parameter) else value)

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> None:
        self.finish(model)

    def _dequantize(self, model: Any) -> Any:
        self.make_dense(model)
        drop_from_config(model, "quantization_config")
        del model.quantization_method
        return model
