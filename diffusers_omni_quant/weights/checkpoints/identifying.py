"""What a file holds, by its header alone, where there is no model to match it against."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping

from ...common.errors import InputError
from ...families import FAMILIES, Family, family_of_tensors
from .prefixes import prefixes, without_prefix
from .renaming import to_model_names
from .stored import Checkpoint, Stored


def family_in(file: Checkpoint, prefix: str) -> Family | None:
    """Language models with the same tensors differ in their header. Other files seldom fill it in truly."""
    found = family_of_tensors(without_prefix(prefix, file.tensors))
    if found is None or not found.header_architectures:
        return found
    architecture = file.metadata.get("general.architecture")
    return next((family for family in FAMILIES if architecture in family.header_architectures), found)


def main_part(file: Checkpoint) -> tuple[str, Family | None]:
    """The prefix and the family of the file's diffusion model or, if it has none, of the first model that is known."""
    candidates = prefixes(file.tensors)
    candidates = [prefix for prefix in candidates if prefix.endswith("diffusion_model.")] or candidates
    known = [(prefix, family) for prefix in candidates if (family := family_in(file, prefix))]
    return max(known, key=lambda each: bool(each[1].bases)) if known else (candidates[0], None)


def likely_bases(family: Family, tensors: Mapping[str, Stored]) -> list[str]:
    """Those of the family's repositories that the tensors contradict least."""
    with contextlib.suppress(InputError):  # A load says what is wrong with the names.
        tensors = to_model_names(tensors, family, {}, 2)
    shapes = {name: stored.shape for name, stored in tensors.items()}

    def contradictions(signs: Mapping[str, tuple[int, ...] | None]) -> int:
        starts = (
            (shapes[name][: len(start or ())] if name in shapes else None, start) for name, start in signs.items()
        )
        return sum(found != wanted for found, wanted in starts)

    counts = {base: contradictions(signs) for base, signs in family.bases.items()}
    return [base for base, count in counts.items() if count == min(counts.values())]


def components_in(file: Checkpoint) -> list[str]:
    """The pipeline's other components that lie whole within the model that `open_file` found."""
    parts = file.family.components.items() if file.family else ()
    return [name for name, module in parts if any(each.startswith(f"{module}.") for each in file.tensors)]
