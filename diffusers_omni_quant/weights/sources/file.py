"""A file of a store that can be read before it is downloaded, and that notices if it is replaced."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import BinaryIO, NamedTuple

import torch

from ...common.errors import InputError
from ...ggml import read_bytes
from .stores import Folder, Store

_PEEK_BYTES = 2**16  # Small tensors lie side by side, and each read of a remote file is a request.


def _identity(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


class Extent(NamedTuple):
    """Where a file holds a tensor's bytes as they are."""

    path: str
    offset: int
    identity: tuple[int, ...] | None

    def is_current(self) -> bool:
        return Path(self.path).is_file() and _identity(Path(self.path).stat()) == self.identity


class File:
    def __init__(self, store: Store, path: str) -> None:
        self.store, self.path = store, path
        self.name, self.suffix = PurePosixPath(path).name, PurePosixPath(path).suffix.lower()
        self._local = store.fetch(path) if isinstance(store, Folder) else None
        self.size = 0
        """Known once it has been opened."""
        self._identity: tuple[int, ...] | None = None
        self._peeked = (0, b"")

    @classmethod
    def at(cls, path: Path) -> File:
        return cls(Folder(path.parent), path.name)

    def __str__(self) -> str:
        return self.store.locate(self.path)

    @property
    def is_local(self) -> bool:
        return self._local is not None

    def download(self) -> Path:
        self._local = self._local or self.store.fetch(self.path)
        return self._local

    @contextmanager
    def open(self) -> Iterator[tuple[BinaryIO, int]]:
        """A seekable stream and its size. Of a remote file, only what is read is downloaded."""
        with self.store.open(self.path) if self._local is None else self._local.open("rb") as stream:
            self.size = stream.seek(0, os.SEEK_END)
            stream.seek(0)
            self._check_unchanged(stream)
            yield stream, self.size
            self._check_unchanged(stream)

    def _check_unchanged(self, stream: BinaryIO) -> None:
        if self._local is None:
            return
        identity = _identity(os.fstat(stream.fileno()))
        if self._identity not in (None, identity):
            raise InputError(f"{self} changed while it was in use. Load it again once nothing writes to it.")
        self._identity = identity

    def extent(self, offset: int) -> Extent:
        """It is current only if the file has been read on this machine."""
        return Extent(str(self._local.absolute()) if self._local else "", offset, self._identity)

    def read(self, offset: int, nbytes: int) -> torch.Tensor:
        """Those bytes, as a new uint8 tensor on the CPU."""
        if self._local is not None:
            with self.open() as (stream, _):
                return read_bytes(stream, offset, nbytes)
        start, data = self._peeked
        if not start <= offset <= start + len(data) - nbytes:
            with self.open() as (stream, _):
                stream.seek(offset)
                start, data = self._peeked = offset, stream.read(max(nbytes, _PEEK_BYTES))
        return torch.tensor(list(data[offset - start : offset - start + nbytes]), dtype=torch.uint8, device="cpu")
