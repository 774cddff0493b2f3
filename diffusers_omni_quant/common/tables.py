"""A table for a terminal and for a notebook. Its cells stay text in both."""

from __future__ import annotations

import html
from collections.abc import Collection, Sequence
from typing import NamedTuple

from rich import box
from rich.table import Table as RichTable
from rich.text import Text

from .errors import printable

_WIDEST_NAMES = 24


def element(tag: str, text: str) -> str:
    return f'<{tag} style="text-align:left">{html.escape(printable(text))}</{tag}>'


class Table(NamedTuple):
    columns: tuple[str, ...]
    rows: Sequence[tuple[str, ...]]
    numbers: Collection[str] = ()
    """The columns that hold numbers."""

    def __rich__(self) -> RichTable:
        table = RichTable(box=box.SIMPLE_HEAD, padding=(0, 1, 0, 0), pad_edge=False)
        for column, *cells in zip(self.columns, *self.rows, strict=True):
            # rich narrows the widest column first, and would cut its names before it wraps another's phrases.
            longest = max(len(word) for cell in (column, *cells) for word in cell.split())
            names = max(min(longest, 2 * _WIDEST_NAMES), min(max(map(len, cells), default=0), _WIDEST_NAMES))
            table.add_column(
                column,
                justify="right" if column in self.numbers else "left",
                width=names if column == self.columns[0] else None,
                no_wrap=column in self.numbers or column == "Format",
                overflow="fold",
            )
        for row in self.rows:
            table.add_row(*(Text(printable(cell)) for cell in row))
        return table

    def to_html(self) -> str:
        rows = [("th", self.columns), *(("td", row) for row in self.rows)]
        lines = ("".join(element(tag, cell) for cell in cells) for tag, cells in rows)
        return "<table>" + "".join(f"<tr>{line}</tr>" for line in lines) + "</table>"
