"""Picks one file of a store by its name, or says which ones there are. It never settles for a near match."""

from __future__ import annotations

import difflib
import re
from pathlib import PurePosixPath

from ...common.errors import InputError, printable
from ...ggml import part_names
from .references import Reference
from .stores import Store

LISTED_CANDIDATES = 40
PROJECTOR_PRECISIONS = ("F16", "BF16", "F32", "Q8_0")  # Best first.

_PRECISION = re.compile(r"(?<![a-z0-9])(b?fp?(16|32)|i?q\d(_[a-z0-9]{1,3})*)(?![a-z0-9])")


def choose_file(reference: Reference, suffix: str, mmproj: bool = False) -> str:
    """The model, or with `mmproj` the vision projector, that `reference` means: the first part, if it is split."""
    store, path, tag = reference.store, reference.path, reference.tag
    if path and store.has(path):
        if tag and not _has_tag(path, tag):
            raise InputError(f"{store.locate(path)} is a file, so :{tag} has nothing to choose from. Leave it out.")
        return part_names(path)[0]

    kind = f"mmproj {suffix} file" if mmproj else f"{suffix} file"
    everything = _checkpoints(store, suffix, mmproj)
    prefix = f"{path}/" if path else ""
    inside = [name for name in everything if name.startswith(prefix)]
    if path and not inside:
        everything.sort(key=lambda name: -difflib.SequenceMatcher(None, path.lower(), name.lower()).ratio())
        raise FileNotFoundError(f"There is no {kind} at {path!r} in {store}.{_offer(store, everything)}")

    matches = [name for name in inside if tag is None or _has_tag(name.removeprefix(prefix), tag)]
    if mmproj:
        matches = _best_precisions(matches)
    wanted = f"{kind} of type {tag}" if tag else kind
    if not matches:
        raise FileNotFoundError(f"There is no {wanted} in {store}.{_offer(store, inside)}")
    if len(matches) > 1:
        raise InputError(f"There is more than one {wanted} in {store}.{_offer(store, matches)}")
    return matches[0]


def choose_projector(store: Store, model: str) -> str | None:
    """The projector in the folder of `model`, or else in the nearest folder above it that has one."""
    projectors = _checkpoints(store, ".gguf", mmproj=True)
    for folder in PurePosixPath(model).parents:
        beside = _best_precisions([name for name in projectors if PurePosixPath(name).parent == folder])
        # One folder can hold the text encoders of many models.
        namesakes = [name for name in beside if _model_name(name) and _model_name(model).startswith(_model_name(name))]
        if namesakes:
            return max(namesakes, key=lambda name: len(_model_name(name)))
        if len(beside) > 1:
            raise InputError(f"More than one mmproj file could belong to {store.locate(model)}.{_offer(store, beside)}")
        if beside:
            return beside[0]
    return None


def _checkpoints(store: Store, suffix: str, mmproj: bool) -> list[str]:
    names = {part_names(name)[0] for name in store.files if name.lower().endswith(suffix)}
    return sorted(name for name in names if ("mmproj" in PurePosixPath(name).name.lower()) == mmproj)


def _has_tag(name: str, tag: str) -> bool:
    """Whether `tag` is a whole word of `name`: F16 is not in BF16, and Q4_K is not in Q4_K_M."""
    longer_type = r"_([a-z0-9]|x+[sl]|nl)(?![a-z0-9])"
    return re.search(rf"(?<![a-z0-9]){re.escape(tag)}(?![a-z0-9]|{longer_type})", name, re.IGNORECASE) is not None


def _model_name(name: str) -> str:
    """The letters and digits that a file's name shares with its other precisions and its projector."""
    return re.sub(r"mmproj|[^a-z0-9]", "", _PRECISION.sub("", PurePosixPath(name).stem.lower()))


def _best_precisions(projectors: list[str]) -> list[str]:
    """One file for each distinct projector."""
    best: dict[tuple[PurePosixPath, str], str] = {}
    for name in sorted(projectors, key=lambda name: [not _has_tag(name, tag) for tag in PROJECTOR_PRECISIONS]):
        best.setdefault((PurePosixPath(name).parent, _model_name(name)), name)
    return sorted(best.values())


def _offer(store: Store, names: list[str]) -> str:
    if not names:
        return " It has none at all: check the reference."
    lines = [printable(store.locate(name)) for name in names[:LISTED_CANDIDATES]]
    if len(names) > LISTED_CANDIDATES:
        lines.append(f"and {len(names) - LISTED_CANDIDATES} more")
    return "\n  ".join([" Name one of these:", *lines])
