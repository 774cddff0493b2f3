"""From a reference to files on disk, or to streams."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO

from ..ggml import part_names
from .choosing import choose_file, choose_projector
from .references import parse_reference
from .stores import HubOptions, Store

_DEFAULTS = HubOptions()


def resolve(
    reference: str | os.PathLike[str], suffix: str, options: HubOptions = _DEFAULTS, *, mmproj: bool = False
) -> Path:
    """The local path of the file, downloaded if need be. Of a split file, the first part, with the others beside it.

    Where `reference` leaves a choice, vision projectors are candidates only with `mmproj`, and then nothing else is.
    """
    parsed = parse_reference(reference, options)
    return _fetch(parsed.store, choose_file(parsed, suffix, mmproj))


def find_mmproj(reference: str | os.PathLike[str], options: HubOptions = _DEFAULTS) -> Path | None:
    """The vision projector beside the GGUF model that `reference` means, if there is one."""
    parsed = parse_reference(reference, options)
    projector = choose_projector(parsed.store, choose_file(parsed, ".gguf"))
    return None if projector is None else _fetch(parsed.store, projector)


@contextmanager
def open_stream(
    reference: str | os.PathLike[str], suffix: str, options: HubOptions = _DEFAULTS
) -> Iterator[list[tuple[str, BinaryIO, int]]]:
    """The name, a seekable stream and the size of each part of the file. Only what is read is downloaded."""
    parsed = parse_reference(reference, options)
    with ExitStack() as stack:
        parts = []
        for name in _all_parts(parsed.store, choose_file(parsed, suffix)):
            stream = stack.enter_context(parsed.store.open(name))
            size = stream.seek(0, os.SEEK_END)
            stream.seek(0)
            parts.append((parsed.store.locate(name), stream, size))
        yield parts


def _fetch(store: Store, name: str) -> Path:
    paths = [store.fetch(part) for part in _all_parts(store, name)]
    return paths[0]


def _all_parts(store: Store, name: str) -> list[str]:
    parts = part_names(name)
    if missing := [part for part in parts if not store.has(part)]:
        raise FileNotFoundError(
            f"A split file has {len(parts)} parts, of which {store} lacks {len(missing)}, starting with {missing[0]}. "
            "Download all parts into the same folder."
        )
    return parts
