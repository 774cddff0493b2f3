"""Checks a checkpoint against a model before any weight is read, so that none is ever left random."""

from __future__ import annotations

import math
import warnings
from collections.abc import Collection, Mapping

from ..common.errors import InputError, printable
from ..families import Family, family_of_tensors, unwrapped
from ..weights.checkpoints.converters import convert
from ..weights.checkpoints.renaming import file_groups, to_model_names
from ..weights.checkpoints.stored import Checkpoint, Stored
from .blueprint import Blueprint
from .patterns import abridged, matches_any

_REMEDY = "Use the file that was made for this model, or the base repository that the file was made from."


def inside(name: str, modules: Collection[str]) -> bool:
    return any(name == module or name.startswith(module + ".") for module in modules)


def renamed(file: Checkpoint, blueprint: Blueprint) -> Checkpoint:
    """A published file's tensors under the model's names, less those that no model has use for."""
    family, model_name = blueprint.family, blueprint.name
    found = family_of_tensors(file.tensors)
    if family.markers and found not in (None, family):
        raise InputError(f"{file.name} holds a {found.name} model, and {model_name} is {family.name}. {_REMEDY}")

    tensors = {name: stored for name, stored in file.tensors.items() if name not in family.flags}
    if not family.markers:
        tensors = _converted(tensors, blueprint, file.name)

    full_names = {unwrapped(name): name for name in blueprint.shapes}
    shapes = {short: blueprint.shapes[name] for short, name in full_names.items()}
    try:
        tensors = to_model_names(tensors, family, shapes, blueprint.head_size)
    except ValueError as error:
        raise InputError(f"{file.name} {error}. {_REMEDY}") from error
    wanted = {n: t for n, t in tensors.items() if n in full_names or not matches_any(family.surplus, n)}
    return Checkpoint(file.name, {full_names.get(name, name): stored for name, stored in wanted.items()})


def _converted(tensors: dict[str, Stored], blueprint: Blueprint, file: str) -> dict[str, Stored]:
    wanted = blueprint.shapes.keys()
    if blueprint.converter is None or tensors.keys() == wanted:
        return tensors
    has_own_names = tensors.keys() > wanted
    # A family's rules may add to the converter, which then need not give those names.
    unruled = [name for name, _, rule in file_groups(list(wanted), blueprint.family) if rule is None]
    try:
        converted = convert(tensors, blueprint.converter, set(unruled))
    except ValueError as error:
        if has_own_names:
            return tensors
        raise InputError(
            f"{file} does not use the names of {blueprint.name}, and {error}. "
            "Use a file with diffusers names, or quantize the original checkpoint at load."
        ) from error
    if not has_own_names:
        return converted
    # The converter only says whether the other tensors are unused: it may reorder rows that are in order already.
    return {name: tensors[name] for name in wanted} if converted.keys() == wanted else tensors


def checked(file: Checkpoint, blueprint: Blueprint, absent: Collection[str], allow_surplus: bool) -> dict[str, Stored]:
    """The tensors that the model needs, in its shapes. A tied tensor is listed under its source's name."""
    model_name, tensors = blueprint.name, dict(file.tensors)
    for alias, source in blueprint.ties.items():
        if alias in tensors:
            tensors.setdefault(source, tensors[alias])
    needed = {n: shape for n, shape in blueprint.shapes.items() if n not in blueprint.ties and not inside(n, absent)}

    def mismatch(problem: str) -> InputError:
        return InputError(
            f"{file.name} does not fit {model_name}: {problem}.{_guess(tensors, blueprint.family)} {_REMEDY}"
        )

    for name, shape in needed.items():
        if name in tensors and not _fits(name, tensors[name].shape, shape, blueprint.family):
            raise mismatch(f"{name} is {tensors[name].shape} in the file and {shape} in the model")
    missing = needed.keys() - tensors.keys()
    surplus = set() if allow_surplus else tensors.keys() - blueprint.shapes.keys()
    if surplus and 2 * len(missing) > len(needed):
        raise InputError(
            f"{file.name} names its tensors in a layout that this package does not know for {model_name}: it has "
            f"{abridged(surplus)}, where the model has {abridged(missing)}. If it is this model's file, quantize the "
            "model's own checkpoint at load instead."
        )
    if missing or surplus:
        problems = [
            f"it {verb} {abridged(names)}" for verb, names in (("lacks", missing), ("also has", surplus)) if names
        ]
        raise mismatch("; ".join(problems))
    return {name: tensors[name].reshaped(shape) for name, shape in needed.items()}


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
