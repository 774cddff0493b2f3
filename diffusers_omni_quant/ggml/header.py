"""Parses the header of one GGUF file, trusting none of its counts, lengths or offsets.

`gguf.GGUFReader` builds an array for every token of a vocabulary, and allocates whatever a damaged count asks for.
"""

from __future__ import annotations

import itertools
import math
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import gguf

from ..common.errors import InputError
from .formats import FLOAT_TYPES, FORMATS, INTEGER_TYPES, tensor_bytes

MAX_HEADER_BYTES = 128 * 2**20
MAX_TENSORS = 2**15
MAX_KEYS = 2**15
MAX_NAME_BYTES = 1024
MAX_DIMENSIONS = 8
MAX_ELEMENTS = 2**40  # Of one tensor.
MAX_ARRAY_ITEMS = 2**21  # Of all arrays together, leaving out skipped numbers, which cost nothing.
MAX_ARRAY_DEPTH = 4

# Longer values are left out of the metadata.
KEPT_ARRAY_ITEMS = 1024
KEPT_STRING_BYTES = 2**16

_READ_BYTES = 2**20  # Large, because each read of a remote stream is a request.
_PARSED_ITEM_COST = 64  # Making a string or a list takes at most as long as skipping this many strings.
_STRING, _ARRAY = gguf.GGUFValueType.STRING, gguf.GGUFValueType.ARRAY
_NUMBER_CODES = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_TYPE_NAMES = {member.value: member.name for member in gguf.GGMLQuantizationType}
_DOWNLOAD_AGAIN = "Download it again."


@dataclass(frozen=True)
class TensorInfo:
    name: str
    ggml_type: str
    shape: tuple[int, ...]
    """In weights, not bytes, and in PyTorch's order."""
    path: Path
    offset: int
    """From the start of the file."""
    nbytes: int


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    tensors: dict[str, TensorInfo]


def parse_header(stream: BinaryIO, size: int, name: str) -> Header:
    """Read the header of a seekable stream of `size` bytes. `name` is the file's path, for tensors and errors."""
    return _Parser(stream, size, name).header()


def describe_other_file(start: bytes, expected: str = "b'GGUF'") -> str:
    """What a file that starts with these bytes is, and what to do about it."""
    text = start.lstrip(b"\xef\xbb\xbf \t\r\n").lower()
    if not start:
        return f"it is empty. {_DOWNLOAD_AGAIN}"
    if text.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer. Run `git lfs pull`, or give its Hub reference in place of the path."
    if text.startswith((b"<!doctype", b"<html", b"<head", b"<?xml")):
        return "it is an HTML page. Download the file itself, or give the page's Hub URL in place of the path."
    if start[8:9] == b"{":
        return "it is a safetensors file. Use the model's .gguf file, or FP8Config if this one holds FP8 weights."
    return f"it starts with {start[:4]!r}, not {expected}. Check that it is the right file, or download it again."


class _Parser:
    def __init__(self, stream: BinaryIO, size: int, name: str) -> None:
        self.stream, self.size, self.name, self.path = stream, size, name, Path(name)
        self.position = 0
        self.window, self.window_start = b"", 0
        self.array_items = 0

    def header(self) -> Header:
        self.check_signature()
        tensor_count, key_count = self.numbers("Q", 2)
        self.check_limit(tensor_count, MAX_TENSORS, "tensors")
        self.check_limit(key_count, MAX_KEYS, "metadata keys")

        metadata = {}
        for _ in range(key_count):
            key = self.identifier()
            if (value := self.value(self.number("I"))) is not None:
                metadata[key] = value
        entries = [self.tensor_entry() for _ in range(tensor_count)]

        alignment = metadata.get("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
        if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
            raise self.damaged(f"its alignment, {alignment!r:.40}, is not a power of two")
        data_start = self.position + -self.position % alignment

        tensors: dict[str, TensorInfo] = {}
        for name, ggml_type, shape, offset in entries:
            if name in tensors:
                raise self.damaged(f"it lists tensor {name!r} twice")
            nbytes = tensor_bytes(ggml_type, shape)
            tensors[name] = TensorInfo(name, ggml_type, shape, self.path, data_start + offset, nbytes)
        self.check_extents([tensor for tensor in tensors.values() if tensor.nbytes])
        return Header(metadata, tensors)

    def check_signature(self) -> None:
        start = self.take(min(self.size, 64))
        if not start or not b"GGUF".startswith(start[:4]):
            raise InputError(f"{self.name} is not a GGUF file: {describe_other_file(start)}")
        self.position = 0
        _, version = self.numbers("I", 2)
        if version in (2 << 24, 3 << 24):
            raise InputError(f"{self.name} is a big-endian GGUF file. Convert it with `gguf-convert-endian`.")
        if version not in (2, 3):
            raise InputError(f"{self.name} has GGUF version {version}. Use a file of version 2 or 3.")

    def check_extents(self, tensors: list[TensorInfo]) -> None:
        tensors.sort(key=lambda tensor: tensor.offset)
        for first, second in itertools.pairwise(tensors):
            if first.offset + first.nbytes > second.offset:
                raise self.damaged(f"tensors {first.name!r} and {second.name!r} overlap")
        if tensors and (end := tensors[-1].offset + tensors[-1].nbytes) > self.size:
            raise self.cut_off(f"its tensors need {end:,}")

    def tensor_entry(self) -> tuple[str, str, tuple[int, ...], int]:
        name = self.identifier()
        dimensions = self.number("I")
        self.check_limit(dimensions, MAX_DIMENSIONS, f"dimensions for tensor {name!r}")
        shape = self.numbers("Q", dimensions)[::-1]
        if math.prod(filter(None, shape)) > MAX_ELEMENTS:
            raise self.damaged(f"tensor {name!r} has the absurd shape {shape}")
        type_id = self.number("I")
        ggml_type = _TYPE_NAMES.get(type_id, f"number {type_id}")
        if not any(ggml_type in known for known in (FORMATS, FLOAT_TYPES, INTEGER_TYPES)):
            raise InputError(
                f"{self.name} stores tensor {name!r} in an unknown or unsupported type, {ggml_type}. "
                "Use another quantization of the model, such as Q4_K_M or Q8_0."
            )
        if ggml_type in FORMATS and (not shape or shape[-1] % FORMATS[ggml_type].block_size):
            raise self.damaged(f"the rows of tensor {name!r}, of shape {shape}, are not whole {ggml_type} blocks")
        return name, ggml_type, shape, self.number("Q")

    def value(self, value_type: int, depth: int = 0) -> Any:
        """The next metadata value, or None if it is too long to keep."""
        if value_type == _ARRAY:
            return self.array(depth + 1)
        if value_type != _STRING:
            return self.number(self.number_code(value_type))
        length = self.number("Q")
        if length <= KEPT_STRING_BYTES:
            return self.take(length).decode(errors="replace")
        self.skip(length)
        return None

    def array(self, depth: int) -> list[Any] | None:
        self.check_limit(depth, MAX_ARRAY_DEPTH, "levels of nested arrays")
        item_type, count = self.number("I"), self.number("Q")
        keep = count <= KEPT_ARRAY_ITEMS
        if item_type not in (_STRING, _ARRAY):
            code = self.number_code(item_type)
            if keep:
                self.count_items(count)
                return list(self.numbers(code, count))
            self.skip(count * struct.calcsize(code))
        elif item_type == _STRING and not keep:
            self.count_items(count)
            self.skip_strings(count)
        else:
            self.count_items(count * _PARSED_ITEM_COST)
            items = [self.value(item_type, depth) for _ in range(count)]
            if keep and None not in items:
                return items
        return None

    def skip_strings(self, count: int) -> None:
        """The only loop that runs once per token, so it walks the window with no checks of its own."""
        length_at = struct.Struct("<Q").unpack_from
        while count:
            self.skip(self.number("Q"))  # Moves the window when it has run out.
            count -= 1
            window, cursor, last = self.window, self.position - self.window_start, len(self.window) - 8
            while count and cursor <= last:
                cursor += 8 + length_at(window, cursor)[0]
                count -= 1
            self.skip(self.window_start + cursor - self.position)

    def identifier(self) -> str:
        length = self.number("Q")
        self.check_limit(length, MAX_NAME_BYTES, "bytes in a name")
        return self.take(length).decode(errors="replace")

    def number_code(self, value_type: int) -> str:
        if value_type not in _NUMBER_CODES:
            raise self.damaged(f"its metadata has a value of unknown type {value_type}")
        return _NUMBER_CODES[value_type]

    def number(self, code: str) -> Any:
        return self.numbers(code, 1)[0]

    def numbers(self, code: str, count: int) -> tuple[Any, ...]:
        layout = f"<{count}{code}"
        return struct.unpack(layout, self.take(struct.calcsize(layout)))

    def take(self, length: int) -> bytes:
        start = self.position
        self.skip(length)
        if self.position > self.window_start + len(self.window):
            self.stream.seek(start)
            self.window, self.window_start = self.stream.read(min(_READ_BYTES, self.size - start)), start
            if len(self.window) < length:
                raise OSError(f"{self.name} ended before its stated size of {self.size:,} bytes. {_DOWNLOAD_AGAIN}")
        return self.window[start - self.window_start : self.position - self.window_start]

    def skip(self, length: int) -> None:
        self.position += length
        self.check_limit(self.position, MAX_HEADER_BYTES, "bytes of header")
        if self.position > self.size:
            raise self.cut_off(f"its header needs at least {self.position:,}")

    def count_items(self, count: int) -> None:
        self.array_items += count
        if self.array_items > MAX_ARRAY_ITEMS:
            raise self.damaged("its metadata claims far more array items than any vocabulary has")

    def check_limit(self, claimed: int, limit: int, what: str) -> None:
        if claimed > limit:
            raise self.damaged(f"it claims {claimed:,} {what}, and the limit is {limit:,}")

    def damaged(self, cause: str) -> InputError:
        return InputError(f"{self.name} is damaged: {cause}. {_DOWNLOAD_AGAIN}")

    def cut_off(self, need: str) -> InputError:
        return InputError(f"{self.name} is cut off: it has {self.size:,} bytes, and {need}. {_DOWNLOAD_AGAIN}")
