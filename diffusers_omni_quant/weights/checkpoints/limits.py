"""Bounds the work that a safetensors header can ask for, by the limits that hold for GGUF."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from ...common.errors import InputError
from ...common.strict_json import parse_json
from ...ggml.header import MAX_DIMENSIONS, MAX_ELEMENTS, MAX_NAME_BYTES, MAX_TENSORS

MAX_HEADER_BYTES = 32 * 2**20
MAX_JSON_ITEMS = 16 * MAX_TENSORS  # A tensor's entry has about ten.
MAX_MARKER_BYTES = 2**20  # Of all `comfy_quant` tensors together. Published ones have under 100 each.


def check_limit(claimed: int, limit: int, what: str) -> None:
    if claimed > limit:
        raise InputError(f"it has {claimed:,} {what}, and the limit is {limit:,}")


def parse_bounded(text: str | bytes, source: str) -> Any:
    """Counts the items of a JSON text before any is made. The text within its strings costs nothing."""
    data = text.encode(errors="replace") if isinstance(text, str) else text
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    check_limit(unescaped.count(b'"') // 2, MAX_JSON_ITEMS, f"strings in {source}")
    structure = b"".join(unescaped.split(b'"')[::2])
    check_limit(sum(map(structure.count, (b",", b"[", b"{"))), MAX_JSON_ITEMS, f"items in {source}")
    return parse_json(text, source)


def check_tensor(name: str, shape: Sequence[int]) -> None:
    check_limit(len(name.encode(errors="replace")), MAX_NAME_BYTES, "bytes in a name")
    check_limit(len(shape), MAX_DIMENSIONS, f"dimensions for {name}")
    if math.prod(filter(None, shape)) > MAX_ELEMENTS:
        raise InputError(f"{name} has an absurd shape")
