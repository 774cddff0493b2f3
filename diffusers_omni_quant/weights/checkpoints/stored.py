"""A tensor in a file. Rows can be split, reordered and joined without reading or unpacking them."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ... import ggml
from ...common.errors import InputError
from ...families import Family
from ...formats import FORMATS, Payload
from ..sources import File
from ..sources.file import Extent

PLAIN_TYPES = {
    **ggml.FLOAT_TYPES,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
    "C64": torch.complex64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
}
TYPE_NAMES = {dtype: name for name, dtype in PLAIN_TYPES.items()}
_MAX_SIDE_OF_EMPTY = 2**20

RowReader = Callable[[int, int], torch.Tensor]


@dataclass(frozen=True)
class Stored:
    format: str
    """A key of `PLAIN_TYPES`, or of `FORMATS` for a packed matrix."""
    shape: tuple[int, ...]
    read_rows: RowReader
    """Rows start to stop, in new memory: bytes for a packed matrix, values otherwise."""
    read_scales: RowReader | None = None
    weight_only: bool = False
    """The file asks that this layer's activations stay unquantized."""
    extent_of: Callable[[int], Extent] | None = None
    """Where a row starts, if all the rows lie in a file in their order and as they are."""
    padded_to: tuple[int, int] = (1, 1)
    """The multiples to which the file has padded a matrix's rows and columns. Only the model knows its real shape."""
    input_scale: Stored | None = None
    """For a format that `scales_input`."""

    @property
    def packed(self) -> bool:
        return self.format not in PLAIN_TYPES

    @property
    def rows(self) -> int:
        return self.shape[0] if self.shape else 1

    def read(self) -> torch.Tensor:
        data = self.read_rows(0, self.rows)
        return data if self.packed else data.reshape(self.shape)

    def payload(self, start: int, stop: int) -> Payload:
        return Payload(self.read_rows(start, stop), self.read_scales(start, stop) if self.read_scales else None)

    def unpacked(self) -> Stored:
        if not self.packed:
            return self

        def read_rows(start: int, stop: int) -> torch.Tensor:
            rows = FORMATS[self.format].decode(self.payload(start, stop), torch.float32)
            return rows if self.input_scale is None else rows * self.input_scale.read()

        return Stored("F32", self.shape, read_rows)

    def as_integers(self) -> Stored:
        """The bits of a float32 tensor, which no library casts."""
        return Stored("I32", self.shape, lambda start, stop: self.read_rows(start, stop).view(torch.int32))

    def select(self, index: torch.Tensor) -> Stored:
        """The rows that `index` lists, in its order."""

        def selecting(read: RowReader) -> RowReader:
            def read_rows(start: int, stop: int) -> torch.Tensor:
                wanted = index[start:stop]
                first, last = int(wanted.min()), int(wanted.max())
                block = read(first, last + 1)
                return block if bool((wanted.diff() == 1).all()) else block[wanted - first]

            return read_rows

        scales = self.read_scales and selecting(self.read_scales)
        shape = (len(index), *self.shape[1:])
        whole, is_run = self.extent_of, len(index) > 0 and bool((index.diff() == 1).all())
        extent_of = (lambda row: whole(int(index[0]) + row)) if whole and is_run else None
        # Padding rows are last only if all rows are kept in their order.
        padded_to = self.padded_to if is_run and len(index) == self.rows else (1, self.padded_to[1])
        rows = selecting(self.read_rows)
        return replace(self, shape=shape, read_rows=rows, read_scales=scales, extent_of=extent_of, padded_to=padded_to)

    def cropped(self, shape: tuple[int, ...]) -> Stored:
        """Without its padding, if it is a padded matrix of `shape`. Part of a group of columns cannot stay packed."""
        padded = tuple(-(-size // step) * step for size, step in zip(shape, self.padded_to, strict=False))
        if shape == self.shape or len(shape) != 2 or padded != self.shape:
            return self
        rows = self.select(torch.arange(shape[0]))
        if rows.shape == shape:
            return rows
        return Stored("F32", shape, lambda start, stop: rows.unpacked().read_rows(start, stop)[:, : shape[1]].clone())

    def reshaped(self, shape: tuple[int, ...]) -> Stored:
        """Stays packed if the new rows are whole blocks, since blocks lie in the order of the flat tensor."""
        if shape == self.shape:
            return self
        if self.format in ggml.FORMATS and len(shape) == 2 and shape[1] % ggml.FORMATS[self.format].block_size == 0:
            return Stored(self.format, shape, self._regrouped(shape[0], (-1,)))
        plain = self.unpacked()
        return Stored(plain.format, shape, plain._regrouped(shape[0] if shape else 1, shape[1:]))

    def _regrouped(self, rows: int, row_shape: tuple[int, ...]) -> RowReader:
        """The same data as so many rows. It reads only the old rows that those asked for overlap."""

        def read_rows(start: int, stop: int) -> torch.Tensor:
            if not self.rows or not rows:
                return self.read().reshape(rows, *row_shape)
            first, last = start * self.rows // rows, -(-stop * self.rows // rows)
            data = self.read_rows(first, last).flatten()
            old_size = len(data) // (last - first)
            size, skipped = old_size * self.rows // rows, first * old_size
            return data[start * size - skipped : stop * size - skipped].view(stop - start, *row_shape)

        return read_rows


@dataclass
class Checkpoint:
    name: str
    """The file, for error messages."""
    tensors: dict[str, Stored] = field(default_factory=dict)
    metadata: dict[str, Any] = field(default_factory=dict)
    files: list[File] = field(default_factory=list)
    family: Family | None = None
    """What the names of one model's tensors have shown it to be."""

    def download(self) -> None:
        for file in self.files:
            file.download()


def in_file(file: File, offset: int, format: str, shape: tuple[int, ...]) -> Stored:
    # The file's size bounds the rows of every tensor but an empty one.
    if 0 in shape and max(shape) > _MAX_SIDE_OF_EMPTY:
        raise InputError(f"{file} has a tensor of the absurd shape {shape}. Download it again.")
    if format in PLAIN_TYPES:
        dtype, stored_shape = PLAIN_TYPES[format], shape
        row_bytes = math.prod(shape[1:]) * dtype.itemsize
    else:
        dtype, stored_shape = torch.uint8, (math.prod(shape[:-1]), shape[-1])
        row_bytes = ggml.row_bytes(format, shape[-1])
    row_shape = shape[1:] if format in PLAIN_TYPES else (row_bytes,)

    def read_rows(start: int, stop: int) -> torch.Tensor:
        data = file.read(offset + start * row_bytes, (stop - start) * row_bytes)
        return data.view(dtype).view(stop - start, *row_shape)

    return Stored(
        format, stored_shape, read_rows, extent_of=lambda row: file.extent(offset + row * row_bytes)
    ).reshaped(shape)


def in_memory(tensor: torch.Tensor, mapped_from: File | None = None) -> Stored:
    rows = torch.atleast_1d(tensor.detach())

    def read_rows(start: int, stop: int) -> torch.Tensor:
        with contextlib.nullcontext() if mapped_from is None else mapped_from.open():  # Raises if it has changed.
            return rows[start:stop].to("cpu", copy=True)

    return Stored(TYPE_NAMES[tensor.dtype], tuple(tensor.shape), read_rows)


def joined(parts: Sequence[Stored]) -> Stored:
    """The parts' rows one after another; unpacked, unless all have one format."""
    if len(parts) == 1:
        return parts[0]
    mixed = len({part.format for part in parts}) > 1 or any(part.input_scale for part in parts)
    if mixed:
        parts = [part.unpacked() for part in parts]

    def joining(readers: Sequence[RowReader]) -> RowReader:
        def read_rows(start: int, stop: int) -> torch.Tensor:
            pieces = []
            for part, read in zip(parts, readers, strict=True):
                if start < part.rows and stop > 0:
                    pieces.append(read(max(start, 0), min(stop, part.rows)))
                start, stop = start - part.rows, stop - part.rows
            data = torch.cat(pieces)
            return data.float() if mixed else data

        return read_rows

    scale_readers = [part.read_scales for part in parts if part.read_scales]
    return Stored(
        "F32" if mixed else parts[0].format,
        (sum(part.rows for part in parts), *parts[0].shape[1:]),
        joining([part.read_rows for part in parts]),
        joining(scale_readers) if scale_readers else None,
    )
