"""The quantizer that diffusers calls while it loads a model."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from diffusers.configuration_utils import FrozenDict
from diffusers.quantizers import DiffusersQuantizer

from ...loading.supply import Supply
from ...planning.configs import BaseConfig
from ..quantizer import SharedQuantizer, Supplier
from .models import blueprint_of


class _LazyStateDict(Mapping[str, torch.Tensor]):
    def __init__(self, model: Any, entries: Mapping[str, Supplier], supply: Supply) -> None:
        self.model, self.entries, self.supply = model, entries, supply

    def __getitem__(self, name: str) -> torch.Tensor:
        tensor, (owner, _, last) = self.entries[name](), name.rpartition(".")
        # diffusers writes the buffers of a module on "disk" there, and then expects them in memory.
        if tensor.is_cpu and last in dict((module := self.model.get_submodule(owner)).named_buffers(recurse=False)):
            setattr(module, last, tensor)
        return tensor

    def __contains__(self, name: object) -> bool:
        return name in self.entries

    def __iter__(self) -> Iterator[str]:
        with contextlib.closing(self.supply):  # Also if diffusers' loop is interrupted.
            yield from self.entries
            self.supply.finish()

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
        return {} if pending is None or self._supply is None else _LazyStateDict(*pending, self._supply)

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> None:
        self.finish(model)

    def _dequantize(self, model: Any) -> Any:
        self.make_dense(model)
        model._internal_dict = FrozenDict({k: v for k, v in model.config.items() if k != "quantization_config"})
        del model.quantization_method
        return model
