"""Makes weights from stored ones, a piece at a time: the next pieces are read while one is copied and rounded."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import NamedTuple

import torch

from .. import ggml
from ..common.cpu_memory import return_freed_memory
from ..common.errors import InputError
from ..formats import FORMATS, Payload
from ..kernels.rows import UNQUANTIZED, RowCode
from .checkpoints.stored import Stored, in_memory
from .reading import Piece, filled, row_bytes, row_layout

ROUNDING_VERSION = 1
"""Goes up whenever the same stored weight comes to give other bytes. The cache's keys include it."""

# Weights per step, whose temporaries take up to 32 bytes a weight. A CPU wants them in cache, a GPU few launches.
_CPU_STEP, _LEAST_GPU_STEP, _MOST_GPU_STEP = 2**17, 2**19, 2**23
_LEAST_PIECE, _MOST_PIECE = 2**17, 2**24  # Bytes.
_PIECES_AHEAD, _FEW_PIECES_AHEAD = 16, 4
_LEAST_TO_TRIM = 2**18  # Bytes. For a smaller tensor, giving memory back takes longer than making it.
_STEPS_IN_A_LOAD = 1000  # It keeps those temporaries, and the pieces under way, to a few percent of the result.


class Order(NamedTuple):
    """One tensor to make."""

    stored: Stored
    empty: Callable[[], torch.Tensor]
    """Gives the tensor to fill, on the CPU or a CUDA device. It is called shortly before its turn."""
    format: str | None = None
    """Of a packed layer, whose stored weight is dense or in that format already. None for any other tensor."""
    code: RowCode = UNQUANTIZED
    """What that layer's product takes."""


class Made(NamedTuple):
    values: torch.Tensor
    scale: torch.Tensor | None
    is_finite: torch.Tensor | bool
    """Reading it may wait for a GPU, so a load leaves that to its end."""


def work_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def _share(total: int, least: int, most: int) -> int:
    return min(max(total // _STEPS_IN_A_LOAD, least), most)


def _ahead(size: int) -> int:
    """Small pieces are those of a small load, which is soon over and has no memory to spare."""
    return _PIECES_AHEAD if size > 2 * _LEAST_PIECE else _FEW_PIECES_AHEAD


class _Making:
    def __init__(self, order: Order, gpu_step: int) -> None:
        self.stored, self.code, self.values = order.stored, order.code, order.empty()
        self.format = None if order.format is None else FORMATS[order.format]
        self.device = self.values.device if self.values.is_cuda else work_device()
        self.is_finite: torch.Tensor | bool = True
        self._rows = torch.atleast_1d(self.values)
        stored, step = self.stored, gpu_step if self.device.type == "cuda" else _CPU_STEP
        self._rows_in_a_step = max(1, step // max(1, math.prod(stored.shape[1:])))
        self._is_as_stored = stored.packed == (self.format is not None) and row_layout(stored)[1] == self.values.dtype
        self._file_scale = stored.read_scales(0, stored.rows) if stored.read_scales else None
        self._new_scale = None
        if self.format and self._file_scale is None and self.format.has_scale(stored.shape[1], self.code):
            self._new_scale = torch.empty(stored.rows, dtype=torch.float32, device=self.device)
        elif self._is_as_stored or not (self.format or stored.packed):
            self.device = self.values.device  # There is no work that would repay a trip to the GPU.
        if self.values.is_cpu and self.device.type == "cuda" and not (self._is_as_stored or self.values.is_pinned()):
            self.values.zero_()  # Takes the page faults on all cores. The driver would take them one by one.

    def pieces(self, size: int) -> Iterator[Piece]:
        (shape, dtype), rows = row_layout(self.stored), self.stored.rows
        step = max(1, size // max(1, row_bytes(self.stored)))
        if self.format and not self.stored.packed and self.device.type == "cpu":
            # Whole steps, since the order of a CPU's sums, and so a near-tie's outcome, follows the number of rows.
            step = max(1, step // self._rows_in_a_step) * self._rows_in_a_step
        for start in range(0, max(rows, 1), step):
            into = self._rows[start : start + step]
            if not self._is_as_stored:
                into = torch.empty(len(into), *shape, dtype=dtype, device=self.device)
            yield Piece(self.stored, start, into)

    def take(self, start: int, rows: torch.Tensor) -> None:
        rows = rows.to(self.device, non_blocking=True)
        if self.format and self.stored.packed:
            self.is_finite &= self.format.is_finite(Payload(rows))
        if self._is_as_stored and self._new_scale is None:
            return
        for first in range(0, len(rows), self._rows_in_a_step):
            some = rows[first : first + self._rows_in_a_step]
            self._convert(some, slice(start + first, start + first + len(some)))

    def _convert(self, rows: torch.Tensor, where: slice) -> None:
        scale = None
        if self.format and not self.stored.packed:
            rows, scale = self.format.encode(rows)
            self.is_finite &= self.format.is_finite(Payload(rows))
        elif self.stored.packed and not self.format:
            own_scale = None if self._file_scale is None else self._file_scale[where].to(self.device)
            rows = FORMATS[self.stored.format].decode(Payload(rows, own_scale), torch.float32)
            if self.stored.input_scale is not None:
                rows = rows * self.stored.input_scale.read().to(self.device)
            self.is_finite &= rows.isfinite().all()
        if not self._is_as_stored:
            self._rows[where].copy_(rows, non_blocking=True)
        if self.format and self._new_scale is not None:
            self._new_scale[where] = self.format.operand_scale(rows, self.code) if scale is None else scale

    def result(self) -> Made:
        scale = self._file_scale if self._new_scale is None and self.format else self._new_scale
        if scale is not None:
            scale = scale.to(self.values.device, non_blocking=self.values.is_cuda)
            self.is_finite = self.is_finite & scale.isfinite().all()
        if self.device != self.values.device:
            torch.cuda.current_stream(self.device).synchronize()  # The CPU is about to use what the GPU writes.
        elif self.values.is_cpu and not self._is_as_stored and self.values.nbytes >= _LEAST_TO_TRIM:
            return_freed_memory()
        return Made(self.values, scale, self.is_finite)


def made(orders: Sequence[Order], advance: Callable[[int], object] = lambda size: None) -> Generator[Made]:
    """The tensors in their order. `advance` is told of the bytes of each piece of them."""
    gpu_step = _share(sum(math.prod(order.stored.shape) for order in orders), _LEAST_GPU_STEP, _MOST_GPU_STEP)
    size = _share(sum(order.stored.rows * row_bytes(order.stored) for order in orders), _LEAST_PIECE, _MOST_PIECE)
    ahead, fits_blocks = _ahead(size), any(each.format in ggml.ENCODABLE and not each.stored.packed for each in orders)
    if fits_blocks and work_device().type == "cuda":
        # Such a step waits for its own launches, about a thousand, and not for the file. It takes the readers' memory.
        gpu_step, size, ahead = 2 * gpu_step, 2 * size, _FEW_PIECES_AHEAD
    makings = (_Making(order, gpu_step) for order in orders)
    pieces = ((piece, making) for making in makings for piece in making.pieces(size))
    with contextlib.closing(filled(pieces, size, ahead)) as ready:
        for (stored, start, rows), making in ready:
            making.take(start, rows)
            advance(making.values.nbytes // max(1, stored.rows) * len(rows))
            if start + len(rows) == stored.rows:
                yield making.result()


def _empty_payload(shape: Sequence[int], format: str, device: torch.device | str) -> torch.Tensor:
    return torch.empty(shape[0], FORMATS[format].row_bytes(shape[1]), dtype=torch.uint8, device=device)


def why_not_finite(stored: Stored) -> str:
    return f"it has {'scales' if stored.packed else 'values'} that are not finite"


@torch.no_grad()
def make_payload(weight: Stored | torch.Tensor, format: str, code: RowCode = UNQUANTIZED) -> Payload:
    """One layer's, for a product that takes `code`. A tensor's is on that tensor's device, any other on the CPU."""
    stored, device = (weight, torch.device("cpu")) if isinstance(weight, Stored) else (in_memory(weight), weight.device)
    empty = functools.partial(_empty_payload, stored.shape, format, device if device.type == "cuda" else "cpu")
    # A sixteenth of the tensor keeps a step's temporaries below its own size.
    step = min(max(math.prod(stored.shape) // 16, _LEAST_GPU_STEP), _MOST_GPU_STEP)
    making = _Making(Order(stored, empty, format, code), step)
    if isinstance(weight, torch.Tensor) and weight.device == making.device:
        making.take(0, weight)
    else:
        size = min(max(stored.rows * row_bytes(stored) // 32, _LEAST_PIECE), _MOST_PIECE)
        for piece, _ in filled(((piece, None) for piece in making.pieces(size)), size, _ahead(size)):
            making.take(piece.start, piece.into)
    qweight, scale, is_finite = making.result()
    if not is_finite:
        raise InputError(why_not_finite(stored))
    return Payload(qweight.to(device), None if scale is None else scale.to(device))
