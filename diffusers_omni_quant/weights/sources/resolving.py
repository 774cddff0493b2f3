"""From a reference to the files that it means."""

from __future__ import annotations

import os

from ...ggml import part_names
from .choosing import choose_file, choose_projector
from .file import File
from .references import parse_reference
from .stores import HubOptions, Store

_DEFAULTS = HubOptions()


def locate(
    reference: str | os.PathLike[str], suffix: str, options: HubOptions = _DEFAULTS, *, mmproj: bool = False
) -> list[File]:
    """The file, or all the parts of a split one.

    Where `reference` leaves a choice, vision projectors are candidates only with `mmproj`, and then nothing else is.
    """
    parsed = parse_reference(reference, options)
    return _all_parts(parsed.store, choose_file(parsed, suffix, mmproj))


def projector_beside(model: File) -> list[File] | None:
    """The vision projector that belongs to a GGUF model, if there is one."""
    projector = choose_projector(model.store, model.path)
    return None if projector is None else _all_parts(model.store, projector)


def _all_parts(store: Store, name: str) -> list[File]:
    parts = part_names(name)
    if missing := [part for part in parts if not store.has(part)]:
        raise FileNotFoundError(
            f"A split file has {len(parts)} parts, of which {store} lacks {len(missing)}, "
            f"starting with {missing[0]!r}. Download all parts into the same folder."
        )
    return [File(store, part) for part in parts]
