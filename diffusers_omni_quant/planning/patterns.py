"""Module names, the patterns that match them, and suggestions for a name that matches nothing."""

from __future__ import annotations

import difflib
import fnmatch
import functools
import re
from collections.abc import Iterable

from ..families import unwrapped

_COMPONENT = re.compile(r"^((?:text_encoder|transformer|unet|vae)(?:_\d+)?)\.(.+)")


def split_component(pattern: str) -> tuple[str | None, str]:
    match = _COMPONENT.match(pattern)
    return (match[1], match[2]) if match else (None, pattern)


@functools.cache
def _compiled(pattern: str) -> tuple[re.Pattern[str], ...]:
    return tuple(re.compile(fnmatch.translate(part)) for part in pattern.split("."))


@functools.lru_cache(maxsize=2**16)  # A load asks the same of each layer several times.
def matches(pattern: str, name: str) -> bool:
    """Whether `pattern` equals consecutive whole parts of `name`. `*` matches within a part, and `^` the start."""
    wanted, parts = _compiled(pattern.removeprefix("^")), name.split(".")
    starts = range(len(parts) - len(wanted) + 1)
    return any(
        all(expression.match(part) for expression, part in zip(wanted, parts[start:], strict=False))
        for start in (starts[:1] if pattern.startswith("^") else starts)
    )


def matches_any(patterns: Iterable[str], name: str) -> bool:
    return any(matches(pattern, name) for pattern in patterns)


def user_pattern_matches(pattern: str, name: str) -> bool:
    """Users also write the component in front, or the name as their checkpoint spells it."""
    bare = split_component(pattern)[1]
    if matches(pattern, name) or matches(bare, name):
        return True
    return unwrapped(bare) != bare and matches("^" + unwrapped(bare), unwrapped(name))


def suggest(word: str, known: Iterable[str]) -> str:
    options = sorted(set(known))
    if near := difflib.get_close_matches(word, options, n=4, cutoff=0.6):
        return f"Did you mean {' or '.join(map(repr, near))}?"
    return f"Choose from {', '.join(map(repr, options[:24]))}{', ...' if len(options) > 24 else '.'}"


def suggest_layers(pattern: str, layer_names: Iterable[str]) -> str:
    """Compare with pieces of as many parts as the pattern has, since a pattern is seldom a whole name."""
    bare = split_component(pattern)[1]
    length = bare.count(".") + 1
    pieces = {
        ".".join(parts[start : start + length])
        for parts in (name.split(".") for name in layer_names)
        for start in range(max(1, len(parts) - length + 1))
    }
    return suggest(bare, (piece for piece in pieces if not piece.isdigit()))


def abridged(names: Iterable[str]) -> str:
    listed = sorted(names)
    return ", ".join(listed[:3]) + (f" and {len(listed) - 3} more" if len(listed) > 3 else "")
