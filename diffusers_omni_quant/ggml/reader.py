"""Reads GGUF files: the parts of a split one, and a tensor's bytes."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import BinaryIO

import torch

from ..common.errors import InputError
from .header import Header, TensorInfo

MAX_PARTS = 1024

_PART_NAME = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})(?P<suffix>\.gguf)", re.IGNORECASE)


def part_names(name: str) -> list[str]:
    """The names of all parts of the split file that `name` belongs to, in order; `[name]` for a whole file."""
    match = _PART_NAME.fullmatch(name)
    if match is None or not 1 <= int(match["number"]) <= int(match["count"]) <= MAX_PARTS:
        return [name]
    numbers = range(1, int(match["count"]) + 1)
    return [f"{match['stem']}-{number:05}-of-{match['count']}{match['suffix']}" for number in numbers]


def merge_headers(parts: Mapping[str, Header]) -> Header:
    """One header from those of a file's parts, given by name and in order."""
    first_name, first = next(iter(parts.items()))
    if len(parts) == 1 and first.metadata.get("split.count", 1) in (0, 1):
        return first
    remedy = "Download all parts of one upload into the same folder, and keep their -00001-of-0000N.gguf names."
    tensors: dict[str, TensorInfo] = {}
    for index, (name, header) in enumerate(parts.items()):
        number, count = header.metadata.get("split.no"), header.metadata.get("split.count")
        if (number, count) != (index, len(parts)):
            says = f"part {number + 1} of {count}" if isinstance(number, int) else "not a numbered part"
            raise InputError(f"{name} is named as part {index + 1} of {len(parts)}, but is {says}. {remedy}")
        if repeated := tensors.keys() & header.tensors.keys():
            raise InputError(f"{name} repeats tensor {min(repeated)!r} of an earlier part. {remedy}")
        tensors |= header.tensors
    if (expected := first.metadata.get("split.tensors.count", len(tensors))) != len(tensors):
        raise InputError(f"{first_name} announces {expected} tensors, but its parts hold {len(tensors)}. {remedy}")
    return Header(first.metadata, tensors)


def read_bytes(file: BinaryIO, offset: int, nbytes: int) -> torch.Tensor:
    """Copy a range of an open file into a new uint8 tensor on the CPU. A mapping's pages would count as memory."""
    data = torch.empty(nbytes, dtype=torch.uint8, device="cpu")
    file.seek(offset)
    if file.readinto(data.numpy()) != nbytes:  # type: ignore[attr-defined]
        raise InputError(f"{file.name} is cut off: a tensor needs {offset + nbytes:,} bytes. Download it again.")
    return data
