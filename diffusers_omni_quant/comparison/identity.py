"""What tells one model's weights from another's under the same name, so that a baseline is kept only for its own."""

from __future__ import annotations

import hashlib
import json
import os
from pathlib import Path
from typing import Any

import huggingface_hub
import torch

from ..common.strict_json import parse_json
from ..hosts.models import components_of, is_pipeline, models_of

_ADAPTER_SETTINGS = ("scaling", "active_adapters", "disable_adapters", "merged_adapters")


def identity_of(source: Any, local_files_only: bool) -> str:
    """Of a pipeline or a LoRA. A loaded pipeline may have changed since its load, so its values count."""
    if is_pipeline(source):
        return _digest(_loaded(source))
    if not (path := Path(source)).exists():
        snapshot = huggingface_hub.snapshot_download(
            os.fspath(source), allow_patterns=["*model_index.json"], local_files_only=local_files_only
        )
        return Path(snapshot).name  # The commit.
    statuses = {file.relative_to(path).as_posix(): file.stat() for file in _files(path) if file.is_file()}
    return _digest({name: (each.st_size, each.st_mtime_ns, each.st_ctime_ns) for name, each in statuses.items()})


def _files(path: Path) -> list[Path]:
    """Only those that a load may read: the folder may hold results too."""
    if path.is_file():
        return [path]
    if not (indexes := sorted(path.glob("*model_index.json"))):
        return [*path.glob("*.safetensors"), *path.glob("*.bin")]
    names = {name for index in indexes for name in parse_json(index.read_bytes(), str(index))}
    return [*indexes, *(file for name in sorted(names) for file in (path / name).glob("[!.]*"))]


def _loaded(pipe: Any) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, part in components_of(pipe).items():
        if isinstance(config := getattr(part, "config", None), dict):
            found[name] = [type(part).__name__, {key: value for key, value in config.items() if key[0] != "_"}]
    for name, model in models_of(pipe).items():
        for key, tensor in model.state_dict().items():
            values = tensor.cpu().flatten().contiguous().view(torch.uint8).numpy()
            found[f"{name}.{key}"] = hashlib.sha256(values.data).hexdigest()
        for key, module in model.named_modules():
            if hasattr(module, "base_layer"):
                found[f"{name}.{key}"] = [getattr(module, setting, None) for setting in _ADAPTER_SETTINGS]
    return found


def _digest(data: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(data, sort_keys=True, default=str).encode()).hexdigest()[:32]
