"""The prefixes under which a file may hold a model: one of several, or one with a wrapper around it."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping

from .stored import Stored

_MOST_PREFIXES, _DEEPEST = 48, 5
# A part before a number names a list of blocks, which is no model.
_PART = re.compile(r"[^.]+\.(?!\d+(\.|$))")


def prefixes(names: Iterable[str], fewest: int = 1) -> list[str]:
    """Those with the most names under them, the shortest first. The first is the empty one."""
    counts = Counter[str]()
    for name in names:
        end = 0
        for _ in range(_DEEPEST):
            if not (match := _PART.match(name, end)):
                break
            counts[name[: (end := match.end())]] += 1
    return ["", *sorted((prefix for prefix, count in counts.most_common(_MOST_PREFIXES) if count >= fewest), key=len)]


def under(prefix: str, tensors: Mapping[str, Stored]) -> dict[str, Stored]:
    """Marker tensors have no module path, and come with or without the prefix."""
    return {n: t for n, t in tensors.items() if n.startswith((prefix, "__")) or n == "scaled_fp8"}


def without_prefix(prefix: str, tensors: Mapping[str, Stored]) -> dict[str, Stored]:
    return {name.removeprefix(prefix): stored for name, stored in under(prefix, tensors).items()}


def aligned(listed: Collection[str], layers: Collection[str]) -> dict[str, str]:
    """The layer that each name in a header stands for. Tools add and remove prefixes, and leave the header as it is."""

    def endings(names: Collection[str]) -> dict[str, set[str]]:
        return {
            start: {name.removeprefix(start) for name in names if name.startswith(start)} for start in prefixes(names)
        }

    if set(listed) <= set(layers):
        return {name: name for name in listed}
    found = endings(layers)
    pairs = ((old, new, wanted & there) for old, wanted in endings(listed).items() for new, there in found.items())
    old, new, shared = max(pairs, key=lambda pair: len(pair[2]))
    return {old + ending: new + ending for ending in shared}
