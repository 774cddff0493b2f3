"""A file of a store that can be read before it is downloaded, and that notices if it is replaced."""

from __future__ import annotations

import functools
import mmap
import os
import threading
import warnings
import weakref
from collections.abc import Iterator, MutableMapping
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import BinaryIO, ClassVar, NamedTuple

import torch

from ...common.errors import InputError
from ...ggml import read_bytes
from .stores import Folder, Store

_PEEK_BYTES = 2**16  # Small tensors lie side by side, and each read of a remote file is a request.


def _identity(stream: BinaryIO) -> tuple[int, ...]:
    """Always of an open file: on Windows, `stat` and `fstat` give different times. Renaming changes only the last."""
    status = os.fstat(stream.fileno())
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


class OpenFile:
    """A file that weights are read from as they run. It outlives being replaced, but not being written to."""

    _known: ClassVar[MutableMapping[tuple[str, tuple[int, ...]], OpenFile]] = weakref.WeakValueDictionary()
    _lock = threading.Lock()

    def __init__(self, path: str) -> None:
        self.path, self._stream = path, Path(path).open("rb", buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._stream.close)
        self._identity = _identity(self._stream)

    @classmethod
    def at(cls, path: str, identity: tuple[int, ...] | None = None) -> OpenFile | None:
        """One for all who ask, since each holds descriptors. None if the file is gone, or is not that one any more."""
        with cls._lock:
            known = cls._known.get((path, identity[:-1])) if identity else None
            if known is not None and known.is_unchanged():
                return known
            try:
                file = cls(path)
            except (FileNotFoundError, NotADirectoryError, IsADirectoryError, PermissionError):
                return None
            is_that_one = identity in (None, file._identity)
            return cls._known.setdefault((path, file._identity[:-1]), file) if is_that_one else None

    def is_unchanged(self) -> bool:
        return _identity(self._stream)[:-1] == self._identity[:-1]

    @functools.cached_property
    def _mapping(self) -> tuple[mmap.mmap, torch.UntypedStorage]:
        """Read-only, since Windows charges a mapping that could be written to against its commit limit."""
        buffer = mmap.mmap(self._stream.fileno(), 0, access=mmap.ACCESS_READ)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given buffer is not writable")
            return buffer, torch.frombuffer(buffer, dtype=torch.uint8).untyped_storage()

    def mapped(self, offset: int, nbytes: int) -> torch.Tensor:
        """Those bytes, with a storage of their own. Writing to them would crash the process."""
        with self._lock:
            storage = self._mapping[1][offset : offset + nbytes]
        return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)

    def drop_pages(self, offset: int, nbytes: int) -> None:
        """They stay in the page cache, and no longer count as the process's memory."""
        if hasattr(mmap, "MADV_DONTNEED"):
            lead = offset % mmap.PAGESIZE
            with suppress(OSError):
                self._mapping[0].madvise(mmap.MADV_DONTNEED, offset - lead, lead + nbytes)


class Extent(NamedTuple):
    """Where a file holds a tensor's bytes as they are."""

    path: str
    offset: int
    identity: tuple[int, ...] | None

    def open(self) -> OpenFile | None:
        """The file as it was read, if that is still to be had."""
        return None if self.identity is None else OpenFile.at(self.path, self.identity)

    def is_current(self) -> bool:
        """Whether the file at that path is still the one that was read."""
        try:
            with Path(self.path).open("rb") as stream:
                return _identity(stream) == self.identity
        except OSError:
            return False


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
        identity = _identity(stream)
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
