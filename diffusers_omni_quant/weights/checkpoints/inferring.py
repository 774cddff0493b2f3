"""Differences between a file and a model that need no rule, because names and shapes leave one reading."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping

import torch

from ...families import Shapes
from .stored import Stored

_JOINED = re.compile(r"(?P<parent>.*\.|)\w*qkv\w*(?P<end>\.weight|\.bias)")
_QUERY = re.compile(r"(?P<start>(.*[._]|)w?)(?P<word>q|query)(?P<end>(_proj)?\.(weight|bias))")
_WORDS = {"q": ("q", "k", "v"), "query": ("query", "key", "value")}
_NORM = re.compile(r"(?P<module>.*\.)(?P<word>scale|weight)")


def other_spelling(name: str, stored: Stored) -> str | None:
    """A norm's vector is its `scale` in some code and its `weight` in other."""
    match = _NORM.fullmatch(name) if len(stored.shape) == 1 else None
    return match and match["module"] + ("weight" if match["word"] == "scale" else "scale")


def inferred(tensors: Mapping[str, Stored], expected: Shapes) -> dict[str, Stored]:
    """Each tensor that is not `expected` gives way to the missing ones that it can only be."""
    result, missing = dict(tensors), {name: shape for name, shape in expected.items() if name not in tensors}
    queries = list(filter(None, map(_QUERY.fullmatch, missing)))
    for name, stored in tensors.items():
        if name not in expected and (parts := _readings(name, stored, missing, queries)):
            del result[name]
            result |= parts
            for part in parts:
                del missing[part]
    return result


def _readings(name: str, stored: Stored, missing: Shapes, queries: list[re.Match[str]]) -> dict[str, Stored]:
    if (other := other_spelling(name, stored)) and missing.get(other) == stored.shape:
        return {other: stored}
    if missing.get(f"{name}_v") == stored.shape and missing.get(f"{name}_g", ())[:1] == stored.shape[:1]:
        return _weight_norm(name, stored.unpacked())
    triples = list(_triples(match, stored, missing, queries)) if (match := _JOINED.fullmatch(name)) else []
    if len(triples) != 1:
        return {}
    rows = torch.arange(stored.rows).split([missing[part][0] for part in triples[0]])
    return dict(zip(triples[0], map(stored.select, rows), strict=True))


def _triples(
    joined: re.Match[str], stored: Stored, missing: Shapes, queries: list[re.Match[str]]
) -> Iterator[list[str]]:
    """The missing q, k and v below the same module that have the joined tensor's rows between them."""
    parent, end = joined["parent"], joined["end"]
    for query in (query for query in queries if query.string.startswith(parent) and query.string.endswith(end)):
        names = [query["start"] + word + query["end"] for word in _WORDS[query["word"]]]
        shapes = [missing[name] for name in names if name in missing and missing[name][1:] == stored.shape[1:]]
        if len(shapes) == 3 and sum(shape[0] for shape in shapes) == stored.rows:
            yield names


def _weight_norm(name: str, weight: Stored) -> dict[str, Stored]:
    """The direction and the length of each row, for a model that keeps them apart."""

    def lengths(start: int, stop: int) -> torch.Tensor:
        return torch.norm_except_dim(weight.read_rows(start, stop).float())

    def directions(start: int, stop: int) -> torch.Tensor:
        return weight.read_rows(start, stop).float().masked_fill(lengths(start, stop) == 0, 1)

    ones = (1,) * (len(weight.shape) - 1)
    return {
        f"{name}_g": Stored("F32", (weight.rows, *ones), lengths),
        f"{name}_v": Stored("F32", weight.shape, directions),
    }
