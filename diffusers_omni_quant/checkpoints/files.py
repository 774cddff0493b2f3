"""Lists the tensors of GGUF, safetensors and PyTorch files, reading only their headers."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, BinaryIO

import torch

from .. import ggml
from .stored import PLAIN_TYPES, Checkpoint, Stored, in_file, in_memory

MAX_SAFETENSORS_HEADER_BYTES = 100 * 10**6  # The format's own limit.

_MODEL_PREFIXES = ("model.diffusion_model.", "diffusion_model.")


def without_model_prefix(tensors: dict[str, Stored]) -> dict[str, Stored]:
    """All-in-one files hold a VAE and text encoders too; the prefix marks the diffusion model's tensors."""
    for prefix in _MODEL_PREFIXES:
        if any(name.startswith(prefix) for name in tensors):
            # Marker tensors have no module path, and come with or without the prefix.
            return {n.removeprefix(prefix): t for n, t in tensors.items() if n.startswith(prefix) or n.startswith("__")}
    return tensors


def gguf_tensors(header: ggml.Header) -> dict[str, Stored]:
    tensors = {}
    for name, info in header.tensors.items():
        stored = in_file(info.path, info.offset, info.ggml_type, info.shape)
        if (shape := header.metadata.get(f"comfy.gguf.orig_shape.{name}")) is not None:
            if not _is_shape(shape) or math.prod(shape) != math.prod(info.shape):
                raise ValueError(
                    f"{info.path} stores {name} as {info.shape} but gives its real shape as {shape}. Download it again."
                )
            stored = stored.reshaped(tuple(shape))
        tensors[name] = stored
    return without_model_prefix(tensors)


def _is_shape(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(size, int) and size >= 0 for size in value)


def parse_safetensors(stream: BinaryIO, size: int, name: str) -> tuple[dict[str, Stored], dict[str, str]]:
    """The tensors and metadata. The library gives no offsets, and keeps the pages that it has read resident."""

    def damaged(cause: str) -> ValueError:
        return ValueError(f"{name} is not a usable safetensors file: {cause}")

    start = stream.read(64)
    length = int.from_bytes(start[:8], "little")
    if start[8:9] != b"{":
        raise damaged(_describe_other_file(start))
    if length > min(size - 8, MAX_SAFETENSORS_HEADER_BYTES):
        raise damaged(f"its header of {length:,} bytes is cut off or absurd. Download it again.")
    stream.seek(8)
    try:
        header = json.loads(stream.read(length))
        metadata = dict(header.pop("__metadata__", None) or {})
        tensors = {}
        for key, entry in header.items():
            kind, shape = str(entry["dtype"]), entry["shape"]
            begin, end = map(int, entry["data_offsets"])
            if kind not in PLAIN_TYPES:
                raise ValueError(f"{key} has the unsupported type {kind}")
            if not _is_shape(shape) or begin < 0 or end - begin != math.prod(shape) * PLAIN_TYPES[kind].itemsize:
                raise ValueError(f"the shape of {key} does not fit its bytes")
            if 8 + length + end > size:
                raise ValueError(f"it is cut off before the end of {key}")
            tensors[key] = in_file(Path(name), 8 + length + begin, kind, tuple(shape))
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
        raise damaged(f"{error}. Check that it is the right file, or download it again.") from error
    return tensors, metadata


def _describe_other_file(start: bytes) -> str:
    if start.startswith(b"GGUF"):
        return "it is a GGUF file. Use GGUFConfig for it."
    return ggml.describe_other_file(start, expected="a safetensors header")


def read_safetensors(path: Path) -> tuple[dict[str, Stored], dict[str, str]]:
    with path.open("rb") as stream:
        return parse_safetensors(stream, path.stat().st_size, str(path))


def open_shards(paths: Iterable[str | os.PathLike[str]]) -> Checkpoint:
    """The files that `save_pretrained` writes."""
    files = [Path(path) for path in paths]
    checkpoint = Checkpoint(str(files[0] if len(files) == 1 else files[0].parent))
    for path in files:
        if path.suffix == ".safetensors":
            checkpoint.tensors |= read_safetensors(path)[0]
        else:
            mapped = torch.load(path, map_location="cpu", mmap=True, weights_only=True)
            checkpoint.tensors |= {name: in_memory(tensor) for name, tensor in mapped.items()}
    return checkpoint
