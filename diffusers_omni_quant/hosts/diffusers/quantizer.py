"""The quantizer that diffusers calls while it loads a model."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from diffusers.configuration_utils import FrozenDict
from diffusers.quantizers import DiffusersQuantizer
from diffusers.utils import logging

from ...common.cpu_memory import to_host
from ...loading.applying import Supplier
from ...planning.configs import BaseConfig
from ..quantizer import SharedQuantizer
from .models import blueprint_of


class _LazyStateDict(Mapping[str, torch.Tensor]):
    def __init__(self, model: Any, entries: Mapping[str, Supplier], to_cpu: bool) -> None:
        self.model, self.entries, self.to_cpu = model, entries, to_cpu

    def __getitem__(self, name: str) -> torch.Tensor:
        tensor = self.entries[name]()
        if not self.to_cpu:
            return tensor
        # diffusers copies with non_blocking=True, which off a GPU would pin the memory and not wait.
        tensor, (owner, _, last) = to_host(tensor), name.rpartition(".")
        # It also writes the buffers of a module on "disk" there, and then expects them in memory.
        if last in dict((module := self.model.get_submodule(owner)).named_buffers(recurse=False)):
            setattr(module, last, tensor)
        return tensor

    def __contains__(self, name: object) -> bool:
        return name in self.entries

    def __iter__(self) -> Iterator[str]:
        return iter(logging.tqdm(self.entries, desc=f"Loading {type(self.model).__name__}", unit="tensor", delay=1))

    def __len__(self) -> int:
        return len(self.entries)


class OmniDiffusersQuantizer(SharedQuantizer, DiffusersQuantizer):
    """Reads the checkpoint itself, a few rows at a time: the shards that diffusers maps would stay resident."""

    use_keep_in_fp32_modules = True
    supports_parallel_loading = False
    is_serializable = True

    def __init__(self, quantization_config: BaseConfig, **kwargs: Any) -> None:
        DiffusersQuantizer.__init__(self, quantization_config, **kwargs)
        self.require_plan_if_saved()
        self._files: list[str] = []
        self._pending: tuple[Any, dict[str, Supplier]] | None = None
        self._to_cpu = True

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        self._to_cpu = not isinstance(device_map, Mapping) or any(
            str(d) in ("cpu", "disk") for d in device_map.values()
        )

    def maybe_update_loaded_keys(self, loaded_keys: list[str], checkpoint_files: list[str]) -> list[str]:
        self._files = checkpoint_files
        return []

    def update_missing_keys(self, model: Any, missing_keys: list[str], prefix: str) -> list[str]:
        return []  # `convert` has already raised for any.

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        files, self._files = self._files, []
        self._pending = model, self.convert(model, blueprint_of, files)
        model.register_to_config(quantization_config=self.quantization_config)

    def adopt(self, blueprint: Any) -> None:
        blueprint.model.register_to_config(quantization_config=self.quantization_config)
        super().adopt(blueprint)

    def maybe_update_state_dict(self, state_dict: dict[str, Any]) -> Mapping[str, torch.Tensor]:
        """In place of the first shard, the whole model; in place of the others, nothing."""
        pending, self._pending = self._pending, None
        return {} if pending is None else _LazyStateDict(*pending, self._to_cpu)

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> None:
        self.finish(model)

    def _dequantize(self, model: Any) -> Any:
        self.make_dense(model)
        model._internal_dict = FrozenDict({k: v for k, v in model.config.items() if k != "quantization_config"})
        del model.quantization_method
        return model
