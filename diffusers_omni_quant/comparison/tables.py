"""A comparison's plain data as tables, for a terminal and for a notebook."""

from __future__ import annotations

import html
import statistics
from collections.abc import Iterator
from typing import Any, NamedTuple

from rich import box
from rich.table import Column
from rich.table import Table as RichTable
from rich.text import Text

from ..common.errors import printable
from ..common.sizes import size_text


class Table(NamedTuple):
    header: tuple[str, ...]
    rows: list[tuple[str, ...]]
    name_columns: int = 2  # The rest hold numbers.

    def __rich__(self) -> RichTable:
        columns = (
            Column(name, overflow="fold", justify="left" if i < self.name_columns else "right")
            for i, name in enumerate(self.header)
        )
        table = RichTable(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for row in self.rows:
            table.add_row(
                *(Text(printable(cell)) for cell in row)
            )  # Text, so that brackets in a prompt are not read as markup.
        return table

    def to_html(self) -> str:
        def line(tag: str, cells: tuple[str, ...]) -> str:
            return "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells) + "</tr>"

        return "<table>" + line("th", self.header) + "".join(line("td", row) for row in self.rows) + "</table>"


def _number(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)


def tables(data: dict[str, Any]) -> Iterator[Table]:
    yield Table(
        ("Setting", "Prompt", "LPIPS", "PSNR", "SSIM", "Embedding error"),
        [
            (
                run["label"] if i == 0 else "",
                score["prompt"],
                _number(score["lpips"], ".3f"),
                f"{score['psnr']:.1f} dB",
                f"{score['ssim']:.3f}",
                _number(score["embedding_error"], ".1%"),
            )
            for run in data["runs"]
            for i, score in enumerate(run["scores"])
        ],
    )
    runs = [data["baseline"], *data["runs"]]
    yield Table(
        ("Setting", "Device", "Weights", "Warm-up", "Per prompt"),
        [
            (
                run["label"],
                run["device"] + (f", {run['offload']} offload" if run["offload"] else ""),
                size_text(sum(run["weight_bytes"].values())),
                f"{run['warmup_seconds']:.2f} s",
                f"{statistics.median(run['seconds']):.2f} s",
            )
            for run in runs
        ],
    )
    stages: list[tuple[str, ...]] = [
        (run["label"] if i == 0 else "", stage, size_text(peak["allocated"]), size_text(peak["reserved"]))
        for run in runs
        for i, (stage, peak) in enumerate(run["peak_bytes"].items())
    ]
    if stages:
        yield Table(("Setting", "Stage", "Peak allocated", "Peak reserved"), stages)
