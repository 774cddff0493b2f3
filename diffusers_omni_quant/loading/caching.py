"""Keeps what a load has quantized, as `save_pretrained` would, and has the next load read that in place of rounding.

A load that misses first writes the entry, a tensor at a time, and then goes on as one that hits.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib.metadata
import json
import logging
import math
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from ..common.errors import InputError, printable
from ..common.sizes import size_text
from ..layers import packed_layers
from ..planning.blueprint import Blueprint
from ..planning.configs import BaseConfig, Method
from ..weights import cache
from ..weights.checkpoints.files import open_safetensors
from ..weights.checkpoints.stored import TYPE_NAMES, Checkpoint, Stored
from ..weights.payload import ROUNDING_VERSION, work_device
from ..weights.sources import File
from .saved import as_packed
from .supply import Supply

logger = logging.getLogger(__name__)

LARGE = 2**29  # Packed bytes. Less than that takes a second or two to round.

Layouts = Mapping[str, tuple[tuple[int, ...], torch.dtype]]


def pays(config: BaseConfig, blueprint: Blueprint) -> bool:
    """INT8 and FP8 are made as fast as their source can be read. A GGUF type takes several times as long."""
    size = sum(layer.qweight.nbytes for layer in packed_layers(blueprint.model).values())
    return config.quant_method == Method.GGUF and size >= LARGE


@functools.cache
def _release() -> str:
    return next((each.version for each in importlib.metadata.distributions(name="diffusers_omni_quant")), "")


def _identity(file: File) -> list[Any]:
    status = (path := file.download().resolve()).stat()
    return [str(path), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def _bytes(layout: tuple[tuple[int, ...], torch.dtype]) -> int:
    return math.prod(layout[0]) * layout[1].itemsize


class CachedModel:
    """A planned model's entry."""

    def __init__(self, blueprint: Blueprint, config: BaseConfig) -> None:
        self._blueprint, self._config, model = blueprint, config, blueprint.model
        is_encoder = not hasattr(model, "to_json_string")
        self._file_name = "model.safetensors" if is_encoder else "diffusion_pytorch_model.safetensors"
        settings = json.loads((model.config if is_encoder else model).to_json_string())  # type: ignore[union-attr, operator]
        self._settings = {
            key: value for key, value in settings.items() if key not in ("_name_or_path", "quantization_config")
        }

    def _key(self, files: Sequence[File], layouts: Layouts) -> str:
        """The settings and the release decide which stored rows become which layer's."""
        assert self._config.plan is not None
        parts = {
            "source": list(map(_identity, files)),
            "model": [self._blueprint.name, self._settings, self._blueprint.ties],
            "plan": self._config.plan.digest(),
            "tensors": {key: [shape, str(dtype)] for key, (shape, dtype) in layouts.items()},
            "rounding": [ROUNDING_VERSION, _release(), work_device().type],  # A GPU breaks some near-ties otherwise.
        }
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[: cache.KEY_LENGTH]

    def supply(self, source: Checkpoint, rounding: Supply) -> Supply | None:
        """One that reads the entry, which is made from `rounding` if need be. None if it cannot be written."""
        layouts = {key: rounding.layout(key) for key in rounding.sources}
        key = self._key(source.files, layouts)
        try:
            is_hit = (tensors := self._find(key, layouts)) is not None
            if tensors is None:
                with cache.only_writer():
                    tensors = self._find(key, layouts) or self._make(key, layouts, source, rounding)
        except OSError as error:
            if error.filename in [str(file.download()) for file in source.files]:
                raise
            logger.warning(printable(f"{self._blueprint.name} is not cached for the next start: {error}"))
            return None
        damaged = "is damaged in the cache. Run `omni-quant cache --clear`."
        supply = Supply(self._blueprint.model, tensors, {}, lambda name, stored: f"{name} of {source.name} {damaged}")
        supply.shows_progress = is_hit  # Or the bar has counted these bytes already.
        return supply

    def _find(self, key: str, layouts: Layouts) -> dict[str, Stored] | None:
        if (folder := cache.use(key, self._blueprint.model)) is None:
            return None
        try:
            stored = open_safetensors(File.at(folder / self._file_name)).tensors
        except (InputError, FileNotFoundError):
            return None
        found = {name: (each.shape, each.format) for name, each in stored.items()}
        if any(found.get(name) != (shape, TYPE_NAMES[dtype]) for name, (shape, dtype) in layouts.items()):
            return None
        return as_packed(packed_layers(self._blueprint.model), {name: stored[name] for name in layouts})

    def _make(self, key: str, layouts: Layouts, source: Checkpoint, rounding: Supply) -> dict[str, Stored]:
        layers, size = packed_layers(self._blueprint.model), sum(map(_bytes, layouts.values()))
        markers = {f"{name}.weight": ((0,), layer.compute_dtype) for name, layer in layers.items()}
        formats = ", ".join(sorted({layer.format for layer in layers.values()}))
        description = f"{self._blueprint.name} as {formats}, from {source.name}"
        with cache.adding(key, size, description) as folder, contextlib.closing(rounding):
            settings = self._settings | {"quantization_config": self._config.to_dict()}
            (folder / "config.json").write_text(json.dumps(settings, indent=2))
            _write(folder / self._file_name, {**layouts, **markers}, rounding)
        if (tensors := self._find(key, layouts)) is None:
            raise OSError(f"{cache.root() / key} does not read back as it was written")
        logger.warning(
            printable(f"Cached {description}, for the next start: {size_text(size)} in {cache.root() / key}")
        )
        return tensors


def _write(path: Path, layouts: Layouts, supply: Supply) -> None:
    """safetensors' own writer wants all the tensors at once. Here each is written while the next one is made."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for key, (shape, dtype) in sorted(layouts.items(), key=lambda item: -item[1][1].itemsize):  # Keeps each aligned.
        start, end = end, end + _bytes((shape, dtype))
        header[key] = {"dtype": TYPE_NAMES[dtype], "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file, ThreadPoolExecutor(1) as pool:

        def write(key: str, tensor: torch.Tensor) -> None:
            file.seek(8 + len(text) + header[key]["data_offsets"][0])
            file.write(tensor.reshape(-1).view(torch.uint8).numpy().data)

        writing: Future[Any] = pool.submit(file.write, len(text).to_bytes(8, "little") + text)
        for key in supply.sources:
            tensor = supply.take(key)
            writing.result()
            writing = pool.submit(write, key, tensor)
        writing.result()
    supply.finish()
