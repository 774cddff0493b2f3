"""One file of data per model family. Every module here that defines `FAMILY`, or `FAMILIES`, is registered."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Collection

from .family import Family, Rule, Shapes, unwrapped

__all__ = ["FAMILIES", "Family", "Rule", "Shapes", "family_named", "family_of_tensors", "unwrapped"]

FAMILIES: tuple[Family, ...] = tuple(
    family
    for module in (importlib.import_module(f"{__name__}.{info.name}") for info in pkgutil.iter_modules(__path__))
    for family in ([module.FAMILY] if hasattr(module, "FAMILY") else getattr(module, "FAMILIES", ()))
)


def family_named(model_names: Collection[str]) -> Family | None:
    """The family that lists one of these class names or model types."""
    return next((family for family in FAMILIES if any(name in model_names for name in family.models)), None)


def family_of_tensors(names: Collection[str]) -> Family | None:
    """Files are recognised by their tensors, because several families share an architecture key and many have none."""
    names = set(map(unwrapped, names))
    matches = [
        (len(group), family) for family in FAMILIES for group in family.markers if all(n in names for n in group)
    ]
    return max(matches, key=lambda match: match[0])[1] if matches else None
