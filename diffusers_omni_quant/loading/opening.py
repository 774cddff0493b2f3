"""Where a model's tensors come from: the file that its config names, or else its own checkpoint."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any

from ..common.errors import InputError
from ..families import Family
from ..planning.configs import GGUF_SUFFIX, BaseConfig
from ..weights import sources
from ..weights.checkpoints.files import (
    encoders_in,
    model_prefix,
    open_gguf,
    open_safetensors,
    open_shards,
    under,
    without_prefix,
)
from ..weights.checkpoints.published import published_tensors
from ..weights.checkpoints.stored import Checkpoint, Stored

Likeness = Callable[[Mapping[str, Stored]], int]

_HUB_OPTIONS = ("token", "cache_dir", "local_files_only", "force_download")


def hub_arguments(kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of a `from_pretrained` call that say where the base repository's files are."""
    given = {key: kwargs.get(key) for key in (*_HUB_OPTIONS, "proxies", "revision", "subfolder")}
    # `token=False` means that the stored token is not to be sent.
    return {key: value for key, value in given.items() if value or (key == "token" and value is False)}


def hub_options(kwargs: Mapping[str, Any]) -> sources.HubOptions:
    return sources.HubOptions(**{key: kwargs[key] for key in _HUB_OPTIONS if kwargs.get(key) is not None})


def refuse_if_quantized(existing: Any, location: Any) -> None:
    if existing:
        method = existing.get("quant_method") if isinstance(existing, Mapping) else existing.quant_method
        raise InputError(
            f"{location} is already quantized ({method}), and is not quantized twice. "
            "Load it with no quantization config, or start from the unquantized checkpoint."
        )


def open_file(files: list[sources.File], suffix: str, likeness: Likeness | None = None) -> Checkpoint:
    """A published file, by its header. One on the Hub is not downloaded yet.

    Of an all-in-one file it gives the diffusion model or, with `likeness`, the text encoder that scores highest.
    """
    if suffix == GGUF_SUFFIX:
        return open_gguf(files)
    checkpoint = open_safetensors(files[0])
    tensors = checkpoint.tensors
    prefix = model_prefix(tensors)
    if likeness is not None and (encoders := encoders_in(tensors)):
        prefix = max(encoders, key=lambda each: likeness(without_prefix(each, tensors)))
    own = published_tensors(under(prefix, tensors), checkpoint.metadata, checkpoint.name, files[0])
    checkpoint.tensors = without_prefix(prefix, own)
    return checkpoint


def _open_named(
    config: BaseConfig, family: Family, options: sources.HubOptions, likeness: Likeness | None
) -> Checkpoint:
    """The base repository's revision does not apply to a named file."""
    assert config.source is not None
    mmproj = getattr(config, "mmproj", None)
    if mmproj is not None and not family.has_mmproj:
        raise InputError(f"mmproj names {mmproj}, but a {family.name} model takes no mmproj file.")
    files = sources.locate(config.source, config.suffix, options)
    checkpoint, projector = open_file(files, config.suffix, likeness), None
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
    """Nothing is opened until it is asked for. `names` are those that the model's host gives its weight files."""

    def __init__(
        self,
        config: BaseConfig | None,
        family: Family,
        location: Any,
        names: sources.WeightNames,
        kwargs: Mapping[str, Any],
        likeness: Likeness | None = None,
    ) -> None:
        self._likeness = likeness
        self._named = None if config is None or config.source is None else config
        self._family, self._location, self._names, self._kwargs = family, location, names, dict(kwargs)

    @functools.cached_property
    def _own(self) -> sources.SavedWeights:
        where = {key: self._kwargs.get(key) for key in ("subfolder", "revision", "variant", "use_safetensors")}
        return sources.find_weights(self._location, self._names, hub_options(self._kwargs), **where)

    @functools.cached_property
    def checkpoint(self) -> Checkpoint:
        if self._named is not None:
            return _open_named(self._named, self._family, hub_options(self._kwargs), self._likeness)
        return open_shards(self._own.files())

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
