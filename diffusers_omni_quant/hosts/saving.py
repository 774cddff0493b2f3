"""What `save_pretrained` needs besides the hosts' own work."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from diffusers.configuration_utils import ConfigMixin, FrozenDict
from torch import nn

from ..errors import InputError
from ..layers import Absent, packed_layers
from .quantizer import SharedQuantizer, models_of, offload_groups


def quantized_models(saved: Any) -> list[Any]:
    models = models_of(saved).values()
    return [model for model in models if isinstance(getattr(model, "hf_quantizer", None), SharedQuantizer)]


def check_whole(saved: Any) -> None:
    """Only a quantization config records absent parts. Without one, a load would fill them with random numbers."""
    for model in models_of(saved).values():
        if not quantized_models(model) and any(isinstance(module, Absent) for module in model.modules()):
            raise InputError(
                f"{type(model).__name__} was loaded without some of its parts, and cannot be saved once dequantized. "
                "Save it quantized, or load it whole."
            )


def check_savable(model: Any) -> None:
    layers = packed_layers(model)
    # transformers saves only the adapter in this state, which works.
    if isinstance(model, ConfigMixin) and any(name.endswith(".base_layer") for name in layers):
        raise InputError(
            f"{type(model).__name__} has adapters attached, and would not load again. Call unload_lora_weights() "
            "before saving, after fuse_lora() if their effect should stay."
        )
    # transformers fetches what its own device map has offloaded. Group offloading to disk leaves uninitialized memory.
    fetches = not isinstance(model, ConfigMixin) and len(set(getattr(model, "hf_device_map", {}).values())) > 1
    on_meta = any(layer.qweight.is_meta for layer in layers.values())
    if (on_meta and not fetches) or any(group.offload_to_disk_path for group in offload_groups(model)):
        raise InputError(f"{type(model).__name__} is offloaded layer by layer or to disk. Save it before offloading.")


@contextlib.contextmanager
def without_local_paths(saved: Any) -> Iterator[None]:
    """diffusers writes the folder that each model came from into its config."""
    owners = [saved] if isinstance(saved, nn.Module) else [saved, *saved.components.values()]
    local = [
        (owner, owner._internal_dict)
        for owner in owners
        if isinstance(owner, ConfigMixin) and _is_local(owner.config.get("_name_or_path"))
    ]
    for owner, config in local:
        owner._internal_dict = FrozenDict({key: value for key, value in config.items() if key != "_name_or_path"})
    try:
        yield
    finally:
        for owner, config in local:
            owner._internal_dict = config


def _is_local(name: Any) -> bool:
    return bool(name) and (Path(name).is_absolute() or Path(name).exists())


@contextlib.contextmanager
def removing_stale_weights(folder: str | os.PathLike[str]) -> Iterator[None]:
    """Saving shards over one file, or one file over shards, leaves the old entry point, and a load may pick it."""

    def entry_points() -> dict[Path, tuple[int, int]]:
        files = (path for path in Path(folder).glob("*.safetensors*") if "-of-" not in path.name)
        return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in files if path.exists()}

    before = entry_points()
    yield
    after = entry_points()
    for path in (path for path in after if after[path] != before.get(path)):
        name = path.name.removesuffix(".index.json")
        rival = path.with_name(f"{name}.index.json" if name == path.name else name)
        if rival in after and after[rival] == before.get(rival):
            rival.unlink()
