"""Lays a `Report` out for a terminal and for a notebook, with like layers on one row and each note once."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING

from rich.console import Group
from rich.text import Text

from ..common.errors import printable
from ..common.sizes import size_text
from ..common.tables import Table, element

if TYPE_CHECKING:
    from .report import ComponentReport, LayerReport

_KINDS = ("Layers", "Count", "Format", "Size", "Runs as", "Notes")
_SHARES = ("Layer", "Format", "Error")
_NUMBERS = ("Count", "Size", "Error")


def _heading(name: str, component: ComponentReport) -> str:
    method = component.method or "unquantized"
    text = f"{name}: {component.model}, {method}, {size_text(component.bytes)} on {component.device}"
    if streamed := component.streamed_bytes:
        text += f", {size_text(component.bytes - streamed)} resident and {size_text(streamed)} streamed"
    return f"{text} ({component.note})" if component.note else text


def _size(layers: Iterable[LayerReport]) -> int:
    return sum(layer.bytes for layer in layers)


def _summary(layers: list[LayerReport]) -> str:
    """A few short names that stand for many layers: the last part of each that says something, the largest first."""
    kinds = defaultdict(list)
    for layer in layers:
        kinds[re.sub(r"(\.(\d+|proj|linear(_\d)?))+$", "", layer.name).split(".")[-1]].append(layer)
    names = sorted(kinds, key=lambda kind: -_size(kinds[kind]))
    return ", ".join([*names[:2], *(["..."] if len(names) > 2 else [])])


def _tables(component: ComponentReport, notes: dict[str, int]) -> Iterator[Table]:
    """Adds the notes that it refers to."""

    def numbers(note: str) -> str:
        return " ".join(f"[{notes.setdefault(part, len(notes) + 1)}]" for part in note.split("; ") if part)

    layers, blocks = defaultdict(list), defaultdict(list)
    for layer in component.layers if component.method is not None else ():
        layers[layer.format, layer.kernel, layer.note].append(layer)
    for block in component.blocks:
        forward = "fused" if block.fused else "compiled" if block.compiled else "stock forward"
        blocks[f"{forward}, CUDA graph" if block.replayed else forward, block.note].append(block)
    rows: list[tuple[str, ...]] = [
        (_summary(group), str(len(group)), format, size_text(_size(group)), kernel, numbers(note))
        for (format, kernel, note), group in sorted(layers.items(), key=lambda item: -_size(item[1]))
    ]
    for (forward, note), alike in blocks.items():
        rows.append(("blocks", str(len(alike)), "", "", forward, numbers(note)))
    yield Table(_KINDS, rows, _NUMBERS)
    shares = [(layer.error_share, layer) for layer in component.layers if layer.error_share is not None]
    if shares:
        shares.sort(key=lambda pair: -pair[0])
        yield Table(_SHARES, [(layer.name, layer.format, f"{share:.1%}") for share, layer in shares], _NUMBERS)


def _parts(components: Mapping[str, ComponentReport]) -> Iterator[tuple[str, str] | Table]:
    """Tables, and lines of text with their styles."""
    notes: dict[str, int] = {}
    for name, component in components.items():
        yield _heading(name, component), "bold"
        if component.method is not None or component.blocks:
            yield from _tables(component, notes)
    yield from ((f"[{number}] {note}", "") for note, number in notes.items())


def as_rich(components: Mapping[str, ComponentReport]) -> Group:
    return Group(
        *(part if isinstance(part, Table) else Text(printable(part[0]), part[1]) for part in _parts(components))
    )


def as_html(components: Mapping[str, ComponentReport]) -> str:
    return "".join(
        part.to_html() if isinstance(part, Table) else element("h4" if part[1] else "div", part[0])
        for part in _parts(components)
    )
