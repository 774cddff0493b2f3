"""Reads GGUF files on disk: the header of a whole or split file, and a tensor's bytes."""

from __future__ import annotations

import mmap
import os
import re
import stat
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch

from .header import Header, TensorInfo, parse_header

MAX_PARTS = 1024
WINDOW_BYTES = 16 * 2**20  # Mapped pages count as resident memory, so only this much is mapped at a time.

_PART_NAME = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})(?P<suffix>\.gguf)", re.IGNORECASE)


def part_names(name: str) -> list[str]:
    """The names of all parts of the split file that `name` belongs to, in order; `[name]` for a whole file."""
    match = _PART_NAME.fullmatch(name)
    if match is None or not 1 <= int(match["number"]) <= int(match["count"]) <= MAX_PARTS:
        return [name]
    numbers = range(1, int(match["count"]) + 1)
    return [f"{match['stem']}-{number:05}-of-{match['count']}{match['suffix']}" for number in numbers]


def read_header(path: Path) -> Header:
    """The header of a file. Given any part of a split file, that of all its parts together."""
    path = Path(path)
    header = _read_part(path)
    if header.metadata.get("split.count", 1) in (0, 1):  # Merging a split file leaves a count of 0.
        return header
    parts = [path.with_name(name) for name in part_names(path.name)]
    if missing := [part.name for part in parts if not part.exists()]:
        raise FileNotFoundError(
            f"{path} is one of {len(parts)} parts, of which {len(missing)} cannot be found, starting with "
            f"{missing[0]}. Download all parts into the same folder."
        )
    return merge_headers({str(part): header if part == path else _read_part(part) for part in parts})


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
            raise ValueError(f"{name} is named as part {index + 1} of {len(parts)}, but is {says}. {remedy}")
        if repeated := tensors.keys() & header.tensors.keys():
            raise ValueError(f"{name} repeats tensor {min(repeated)!r} of an earlier part. {remedy}")
        tensors |= header.tensors
    if (expected := first.metadata.get("split.tensors.count", len(tensors))) != len(tensors):
        raise ValueError(f"{first_name} announces {expected} tensors, but its parts hold {len(tensors)}. {remedy}")
    return Header(first.metadata, tensors)


def _read_part(path: Path) -> Header:
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):  # Opening a pipe would wait for ever.
        raise OSError(f"{path} is not a regular file. Give the path of a .gguf file.")
    with path.open("rb") as stream:
        return parse_header(stream, status.st_size, str(path))


def read_bytes(path: Path, offset: int, nbytes: int) -> torch.Tensor:
    """Copy a range of a file into a new uint8 tensor on the CPU. No mapping of the file remains."""
    if offset < 0 or nbytes < 0:
        raise ValueError(f"Cannot read {nbytes:,} bytes at offset {offset:,} of {path}.")
    with Path(path).open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        # Touching a mapped page past the end of the file would kill the process.
        if nbytes and offset + nbytes > size:
            raise ValueError(
                f"{path} is cut off: it has {size:,} bytes, and a tensor needs {offset + nbytes:,}. Download it again."
            )
        data = torch.empty(nbytes, dtype=torch.uint8, device="cpu")
        for done in range(0, nbytes, WINDOW_BYTES):
            target = data.numpy()[done : done + WINDOW_BYTES]
            lead = (offset + done) % mmap.ALLOCATIONGRANULARITY
            start = offset + done - lead
            with mmap.mmap(file.fileno(), lead + len(target), access=mmap.ACCESS_READ, offset=start) as window:
                target[:] = np.frombuffer(window, np.uint8, offset=lead)
    return data
