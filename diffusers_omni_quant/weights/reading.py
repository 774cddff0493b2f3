"""Fills tensors from files on several threads, ahead of their use."""

from __future__ import annotations

import contextlib
import math
from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
import torch

from ..formats import FORMATS
from .checkpoints.stored import PLAIN_TYPES, Stored

# One thread copies about 3 GB/s out of the page cache, and a disk too is fastest with several requests under way.
THREADS = 12

Tag = TypeVar("Tag")


class Piece(NamedTuple):
    stored: Stored
    start: int
    into: torch.Tensor
    """Takes as many rows as it has, as they are stored. Contiguous, on the CPU or a CUDA device."""


def row_layout(stored: Stored) -> tuple[tuple[int, ...], torch.dtype]:
    """The shape and dtype in which a row is read."""
    if stored.packed:
        return (FORMATS[stored.format].row_bytes(stored.shape[1]),), torch.uint8
    return stored.shape[1:], PLAIN_TYPES[stored.format]


def row_bytes(stored: Stored) -> int:
    shape, dtype = row_layout(stored)
    return math.prod(shape) * dtype.itemsize


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def _read_straight(piece: Piece, memory: np.ndarray) -> bool:
    """False if the rows have to be gathered, or if the file has changed, which `read_rows` will then report."""
    if piece.stored.extent_of is None:
        return False
    extent = piece.stored.extent_of(piece.start)
    with contextlib.suppress(OSError), Path(extent.path).open("rb") as file:
        file.seek(extent.offset)
        return file.readinto(memory.data) == len(memory) and extent.is_current()
    return False


def _read(piece: Piece, memory: np.ndarray, last_upload: torch.cuda.Event | None) -> None:
    """Through numpy, since a tensor that was made in inference mode refuses writes from any other thread."""
    if last_upload is not None:
        last_upload.synchronize()
    if len(memory) and not _read_straight(piece, memory):
        rows = piece.stored.read_rows(piece.start, piece.start + len(piece.into))
        memory[:] = _bytes_of(rows.to(piece.into.dtype)).numpy()


class _Lane:
    """Carries one piece at a time. Those for a GPU pass through its pinned buffer."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._buffer = torch.empty(0, dtype=torch.uint8, device="cpu")
        self._last_upload: torch.cuda.Event | None = None

    def start(self, piece: Piece, pool: ThreadPoolExecutor) -> Future[None]:
        if piece.into.is_cpu:
            return pool.submit(_read, piece, _bytes_of(piece.into).numpy(), None)
        if len(self._buffer) < (size := piece.into.nbytes):
            self._buffer = torch.empty(max(size, self._size), dtype=torch.uint8, device="cpu", pin_memory=True)
        return pool.submit(_read, piece, self._buffer[:size].numpy(), self._last_upload)

    def finish(self, piece: Piece) -> None:
        if not piece.into.is_cpu:
            _bytes_of(piece.into).copy_(self._buffer[: piece.into.nbytes], non_blocking=True)
            self._last_upload = torch.cuda.Event(blocking=True)
            self._last_upload.record(torch.cuda.current_stream(piece.into.device))


def filled(pieces: Iterable[tuple[Piece, Tag]], usual_size: int, ahead: int) -> Generator[tuple[Piece, Tag]]:
    """Each piece in its turn, once it is filled or, on a GPU, once its copy is queued on the current stream.

    The threads only read, and only what this has handed them. So they stop when the caller does.
    """
    lanes = deque(_Lane(usual_size) for _ in range(ahead))
    under_way: deque[tuple[Future[None], _Lane, Piece, Tag]] = deque()

    def oldest() -> tuple[Piece, Tag]:
        reading, lane, piece, tag = under_way.popleft()
        reading.result()
        lane.finish(piece)
        lanes.append(lane)
        return piece, tag

    pool = ThreadPoolExecutor(THREADS, "omni-quant-reader")
    try:
        for piece, tag in pieces:
            lane = lanes.popleft()
            under_way.append((lane.start(piece, pool), lane, piece, tag))
            if not lanes:
                yield oldest()
        while under_way:
            yield oldest()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
