"""Loads diffusers models."""

from __future__ import annotations

import inspect
import json
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from accelerate import init_empty_weights
from diffusers.configuration_utils import FrozenDict
from diffusers.quantizers import DiffusersQuantizer
from diffusers.utils import CONFIG_NAME, SAFETENSORS_WEIGHTS_NAME, logging
from torch import nn

from ..blueprint import Blueprint
from ..checkpoints.files import open_shards
from ..families import Family, family_named
from ..loader import Supplier, suppliers
from ..patterns import matches_any
from .configs import BaseConfig
from .planning import hub_arguments, open_source, refuse_if_quantized
from .quantizer import SharedQuantizer, current_request, requesting

_MODULATION = ("*_mod", "*modulation*", "adaLN*", "norm*.linear")


def family_of(model_class: type) -> Family:
    return family_named([base.__name__ for base in model_class.__mro__]) or Family(model_class.__name__, ())


def blueprint_of(model: Any) -> Blueprint:
    family = family_of(type(model))
    # A family's own list is complete; any other model gets the cautious rule.
    is_sensitive = (lambda name: False) if family.sensitive else _cautious_rule(model)
    # Wan and its descendants cast inputs to the dtype of such a module's first parameter, which must not be bytes.
    float32 = tuple(model._keep_in_fp32_modules or ())
    return Blueprint(model, family, is_sensitive, float32, converter=_converter(model), never_packed=float32)


def _cautious_rule(model: Any) -> Callable[[str], bool]:
    repeated = getattr(model, "_repeated_blocks", None)
    blocks = tuple(
        f"{name}."
        for name, module in model.named_modules()
        if (type(module).__name__ in repeated if repeated else isinstance(module, nn.ModuleList))
    )
    expressions = model._skip_layerwise_casting_patterns or ()
    return lambda name: (
        not name.startswith(blocks)
        or matches_any(_MODULATION, name)
        or any(re.search(expression, name) for expression in expressions)
    )


def _converter(model: Any) -> Callable[[dict[str, torch.Tensor]], Mapping[str, torch.Tensor]] | None:
    from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES as known

    entry = next((known[base.__name__] for base in type(model).__mro__ if base.__name__ in known), None)
    if entry is None:
        return None
    convert = entry["checkpoint_mapping_fn"]
    takes_config = any(
        p.name == "config" or p.kind is p.VAR_KEYWORD for p in inspect.signature(convert).parameters.values()
    )
    return lambda labels: convert(checkpoint=labels, **({"config": model.config} if takes_config else {}))


def read_config(
    model_class: Any, location: Any, config: BaseConfig | None, kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    """With a quantization config, the model's own must have none, unless a file replaces its weights."""
    model_config = dict(model_class.load_config(location, **hub_arguments(kwargs)))
    if config is not None:
        existing = model_config.pop("quantization_config", None)
        refuse_if_quantized(config.source is None and existing, Path(location, kwargs.get("subfolder") or ""))
    return model_config


def empty_model(model_class: Any, location: Any, config: BaseConfig | None, kwargs: Mapping[str, Any]) -> Any:
    model_config = read_config(model_class, location, config, kwargs)
    with init_empty_weights():
        return model_class.from_config(model_config)


def load(original: Callable[..., Any], model_class: Any, location: Any, config: BaseConfig, /, **kwargs: Any) -> Any:
    model_config, family = read_config(model_class, location, config, kwargs), family_of(model_class)
    checkpoint = current_request().rehearsed or open_source(config, family, kwargs)
    if checkpoint is None:
        with requesting():
            return original(model_class, location, quantization_config=config, **kwargs)

    model_config |= {setting: True for marker, setting in family.flags.items() if marker in checkpoint.tensors}
    for key in ("subfolder", "variant", "revision", "use_safetensors", "use_flashpack"):
        kwargs.pop(key, None)
    # No hook can redirect a checkpoint, so diffusers gets a folder with an empty one, and the quantizer the tensors.
    with tempfile.TemporaryDirectory() as folder, requesting(checkpoint=checkpoint):
        Path(folder, CONFIG_NAME).write_text(json.dumps(model_config))
        safetensors.torch.save_file({}, Path(folder, SAFETENSORS_WEIGHTS_NAME))
        result = original(model_class, folder, quantization_config=config, **kwargs)
    (result[0] if isinstance(result, tuple) else result).register_to_config(_name_or_path=location)
    return result


class _LazyStateDict(Mapping[str, torch.Tensor]):
    def __init__(self, entries: Mapping[str, Supplier], to_cpu: bool, label: str) -> None:
        self.entries, self.to_cpu, self.label = entries, to_cpu, label

    def __getitem__(self, name: str) -> torch.Tensor:
        tensor = self.entries[name]()
        # diffusers copies with non_blocking=True, which off a GPU would pin the memory and not wait.
        return tensor.cpu() if self.to_cpu else tensor

    def __contains__(self, name: object) -> bool:
        return name in self.entries

    def __iter__(self) -> Iterator[str]:
        return iter(logging.tqdm(self.entries, desc=self.label, unit="tensor", delay=1))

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
        self._entries: dict[str, Supplier] = {}
        self._to_cpu = True

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        self._to_cpu = not isinstance(device_map, Mapping) or any(
            str(d) in ("cpu", "disk") for d in device_map.values()
        )

    def kept_in_float32(self, model: Any, dtype: torch.dtype) -> list[str]:
        return list(model._keep_in_fp32_modules or ())

    def maybe_update_loaded_keys(self, loaded_keys: list[str], checkpoint_files: list[str]) -> list[str]:
        self._files = checkpoint_files
        return []

    def update_missing_keys(self, model: Any, missing_keys: list[str], prefix: str) -> list[str]:
        return []  # `convert` has already raised for any.

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        checkpoint = current_request().checkpoint or open_shards(self._files)
        model._fix_state_dict_keys_on_load(checkpoint.tensors)
        tensors = self.convert(blueprint_of(model), checkpoint, model.dtype)
        self._entries = suppliers(model, tensors, self.quantization_config.backend(), checkpoint.name)
        self._label, self._files = f"Loading {type(model).__name__}", []
        model.register_to_config(quantization_config=self.quantization_config)

    def maybe_update_state_dict(self, state_dict: dict[str, Any]) -> Mapping[str, torch.Tensor]:
        """In place of the first shard, the whole model; in place of the others, nothing."""
        entries, self._entries = self._entries, {}
        return _LazyStateDict(entries, self._to_cpu, self._label) if entries else {}

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> None:
        self.finish(model)

    def _dequantize(self, model: Any) -> Any:
        self.make_dense(model)
        model._internal_dict = FrozenDict({k: v for k, v in model.config.items() if k != "quantization_config"})
        del model.quantization_method
        return model
