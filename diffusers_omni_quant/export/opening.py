"""Finds the transformer to export in a folder or repository."""

from __future__ import annotations

import os
import warnings
from typing import Any

import diffusers
import torch

from ..common.errors import InputError
from ..common.strict_json import parse_json
from ..hosts.diffusers import models as diffusers_models
from ..loading.load import Load
from ..planning.configs import BaseConfig
from ..weights import sources
from ..weights.checkpoints.stored import Stored
from ..weights.sources.stores import Repository


def warn_of_second_transformer(exists: bool) -> None:
    if exists:
        warnings.warn(
            "A file holds one transformer, so this one leaves out the pipeline's transformer_2. "
            "Export that to a second file, naming the model or its folder as the source.",
            stacklevel=4,
        )


def open_source(source: str | os.PathLike[str]) -> tuple[Any, Any, str, bool]:
    """The transformer's class, location and subfolder, and whether it is quantized."""
    store = sources.store_at(source, None, sources.HubOptions())
    subfolder = "transformer" if store.has("model_index.json") else ""
    warn_of_second_transformer(store.has("transformer_2/config.json"))
    path = f"{subfolder}/config.json".lstrip("/")
    settings = parse_json(store.fetch(path).read_bytes(), store.locate(path)) if store.has(path) else {}
    model_class: Any = getattr(diffusers, str(settings.get("_class_name")), None)
    if diffusers.ModelMixin not in getattr(model_class, "__mro__", ()):
        raise InputError(f"{source} is neither a diffusers transformer nor a pipeline that has one.")
    location = source if isinstance(store, Repository) else str(store)
    return model_class, location, subfolder, bool(settings.get("quantization_config"))


def plan_of(model_class: Any, location: Any, subfolder: str, config: BaseConfig) -> Load:
    return Load(config, *diffusers_models.build(model_class, location, config, {"subfolder": subfolder}))


def finite(name: str, stored: Stored, dtype: torch.dtype) -> torch.Tensor:
    values = stored.read().to(dtype)
    if not bool(values.isfinite().all()):
        raise InputError(f"Cannot export {name}: it has values that are not finite.")
    return values
