"""Finds a model in a published file, and gives its tensors the model's names."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace

from ..common.errors import InputError
from ..families import family_of_tensors, unwrapped
from ..weights.checkpoints.converters import convert
from ..weights.checkpoints.identifying import family_in, main_part
from ..weights.checkpoints.prefixes import prefixes, without_prefix
from ..weights.checkpoints.published import is_side_tensor, model_in
from ..weights.checkpoints.renaming import file_groups, to_model_names
from ..weights.checkpoints.stored import Checkpoint, Stored
from .blueprint import Blueprint
from .patterns import matches_any

_WRAPPER = re.compile(r"(^|\.)(language_)?model\.$")
_CONVERTED_PREFIXES = 8  # A converter takes up to a second for each.
# What lies beside a model that has no prefix of its own.
_COMPONENTS = ("vae", "audio_vae", "vocoder", "first_stage_model", "text_encoders", "conditioner", "cond_stage_model")


def in_model_names(file: Checkpoint, blueprint: Blueprint) -> Checkpoint:
    """The model's tensors in the file, with those beside them that were not understood."""
    prefix = _prefix(file, blueprint)
    own = model_in(file, prefix)
    own.family = family_in(file, prefix) or (None if prefix else main_part(file)[1])
    try:
        return replace(own, tensors=_named(own.tensors, blueprint))
    except ValueError as error:
        raise InputError(f"{file.name} {error}. Use another file of {blueprint.name}.") from error


def _prefix(file: Checkpoint, blueprint: Blueprint) -> str:
    """The one under which most of the model lies; of equals, the one with the least else."""
    weights, size = {n: t for n, t in file.tensors.items() if not is_side_tensor(n)}, len(blueprint.shapes)
    parts = {prefix: without_prefix(prefix, weights) for prefix in prefixes(weights, fewest=size // 8)}
    if blueprint.decoder_layers:  # A decoder's head and vision tower lie beside its wrappers, and are part of it.
        parts = {prefix: part for prefix, part in parts.items() if not _WRAPPER.search(prefix)}
    marked = [prefix for prefix, part in parts.items() if family_of_tensors(part) is blueprint.family]
    if len(marked) == 1 and blueprint.family.bases:  # Spares a diffusion model a second run of its converter.
        return marked[0]
    likeliest = sorted(parts, key=lambda prefix: (abs(len(parts[prefix]) - size), -len(prefix)))
    scores = {"": (0, 1, 0)}
    for prefix in likeliest[: _CONVERTED_PREFIXES if blueprint.converter else None] if len(parts) > 1 else ():
        try:
            named = _named(parts[prefix], blueprint)
        except ValueError:
            continue
        found = [name for name in named if name in blueprint.shapes]
        # Encoders of one kind differ in width, which the rows show whatever the format.
        fitting = sum(named[name].shape[:1] == blueprint.shapes[name][:1] for name in found)
        if found:
            scores[prefix] = (len(found) + fitting, len(found) - len(named), len(prefix))
        if fitting == len(named) == size:
            break
    return max(scores, key=scores.__getitem__)


def _named(tensors: Mapping[str, Stored], blueprint: Blueprint) -> dict[str, Stored]:
    """By the family's rules and, where those leave tensors over or missing, by diffusers' converter."""
    wanted, family = blueprint.shapes.keys(), blueprint.family
    tensors = {name: t for name, t in tensors.items() if name in wanted or not _is_foreign(name, t, blueprint)}
    direct = _by_rules(tensors, blueprint)
    is_whole = direct.keys() >= wanted
    # Some converters drop whatever they do not know, so a family that has all its rules judges the surplus itself.
    is_settled = is_whole and (direct.keys() == wanted or family.architecture)
    if blueprint.converter is None or is_settled or len(tensors) > 4 * len(wanted):
        return direct
    # A family's rules may add to the converter, which then need not give those names.
    unruled = {name for name, _, rule in file_groups(list(wanted), family) if rule is None}
    try:
        converted = _by_rules(
            convert(tensors, blueprint.converter, wanted, () if family.architecture else unruled), blueprint
        )
    except ValueError as error:
        if family.markers or 2 * len(direct.keys() & wanted) > len(wanted):
            return direct
        raise ValueError(f"does not use the model's own names, and {error}") from error
    if is_whole:  # The converter only says whether the rest is unused: it may reorder rows that are in order already.
        return {name: direct[name] for name in wanted} if converted.keys() == wanted else direct
    return max(direct, converted, key=lambda named: len(named.keys() & wanted))


def _by_rules(tensors: Mapping[str, Stored], blueprint: Blueprint) -> dict[str, Stored]:
    """The library's own renaming counts where it leads to a tensor of the model."""
    by_host = blueprint.with_own_names(Checkpoint("", dict(tensors))).tensors
    known = {name: stored for name, stored in by_host.items() if name in blueprint.shapes}
    taken = set(map(id, known.values()))
    tensors = known | {name: stored for name, stored in tensors.items() if id(stored) not in taken}

    full_names = {unwrapped(name): name for name in blueprint.shapes}
    shapes = {short: blueprint.shapes[name] for short, name in full_names.items()}
    named = to_model_names(tensors, blueprint.family, shapes, blueprint.head_size)
    return {
        full_names.get(name, name): stored
        for name, stored in named.items()
        if name in full_names or not (matches_any(blueprint.family.surplus, name) or _is_ignored(name, blueprint))
    }


def _is_foreign(name: str, stored: Stored, blueprint: Blueprint) -> bool:
    """A marker, another component's tensor, or a tokenizer's file as a vector of bytes."""
    family, module = blueprint.family, name.partition(".")[0]
    is_text = stored.format in ("U8", "I8") and len(stored.shape) == 1
    is_beside = module in (*_COMPONENTS, *family.components.values()) and not blueprint.find(module)
    return name in family.flags or is_text or is_beside or _is_ignored(name, blueprint)


def _is_ignored(name: str, blueprint: Blueprint) -> bool:
    return any(re.search(expression, name) for expression in blueprint.ignored)
