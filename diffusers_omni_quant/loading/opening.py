"""Where a model's tensors come from: the file that its config names, or else its own checkpoint."""

from __future__ import annotations

import functools
import logging
import math
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch

from .. import ggml
from ..common.errors import InputError, printable
from ..families import Family
from ..planning.configs import GGUF_SUFFIX, BaseConfig
from ..planning.saved import check_same_weights, was_made_by
from ..weights import sources
from ..weights.checkpoints.files import open_gguf, open_published, open_safetensors, open_shards
from ..weights.checkpoints.identifying import main_part
from ..weights.checkpoints.published import has_scales, model_in
from ..weights.checkpoints.stored import Checkpoint
from ..weights.sources.substitutes import PUBLISHED_FILES

logger = logging.getLogger(__name__)

_HUB_OPTIONS = ("token", "cache_dir", "local_files_only", "force_download")


def hub_arguments(kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of a `from_pretrained` call that say where the base repository's files are."""
    given = {key: kwargs.get(key) for key in (*_HUB_OPTIONS, "proxies", "revision", "subfolder")}
    # `token=False` means that the stored token is not to be sent.
    return {key: value for key, value in given.items() if value or (key == "token" and value is False)}


def hub_options(kwargs: Mapping[str, Any]) -> sources.HubOptions:
    return sources.HubOptions(**{key: kwargs[key] for key in _HUB_OPTIONS if kwargs.get(key) is not None})


def _open_whole(files: list[sources.File], suffix: str) -> Checkpoint:
    return open_gguf(files) if suffix == GGUF_SUFFIX else open_published(files)


def open_file(files: list[sources.File], suffix: str) -> Checkpoint:
    """The main model of a published file and its family, by the header. One on the Hub is not downloaded yet."""
    whole = _open_whole(files, suffix)
    prefix, whole.family = main_part(whole)
    return model_in(whole, prefix)


def _open_named(config: BaseConfig, family: Family, options: sources.HubOptions) -> Checkpoint:
    """The base repository's revision does not apply to a named file."""
    assert config.source is not None
    mmproj = getattr(config, "mmproj", None)
    if mmproj is not None and not family.has_mmproj:
        raise InputError(f"mmproj names {mmproj}, but a {family.name} model takes no mmproj file.")
    files = sources.locate(config.source, config.suffix, options)
    checkpoint, projector = _open_whole(files, config.suffix), None
    if mmproj is not None:
        projector = sources.locate(mmproj, GGUF_SUFFIX, options, mmproj=True)
    elif family.has_mmproj and config.suffix == GGUF_SUFFIX and not config.trim:
        projector = sources.projector_beside(files[0])
    if projector is not None:
        vision = open_gguf(projector)
        if vision.tensors.keys() & checkpoint.tensors.keys():
            raise InputError(f"{vision.name} holds a language model, not a vision tower. Name the mmproj file.")
        checkpoint.name += f" with {projector[0].name}"
        checkpoint.tensors |= vision.tensors
        checkpoint.files += vision.files
    return checkpoint


class Weights:
    """Nothing is opened until it is asked for. `names` are those that the model's library gives its weight files."""

    def __init__(
        self,
        config: BaseConfig | None,
        family: Family,
        location: Any,
        names: sources.WeightNames,
        kwargs: Mapping[str, Any],
    ) -> None:
        self._named = None if config is None or config.source is None else config
        self._family, self._location, self._names, self._kwargs = family, location, names, dict(kwargs)
        self.saved: BaseConfig | None = None
        """The config that the model was saved with, if it was quantized then and is now loaded with another."""

    def note_saved(self, recorded: Any, config: BaseConfig) -> None:
        """`recorded` is the `quantization_config` in the model's config. Another file replaces what that describes."""
        if not recorded or (self._named is not None and not was_made_by(recorded, config)):
            return
        folder = Path(self._location or "", self._kwargs.get("subfolder") or "")
        if self._named is not None:
            logger.warning(printable(f"{folder} was made from {config.file_name()}, so its own weights are loaded."))
        self.saved, self._named = check_same_weights(recorded, config, folder), None

    @functools.cached_property
    def _own(self) -> sources.SavedWeights:
        where = {key: self._kwargs.get(key) for key in ("subfolder", "revision", "variant", "use_safetensors")}
        return sources.find_weights(self._location, self._names, hub_options(self._kwargs), **where)

    @functools.cached_property
    def checkpoint(self) -> Checkpoint:
        if self._named is not None:
            return _open_named(self._named, self._family, hub_options(self._kwargs))
        return open_shards(self._own.files())

    def published(self) -> Checkpoint | None:
        """The named file, or else the model's own checkpoint if that was published with its weights scaled."""
        if self._named is None and "checkpoint" not in vars(self):
            if not has_scales(self.tensor_names()) or self._own.files()[0].suffix != ".safetensors":
                return None
            self.checkpoint = open_published(self._own.files())
        return self.checkpoint if self._named is not None or has_scales(self.checkpoint.tensors) else None

    def download_size(self) -> int:
        """What is still to be downloaded of the model's own checkpoint."""
        try:
            return self._own.store.missing_bytes([file.path for file in self._own.files()])
        except FileNotFoundError:
            return 0

    def substitute(self) -> str | None:
        """A published file that could stand for that checkpoint."""
        return PUBLISHED_FILES.get(str(self._location).lower(), {}).get(self._kwargs.get("subfolder") or "")

    def main_dtype(self) -> torch.dtype | None:
        """That of the largest dense tensor in the model's first file, if that shows without a download."""
        try:
            file = self._own.files()[0]
            tensors = open_safetensors(file).tensors.values() if file.suffix == ".safetensors" else ()
        except FileNotFoundError:
            return None
        dense = [each for each in tensors if each.format in ggml.FLOAT_TYPES]
        return ggml.FLOAT_TYPES[max(dense, key=lambda each: math.prod(each.shape)).format] if dense else None

    def tensor_names(self) -> Collection[str]:
        """Those of the model's own checkpoint, as far as they show without a download."""
        if "checkpoint" in vars(self):
            return self.checkpoint.tensors
        try:
            if self._own.index is not None:
                return self._own.index
            (file,) = self._own.files()
            if file.suffix == ".safetensors":
                return open_safetensors(file).tensors
            return self.checkpoint.tensors if file.is_local else ()
        except FileNotFoundError:  # A folder of configs alone can be planned. Loading it raises again.
            return ()
