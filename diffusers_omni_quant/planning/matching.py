"""Checks a checkpoint against a model before any weight is read, so that none is ever left random."""

from __future__ import annotations

import math
import re
import warnings
from collections.abc import Collection, Mapping

from ..common.errors import InputError, printable
from ..families import Family, unwrapped
from ..weights.checkpoints.stored import Checkpoint, Stored
from .blueprint import Blueprint
from .patterns import abridged, matches_any

_INDEX = re.compile(r"\.\d+\.")
_REMEDY = "Use the file that was made for this model, or the base repository that the file was made from."


def inside(name: str, modules: Collection[str]) -> bool:
    return any(name == module or name.startswith(module + ".") for module in modules)


def checked(file: Checkpoint, blueprint: Blueprint, absent: Collection[str], allow_surplus: bool) -> dict[str, Stored]:
    """The tensors that the model needs, in its shapes. A tied tensor is listed under its source's name."""
    model_name, tensors = blueprint.name, dict(file.tensors)
    for alias, source in blueprint.ties.items():
        if alias in tensors:
            tensors.setdefault(source, tensors[alias])
    needed = {n: shape for n, shape in blueprint.shapes.items() if n not in blueprint.ties and not inside(n, absent)}

    def other_model(problem: str) -> InputError:
        guess = _guess(tensors, blueprint.family)
        return InputError(f"{file.name} does not fit {model_name}: {problem}.{guess} {_REMEDY}")

    fits = {n: _fits(n, tensors[n].shape, shape, blueprint.family) for n, shape in needed.items() if n in tensors}
    missing = needed.keys() - tensors.keys()
    surplus = set() if allow_surplus else tensors.keys() - blueprint.shapes.keys()
    # A model of no known family may descend from the file's, and share its markers.
    is_evidence = bool(blueprint.family.markers) or 2 * len(missing) > len(needed)
    if (missing or surplus) and is_evidence and file.family is not None and file.family is not blueprint.family:
        article = "an" if file.family.name[0] in "AEIOU" else "a"
        raise InputError(f"{file.name} holds {article} {file.family.name} model, and not {model_name}. {_REMEDY}")
    if name := next((name for name, fit in fits.items() if not fit), None):
        raise other_model(f"{name} is {tensors[name].shape} in the file and {needed[name]} in the model")
    if missing or surplus:
        problems = (
            f"it {verb} {abridged(names)}" for verb, names in (("lacks", missing), ("also has", surplus)) if names
        )
        if _are_whole_blocks(missing, fits) and _are_whole_blocks(surplus, fits):
            raise other_model(f"it has another number of blocks, and {'; '.join(problems)}")
        raise _not_understood(file.name, model_name, missing, surplus)
    return {name: tensors[name].reshaped(shape) for name, shape in needed.items()}


def _are_whole_blocks(names: Collection[str], found: Collection[str]) -> bool:
    """Whether the names are those of further blocks, of a kind that file and model have in common."""
    kinds, blocks = {_INDEX.sub(".#.", name, 1) for name in found}, {_block(name) for name in found}
    return all(_INDEX.sub(".#.", name, 1) in kinds and _block(name) not in blocks for name in names)


def _block(name: str) -> str:
    return name[: match.end()] if (match := _INDEX.search(name)) else ""


def _not_understood(file: str, model: str, missing: Collection[str], surplus: Collection[str]) -> InputError:
    if not surplus:
        return InputError(f"{file} lacks {abridged(missing)}, which {model} needs. Use a file of the whole model.")
    lack = f", and it lacks {abridged(missing)}" if missing else ""
    return InputError(
        f"{file} has tensors that were not understood for {model}: {abridged(surplus)}{lack}. It may be a variant that "
        "the class does not implement, or use names that this package does not know. Use another file of the model, "
        "or quantize its own checkpoint at load."
    )


def _fits(name: str, found: tuple[int, ...], wanted: tuple[int, ...], family: Family) -> bool:
    # Writers built on ggml drop dimensions of size 1.
    if [size for size in found if size != 1] == [size for size in wanted if size != 1]:
        return True
    return math.prod(found) == math.prod(wanted) and matches_any(family.reshaped, name)


def _guess(tensors: Mapping[str, Stored], family: Family) -> str:
    if family.widths is None:
        return ""
    telltale, releases = family.widths
    release = next((releases.get(t.rows) for name, t in tensors.items() if unwrapped(name) == telltale), None)
    return f" The file has the width of {release}." if release else ""


def check_settings(file: Checkpoint, blueprint: Blueprint) -> None:
    """Another language model can have the same tensors, and only its header tells the two apart."""
    architecture, known = file.metadata.get("general.architecture"), blueprint.family.header_architectures
    differences = []
    if architecture and known and architecture not in known:
        differences.append(f"the architecture is {architecture!r}, not {known[0]!r}")
    for key, expected in blueprint.header_settings.items():
        found = file.metadata.get(f"{architecture}.{key}")
        if isinstance(found, int | float) and not math.isclose(found, expected, rel_tol=1e-4):
            differences.append(f"{key} is {found:g}, not {expected:g}")
    if differences:
        message = f"{file.name} may be another model than this {blueprint.name}: {'; '.join(differences)}. {_REMEDY}"
        warnings.warn(printable(message), stacklevel=2)
