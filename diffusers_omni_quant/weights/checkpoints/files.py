"""Lists the tensors of GGUF, safetensors and PyTorch files, reading only their headers."""

from __future__ import annotations

import itertools
import math
import pickle
import zipfile
from pathlib import Path
from typing import Any, BinaryIO

import torch

from ... import ggml
from ...common.errors import InputError
from ...ggml.header import MAX_KEYS, MAX_TENSORS
from ..sources import File
from .limits import MAX_HEADER_BYTES, check_limit, check_tensor, parse_bounded
from .stored import PLAIN_TYPES, Checkpoint, Stored, in_file, in_memory

_TORCHAO = {"_weight_qdata": "weight", "_weight_scale": "weight_scale"}


def open_gguf(parts: list[File]) -> Checkpoint:
    headers = {}
    for part in parts:
        with part.open() as (stream, size):
            headers[str(part)] = ggml.parse_header(stream, size, str(part))
    header, tensors = ggml.merge_headers(headers), {}
    by_path = {Path(str(part)): part for part in parts}
    for name, info in header.tensors.items():
        stored = in_file(by_path[info.path], info.offset, info.ggml_type, info.shape)
        if (shape := header.metadata.get(f"comfy.gguf.orig_shape.{name}")) is not None:
            if not _is_shape(shape) or math.prod(shape) != math.prod(info.shape):
                raise InputError(
                    f"{info.path} stores {name} as {info.shape} but gives its real shape as {shape}. Download it again."
                )
            stored = stored.reshaped(tuple(shape))
        tensors[name] = stored
    return Checkpoint(str(parts[0]), tensors, header.metadata, list(parts))


def _is_shape(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(size, int) and size >= 0 for size in value)


def open_safetensors(file: File) -> Checkpoint:
    """The library gives no offsets, and keeps the pages that it has read resident."""
    with file.open() as (stream, size):
        return _parse_safetensors(stream, size, file)


def open_published(files: list[File]) -> Checkpoint:
    """The safetensors files of one model, with torchao's tensors under the usual names."""
    checkpoint = Checkpoint(_name_of(files), files=files)
    for part in map(open_safetensors, files):
        checkpoint.metadata |= part.metadata
        for key, stored in part.tensors.items():
            layer, dot, last = key.rpartition(".")
            if checkpoint.tensors.setdefault(layer + dot + _TORCHAO.get(last, last), stored) is not stored:
                raise InputError(f"{checkpoint.name} holds {key} twice. Use the original upload.")
    return checkpoint


def _parse_safetensors(stream: BinaryIO, size: int, file: File) -> Checkpoint:
    def damaged(cause: str) -> InputError:
        return InputError(f"{file} is not a usable safetensors file: {cause}")

    start = stream.read(64)
    length = int.from_bytes(start[:8], "little")
    if start[8:9] != b"{":
        raise damaged(_describe_other_file(start))
    if length > min(size - 8, MAX_HEADER_BYTES):
        raise damaged(f"its header of {length:,} bytes is cut off or absurd. Download it again.")
    stream.seek(8)
    try:
        header = parse_bounded(stream.read(length), "its header")
        metadata = dict(header.pop("__metadata__", None) or {})
        check_limit(len(header), MAX_TENSORS, "tensors")
        check_limit(len(metadata), MAX_KEYS, "metadata keys")
        extents, entries = [], {}
        for key, entry in header.items():
            kind, shape = str(entry["dtype"]), entry["shape"]
            begin, end = map(int, entry["data_offsets"])
            if not _is_shape(shape):
                raise InputError(f"the shape of {key:.200} is not a list of sizes")
            check_tensor(key, shape)
            if kind not in PLAIN_TYPES:
                raise InputError(f"{key} has the unsupported type {kind:.40}")
            if begin < 0 or end - begin != math.prod(shape) * PLAIN_TYPES[kind].itemsize:
                raise InputError(f"the shape of {key} does not fit its bytes")
            if 8 + length + end > size:
                raise InputError(f"it is cut off before the end of {key}")
            entries[key] = 8 + length + begin, kind, tuple(shape)
            extents += [(begin, end, key)] if end > begin else []
        for (_, end, first), (begin, _, second) in itertools.pairwise(sorted(extents)):
            if begin < end:
                raise InputError(f"{first} and {second} overlap")
    except (ValueError, KeyError, TypeError, OverflowError) as error:
        raise damaged(f"{str(error).rstrip('.')}. Check that it is the right file, or download it again.") from error
    return Checkpoint(str(file), {key: in_file(file, *entry) for key, entry in entries.items()}, metadata, [file])


def _describe_other_file(start: bytes) -> str:
    if start.startswith(b"GGUF"):
        return "it is a GGUF file. Give it a name that ends in .gguf, or use GGUFConfig for it."
    return ggml.describe_other_file(start, expected="a safetensors header")


def _read_pickle(file: File) -> dict[str, Stored]:
    path = file.download()
    try:
        with file.open():  # Only the zip format can be mapped.
            state = torch.load(path, map_location="cpu", mmap=zipfile.is_zipfile(path), weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, KeyError, IndexError) as error:
        raise InputError(f"{file} is not a usable PyTorch checkpoint ({error}). Download it again.") from error
    if not isinstance(state, dict):
        raise InputError(f"{file} holds a {type(state).__name__}, not a state dict.")
    # Training code also leaves such things as the step in them.
    return {name: in_memory(tensor, file) for name, tensor in state.items() if isinstance(tensor, torch.Tensor)}


def _name_of(files: list[File]) -> str:
    return str(files[0]) if len(files) == 1 else str(files[0]).removesuffix(files[0].name)[:-1]


def open_shards(files: list[File]) -> Checkpoint:
    """The files that `save_pretrained` writes, downloaded if need be."""
    checkpoint = Checkpoint(_name_of(files), files=files)
    checkpoint.download()
    for file in files:
        checkpoint.tensors |= open_safetensors(file).tensors if file.suffix == ".safetensors" else _read_pickle(file)
    return checkpoint
