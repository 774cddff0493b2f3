"""A part's weights away from the GPU: in pinned memory, in the file that they came from, or in a file of ours."""

from __future__ import annotations

import itertools
import mmap
import tempfile
import weakref
from collections.abc import Sequence
from pathlib import Path

import torch

from ..common.cpu_memory import to_host
from ..common.errors import InputError
from ..weights.sources.file import Extent
from .card import Card
from .layout import aligned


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
        try:
            buffer.madvise(getattr(mmap, advice))
        except OSError:
            return


class Copy:
    tensors: list[torch.Tensor]
    whole: torch.Tensor | None = None
    """All of them as one run of bytes, laid out by `offsets_of`, if they are that."""

    def before_use(self) -> None:
        """Raises if the copy's source has changed."""

    def after_use(self) -> None:
        """Lets go of pages that a file can supply again."""

    def _fill(self, buffer: mmap.mmap, tensors: Sequence[torch.Tensor]) -> None:
        self.tensors = [_in_buffer(buffer, at, like) for at, like in zip(offsets_of(tensors), tensors, strict=False)]
        self.whole = torch.frombuffer(buffer, dtype=torch.uint8)
        for target, source in zip(self.tensors, tensors, strict=True):
            target.copy_(source.detach())


class InMemory(Copy):
    def __init__(self, tensors: Sequence[torch.Tensor], card: Card) -> None:
        private = {"flags": mmap.MAP_PRIVATE} if hasattr(mmap, "MAP_PRIVATE") else {}
        buffer = mmap.mmap(-1, max(offsets_of(tensors)[-1], 1), **private)
        _advise(buffer, "MADV_HUGEPAGE")  # Filling and pinning both cost by the page.
        memory = torch.frombuffer(buffer, dtype=torch.uint8)
        memory[:: mmap.PAGESIZE] = 0  # The driver would take these page faults one by one, and hold up other threads.
        if card.pin(memory):
            weakref.finalize(self, card.unpin, memory).atexit = False
        self._fill(buffer, tensors)


class InFolder(Copy):
    def __init__(self, tensors: Sequence[torch.Tensor], folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        # It has no name, so not even a kill leaves it behind. Writing it first meets a full disk with an OSError.
        with tempfile.TemporaryFile(dir=folder) as file:
            size, zeros = max(offsets_of(tensors)[-1], 1), bytes(2**22)
            for start in range(0, size, len(zeros)):
                file.write(zeros[: size - start])
            file.flush()
            self._buffer = mmap.mmap(file.fileno(), size)
        self._fill(self._buffer, tensors)
        self.after_use()

    def after_use(self) -> None:
        _advise(self._buffer, "MADV_DONTNEED")


class InFile(Copy):
    """Tensors with an extent are mapped from their file. The others are in host memory, or mapped by their host."""

    def __init__(self, tensors: Sequence[torch.Tensor], extents: Sequence[Extent | None]) -> None:
        self._buffers: list[mmap.mmap] = []
        self._extents = [extent for extent in extents if extent is not None]
        self.before_use()
        self.tensors = [
            to_host(tensor.detach()) if extent is None else self._map(tensor, extent)
            for tensor, extent in zip(tensors, extents, strict=True)
        ]

    def _map(self, like: torch.Tensor, extent: Extent) -> torch.Tensor:
        lead = extent.offset % mmap.ALLOCATIONGRANULARITY
        with Path(extent.path).open("rb") as file:
            buffer = mmap.mmap(file.fileno(), lead + like.nbytes, access=mmap.ACCESS_COPY, offset=extent.offset - lead)
        self._buffers.append(buffer)
        return _in_buffer(buffer, lead, like)

    def before_use(self) -> None:
        for extent in {extent.path: extent for extent in self._extents}.values():
            if not extent.is_current():
                raise InputError(
                    f"{extent.path} changed, and weights are read from it as they run. Load the model again."
                )

    def after_use(self) -> None:
        for buffer in self._buffers:
            _advise(buffer, "MADV_DONTNEED")
