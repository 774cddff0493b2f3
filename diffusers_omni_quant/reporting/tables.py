"""Lays a `Report` out for a terminal and for a notebook, with like layers on one row and each note once."""

from __future__ import annotations

import html
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple

from rich import box
from rich.console import Group
from rich.table import Table
from rich.text import Text

from ..common.errors import printable
from ..common.sizes import size_text

if TYPE_CHECKING:
    from .report import ComponentReport, LayerReport

_KINDS = ("Layers", "Count", "Format", "Size", "Runs as", "Notes")
_SHARES = ("Layer", "Format", "Error")
_NUMBERS = ("Count", "Size", "Error")


class _Table(NamedTuple):
    columns: tuple[str, ...]
    rows: list[tuple[str, ...]]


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


def _tables(component: ComponentReport, notes: dict[str, int]) -> Iterator[_Table]:
    """Adds the notes that it refers to."""

    def numbers(note: str) -> str:
        return " ".join(f"[{notes.setdefault(part, len(notes) + 1)}]" for part in note.split("; ") if part)

    layers, blocks = defaultdict(list), defaultdict(list)
    for layer in component.layers:
        layers[layer.format, layer.kernel, layer.note].append(layer)
    for block in component.blocks:
        blocks[block.fused, block.note].append(block)
    rows: list[tuple[str, ...]] = [
        (_summary(group), str(len(group)), format, size_text(_size(group)), kernel, numbers(note))
        for (format, kernel, note), group in sorted(layers.items(), key=lambda item: -_size(item[1]))
    ]
    for (fused, note), alike in blocks.items():
        rows.append(("blocks", str(len(alike)), "", "", "fused" if fused else "stock forward", numbers(note)))
    yield _Table(_KINDS, rows)
    shares = [(layer.error_share, layer) for layer in component.layers if layer.error_share is not None]
    if shares:
        shares.sort(key=lambda pair: -pair[0])
        yield _Table(_SHARES, [(layer.name, layer.format, f"{share:.1%}") for share, layer in shares])


def _parts(components: Mapping[str, ComponentReport]) -> Iterator[tuple[str, str] | _Table]:
    """Tables, and lines of text with their styles."""
    notes: dict[str, int] = {}
    for name, component in components.items():
        yield _heading(name, component), "bold"
        if component.method is not None:
            yield from _tables(component, notes)
    yield from ((f"[{number}] {note}", "") for note, number in notes.items())


def _rich_table(columns: tuple[str, ...], rows: list[tuple[str, ...]]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, padding=(0, 1, 0, 0), pad_edge=False)
    for column, *cells in zip(columns, *rows, strict=True):
        # rich narrows the widest column first, and would cut its names before it wraps another's phrases.
        is_names = column == columns[0]
        longest = max(len(word) for cell in (column, *cells) for word in cell.split())
        table.add_column(
            column,
            justify="right" if column in _NUMBERS else "left",
            width=max(longest, min(max(map(len, cells), default=0), 24)) if is_names else None,
            no_wrap=column in (*_NUMBERS, "Format"),
            overflow="fold",
        )
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    return table


def as_rich(components: Mapping[str, ComponentReport]) -> Group:
    return Group(
        *(
            _rich_table(*part) if isinstance(part, _Table) else Text(printable(part[0]), part[1])
            for part in _parts(components)
        )
    )


def as_html(components: Mapping[str, ComponentReport]) -> str:
    def element(tag: str, text: str) -> str:
        return f'<{tag} style="text-align:left">{html.escape(printable(text))}</{tag}>'

    def table(columns: tuple[str, ...], rows: list[tuple[str, ...]]) -> str:
        lines = [[element("th", cell) for cell in columns], *([element("td", cell) for cell in row] for row in rows)]
        return "<table>" + "".join(f"<tr>{''.join(line)}</tr>" for line in lines) + "</table>"

    return "".join(
        table(*part) if isinstance(part, _Table) else element("h4" if part[1] else "div", part[0])
        for part in _parts(components)
    )
