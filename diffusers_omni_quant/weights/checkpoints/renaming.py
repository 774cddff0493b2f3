"""Runs a family's rules: from a published file's names to the model's, and back for export."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

import torch

from ...common.errors import InputError
from ...families import Family, Rule, Shapes, unwrapped
from .inferring import inferred
from .stored import Stored, joined

_SUFFIXES = (".weight", ".bias", "")
_TOKEN_TABLE, _MOST_UNUSED_TOKENS = "embed_tokens.weight", 128


@functools.cache
def _expression(template: str) -> re.Pattern[str]:
    path = re.escape(template).replace(r"\#", r"(?P<index>\d+)")
    return re.compile(rf"{path}(?P<suffix>\.weight|\.bias|)")


def _instances(rule: Rule, template: str, names: Collection[str]) -> Iterator[tuple[list[str], list[str]]]:
    """The rule's source and target names, once for each of `names` that fits `template`."""
    near = list(names) if "#" in template else [template + end for end in _SUFFIXES if template + end in names]
    for match in filter(None, map(_expression(template).fullmatch, near)):
        index, suffix = match.groupdict().get("index", ""), match["suffix"]
        yield (
            [source.replace("#", index) + suffix for source in rule.sources],
            [target.replace("#", index) + suffix for target in rule.targets],
        )


def _model_order(rule: Rule, rows: int, head_size: int) -> torch.Tensor | None:
    """For each of the model's rows, its place in the file."""
    if rule.layout == "swapped_halves":
        return torch.arange(rows).roll(rows // 2)
    if rule.layout == "interleaved_heads" and rows % head_size == 0:
        return torch.arange(rows).view(-1, head_size // 2, 2).transpose(1, 2).flatten()
    if rule.layout == "qkv_by_head" and rows % (3 * head_size) == 0:
        return torch.arange(rows).view(-1, 3, head_size).transpose(0, 1).flatten()
    return None


def _stacked_frames(frames: Sequence[Stored]) -> Stored:
    plain = [frame.unpacked() for frame in frames]
    shape = (*plain[0].shape[:2], len(plain), *plain[0].shape[2:])
    return Stored(plain[0].format, shape, lambda start, stop: torch.stack([p.read_rows(start, stop) for p in plain], 2))


def _split(whole: Stored, targets: Sequence[str], shapes: Shapes) -> list[Stored]:
    if len(targets) == 1:
        return [whole]
    sizes = [shapes[target][0] if target in shapes else 0 for target in targets]
    # Another model's tensor is cut evenly, so that the error which follows shows shapes that mean something.
    fits = sum(sizes) == whole.rows
    rows = torch.arange(whole.rows)
    return [whole.select(part) for part in (rows.split(sizes) if fits else rows.tensor_split(len(targets)))]


def to_model_names(tensors: Mapping[str, Stored], family: Family, shapes: Shapes, head_size: int) -> dict[str, Stored]:
    """`shapes` and the result use unwrapped names."""
    rules = (*family.rules, *family.rules_for(shapes))
    remaining = inferred(tensors, _published_shapes(rules, shapes))
    result: dict[str, Stored] = {}

    def add(named: Iterable[tuple[str, Stored]]) -> None:
        for name, stored in named:
            if result.setdefault(name, stored) is not stored:
                raise InputError(f"holds {name} twice, under two names")

    for rule in rules:
        for sources, targets in _instances(rule, rule.sources[0], remaining):
            if not all(source in remaining for source in sources):
                continue
            parts = [remaining.pop(source) for source in sources]
            whole = _stacked_frames(parts) if rule.layout == "frames" else joined(parts)
            if all(len(shapes.get(target, ())) == 2 for target in targets):
                whole = whole.cropped((sum(shapes[target][0] for target in targets), shapes[targets[0]][1]))
            if (order := _model_order(rule, whole.rows, head_size)) is not None:
                whole = whole.select(order)
            whole = _less_one(whole) if rule.layout == "plus_one" else whole
            add(zip(targets, _split(whole, targets, shapes), strict=True))
    add((unwrapped(name), stored.cropped(shapes.get(unwrapped(name), ()))) for name, stored in remaining.items())
    result = inferred(result, shapes)
    _undo_exchanges(result, family, shapes)
    for path in family.renumbered:
        result = _renumbered(result, path)
    table, rows = result.get(_TOKEN_TABLE), shapes.get(_TOKEN_TABLE, (0,))[0]
    if family.may_lack_unused_tokens and table is not None and 0 < rows - table.rows <= _MOST_UNUSED_TOKENS:
        result[_TOKEN_TABLE] = table.select(torch.arange(rows).clamp(max=table.rows - 1))  # No token reads the copies.
    return result


def _published_shapes(rules: Iterable[Rule], shapes: Shapes) -> Shapes:
    """The model's tensors as the rules expect them in a file."""
    published: dict[str, tuple[int, ...]] = {}
    for rule in rules:
        for sources, targets in _instances(rule, rule.targets[0], shapes):
            first, *others = (shapes[target] for target in targets if target in shapes)
            shape = (first[0] + sum(other[0] for other in others), *first[1:]) if others else first
            published |= dict.fromkeys(sources, shape)
    return published


def _less_one(stored: Stored) -> Stored:
    return Stored("F32", stored.shape, lambda start, stop: stored.unpacked().read_rows(start, stop).float() - 1)


def _renumbered(tensors: dict[str, Stored], path: str) -> dict[str, Stored]:
    expression = re.compile(rf"(?<=^{re.escape(path)}\.)\d+")
    numbers = sorted({int(match[0]) for match in map(expression.search, tensors) if match})
    return {expression.sub(lambda m: str(numbers.index(int(m[0]))), name): each for name, each in tensors.items()}


def _undo_exchanges(tensors: dict[str, Stored], family: Family, shapes: Shapes) -> None:
    for first, second in family.exchanged:
        for stem in [name.removesuffix(f"{first}.weight") for name in shapes if name.endswith(f"{first}.weight")]:
            wanted = shapes[f"{stem}{first}.weight"]
            found = tensors.get(f"{stem}{first}.weight")
            if found is not None and wanted != found.shape == wanted[::-1]:
                for end in (".weight", ".bias"):
                    a, b = stem + first + end, stem + second + end
                    if a in tensors and b in tensors:
                        tensors[a], tensors[b] = tensors[b], tensors[a]


def file_groups(names: Sequence[str], family: Family) -> Iterator[tuple[str, list[str], Rule | None]]:
    """Each tensor of a diffusion model's published file, with the model tensors and the rule that make it."""
    remaining = dict.fromkeys(names)
    for rule in family.rules:
        for (source,), targets in _instances(rule, rule.targets[0], remaining):
            for target in targets:
                del remaining[target]
            yield source, targets, rule
    yield from ((name, [name], None) for name in remaining)


def in_file_order(whole: Stored, rule: Rule | None) -> Stored:
    if rule is not None and rule.layout == "flat":
        return whole.reshaped((math.prod(whole.shape),))
    order = None if rule is None else _model_order(rule, whole.rows, whole.rows)
    return whole if order is None else whole.select(order.argsort())
