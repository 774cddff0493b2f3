"""Writes a transformer as a GGUF file with its original tensor names, for ComfyUI-GGUF and stable-diffusion.cpp."""

from __future__ import annotations

import functools
import os
import warnings
from pathlib import Path
from typing import Any

import torch

from .. import ggml
from ..common.errors import InputError
from ..common.staging import check_vacant
from ..families import Family
from ..ggml.writer import may_be_narrow
from ..hosts.diffusers import models as diffusers_models
from ..layers import packed_layers
from ..planning.configs import SAFETENSORS_SUFFIX, BaseConfig, GGUFConfig, suffix_of
from ..planning.spec import Spec
from ..weights.checkpoints.renaming import file_groups, in_file_order
from ..weights.checkpoints.stored import PLAIN_TYPES, Stored, joined
from ..weights.payload import make_payload
from .selecting import Transformer, open_transformers
from .writing import finite, joined_plan, with_extras, write_files

_GGML_QUANTIZATION_VERSION = 2


def export_gguf(
    source: Any, path: str | os.PathLike[str], *, quant_type: str | None = None, overwrite: bool = False
) -> Path:
    """Write a diffusers transformer to `path`, one tensor at a time, and return the path.

    A pipeline's further transformers get files beside it, such as `NAME-transformer_2.gguf`.

    Args:
        source: A transformer or a pipeline: loaded, in a folder, or on the Hub.
        quant_type: The type or recipe for an unquantized source. Leave it out for one that is already GGUF,
            whose blocks are written as they are.
        overwrite: Whether to replace a file that exists.
    """
    if suffix_of(os.fspath(path)) == SAFETENSORS_SUFFIX:
        raise InputError(f"export_gguf writes GGUF, which no program would look for in {path}. End the name in .gguf.")
    config = None if quant_type is None else GGUFConfig(quant_type=quant_type)
    return export_gguf_files(source, Path(path).expanduser(), config, overwrite)[0]


def export_gguf_files(source: Any, path: Path, spec: Spec | BaseConfig | None, overwrite: bool) -> list[Path]:
    """Returns a path for each transformer."""
    check_vacant(path, overwrite)  # Before any download.
    transformers = open_transformers(source, spec, check_for_gguf)
    for transformer in (each for each in transformers.values() if each.config is None):
        if others := {layer.format for layer in packed_layers(transformer.model).values()} - ggml.FORMATS.keys():
            label = type(transformer.model).__name__
            raise InputError(f"{label} is {min(others)}, which GGUF cannot hold. Export the unquantized checkpoint.")
    return write_files(transformers, path, overwrite, _write_transformer)


def check_for_gguf(config: BaseConfig) -> None:
    if not isinstance(config, GGUFConfig) or config.quant_type is None:
        raise InputError("A .gguf file takes a GGUF type, such as --quantization Q4_K_M.")


def _write_transformer(transformer: Transformer, path: Path) -> None:
    kind = type(transformer.model)
    family = diffusers_models.family_of(kind)
    tensors = with_extras(transformer, family)
    if not family.architecture:
        warnings.warn(
            f"The file keeps the diffusers names of {kind.__name__}. ComfyUI-GGUF does not know that architecture.",
            stacklevel=2,
        )
    pending = []
    for name, parts, rule in file_groups(list(tensors), family):
        if len({tensors[part].format for part in parts}) > 1:
            warnings.warn(f"The parts of {name} differ in type, so it is written unquantized.", stacklevel=2)
        stored = in_file_order(joined([tensors[part] for part in parts]), rule)
        pending.append(_pending(name, stored, joined_plan(name, parts, transformer.plan).format))
    quant_type = getattr(transformer.config, "quant_type", None)
    ggml.write_file(path, _metadata(family, pending, quant_type), pending, overwrite=False)


def _metadata(family: Family, tensors: list[ggml.PendingTensor], quant_type: str | None) -> dict[str, Any]:
    metadata = {
        "general.architecture": family.architecture or family.name.lower(),
        "general.quantization_version": _GGML_QUANTIZATION_VERSION,
    }
    types = [tensor.ggml_type for tensor in tensors if tensor.ggml_type in ggml.ENCODABLE]
    if quant_type or types:
        metadata["general.file_type"] = ggml.file_type(quant_type or max(types, key=types.count))
    return metadata


def _pending(name: str, stored: Stored, ggml_type: str | None) -> ggml.PendingTensor:
    if stored.packed:
        return ggml.PendingTensor(name, stored.format, stored.shape, stored.read)
    if ggml_type is not None:
        return ggml.PendingTensor(name, ggml_type, stored.shape, functools.partial(_encode, name, stored, ggml_type))
    kind = "F32"
    if may_be_narrow(name, stored.shape):
        # A model that was loaded in float32 holds its file's BF16 tensors widened.
        narrow = stored.format == "F32" and torch.equal(values := stored.read(), values.bfloat16().float())
        kind = "BF16" if narrow else stored.format if stored.format in ggml.FLOAT_TYPES else "F32"
    return ggml.PendingTensor(name, kind, stored.shape, functools.partial(finite, name, stored, PLAIN_TYPES[kind]))


def _encode(name: str, stored: Stored, ggml_type: str) -> torch.Tensor:
    try:
        return make_payload(stored.unpacked(), ggml_type).qweight
    except InputError as error:
        raise InputError(f"Cannot quantize {name}: {error}") from error
