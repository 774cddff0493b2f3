"""A part's weights away from the GPU: in pinned memory, in the file that they came from, or in a file of ours."""

from __future__ import annotations

import contextlib
import itertools
import mmap
import tempfile
import weakref
from collections.abc import Collection, Sequence
from pathlib import Path

import torch

from ..common.cpu_memory import to_host
from ..common.errors import InputError
from ..weights.sources.file import Extent, OpenFile
from .card import Card

ALIGNMENT = 256


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def offsets_of(tensors: Sequence[torch.Tensor]) -> list[int]:
    """Where each lies in one buffer, and then the buffer's size."""
    return [0, *itertools.accumulate(aligned(tensor.nbytes) for tensor in tensors)]


def shaped_like(data: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """Bytes as a tensor of that dtype, shape and memory format."""
    strides = like.stride() if like.is_contiguous() else torch.empty_like(like, device="meta").stride()
    return data.view(like.dtype).as_strided(like.shape, strides)


def _in_buffer(buffer: mmap.mmap, offset: int, like: torch.Tensor) -> torch.Tensor:
    """With a storage of its own, or saving would take the tensors of one buffer for tied ones."""
    if not like.numel():
        return torch.empty_like(like, device="cpu")
    return shaped_like(torch.frombuffer(buffer, dtype=torch.uint8, count=like.nbytes, offset=offset), like)


def _advise(buffer: mmap.mmap, advice: str) -> None:
    if hasattr(mmap, advice):  # Advice is optional, and Windows takes none.
        with contextlib.suppress(OSError):
            buffer.madvise(getattr(mmap, advice))


class Copy:
    """It is made for tensors of certain shapes, which may be on the meta device, and then filled."""

    tensors: list[torch.Tensor]
    whole: torch.Tensor | None = None
    """All of them as one run of bytes, laid out by `offsets_of`, if they are that."""
    files: Collection[OpenFile] = ()

    def fill(self, tensors: Sequence[torch.Tensor]) -> None:
        for target, source in zip(self.tensors, tensors, strict=True):
            if target.data_ptr() != source.data_ptr():
                target.copy_(source.detach())
        self.after_use()

    def is_intact(self) -> bool:
        return all(file.is_unchanged() for file in self.files)

    def check(self) -> None:
        for file in self.files:
            if not file.is_unchanged():
                raise InputError(f"{file.path} changed, and weights are read from it as they run. Load them again.")

    def after_use(self) -> None:
        """Lets go of pages that a file can supply again."""

    def _lay_out(self, buffer: mmap.mmap, like: Sequence[torch.Tensor]) -> None:
        self.tensors = [_in_buffer(buffer, at, each) for at, each in zip(offsets_of(like), like, strict=False)]
        self.whole = torch.frombuffer(buffer, dtype=torch.uint8)


class InMemory(Copy):
    def __init__(self, like: Sequence[torch.Tensor], card: Card) -> None:
        private = {"flags": mmap.MAP_PRIVATE} if hasattr(mmap, "MAP_PRIVATE") else {}
        buffer = mmap.mmap(-1, max(offsets_of(like)[-1], 1), **private)
        _advise(buffer, "MADV_HUGEPAGE")  # Filling and pinning both cost by the page.
        memory = torch.frombuffer(buffer, dtype=torch.uint8)
        memory[:: mmap.PAGESIZE] = 0  # The driver would take these page faults one by one, and hold up other threads.
        if card.pin(memory):
            weakref.finalize(self, card.unpin, memory).atexit = False
        self._lay_out(buffer, like)


class InFolder(Copy):
    def __init__(self, like: Sequence[torch.Tensor], folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        # It has no name, so not even a kill leaves it behind. Writing it first meets a full disk with an OSError.
        with tempfile.TemporaryFile(dir=folder) as file:
            size, zeros = max(offsets_of(like)[-1], 1), bytes(2**22)
            for start in range(0, size, len(zeros)):
                file.write(zeros[: size - start])
            file.flush()
            self._buffer = mmap.mmap(file.fileno(), size)
        self._lay_out(self._buffer, like)

    def after_use(self) -> None:
        _advise(self._buffer, "MADV_DONTNEED")


def _are_equal(first: torch.Tensor, second: torch.Tensor) -> bool:
    if first.data_ptr() == second.data_ptr():
        return True
    pair = [each.reshape(-1).view(torch.uint8) for each in (first, second)]
    if not (first.nbytes % 8 or any(each.data_ptr() % 8 or each.storage_offset() % 8 for each in pair)):
        pair = [each.view(torch.int64) for each in pair]  # Several times as fast.
    return torch.equal(*pair)


class InFile(Copy):
    """A tensor stays in its file while that has its values. The others are in CPU memory.

    `extents` are mapped here. `mapped_files` are those from which diffusers or transformers has mapped tensors.
    """

    def __init__(
        self, like: Sequence[torch.Tensor], extents: Sequence[Extent | None], mapped_files: Collection[str]
    ) -> None:
        self.tensors, self._ranges = [], []
        for tensor, extent in zip(like, extents, strict=True):
            if extent is not None and tensor.is_contiguous() and (file := extent.open()):
                self.tensors.append(shaped_like(file.mapped(extent.offset, tensor.nbytes), tensor))
                self._ranges.append((file, extent.offset, tensor.nbytes))
            else:
                self.tensors.append(tensor.detach() if tensor.is_cpu else torch.empty_like(tensor, device="meta"))
        self.files = {file for file, _, _ in self._ranges} | set(filter(None, map(OpenFile.at, mapped_files)))

    def fill(self, tensors: Sequence[torch.Tensor]) -> None:
        for index, source in enumerate(to_host(tensor.data) for tensor in tensors):
            if self.tensors[index].is_meta or not _are_equal(self.tensors[index], source):
                self.tensors[index] = source
        self.after_use()

    def after_use(self) -> None:
        for file, offset, nbytes in self._ranges:
            file.drop_pages(offset, nbytes)
