"""Draws the chart of docs/performance.md from that page's first table, so that the two agree. Needs matplotlib."""

import itertools
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parents[2] / "docs"
PEERS = ("BF16", "torchao", "diffusers")
OUR_COLOUR, PEER_COLOUR = "#2563eb", "#9ca3af"


def read_table(page: str) -> tuple[str, list[list[str]]]:
    """The model, and its rows of setting, step, speed and peak."""
    lines = itertools.takewhile(bool, page[page.index("\n| ") + 1 :].splitlines())
    heading, _, *rows = ([cell.strip(" *").replace("`", "") for cell in line.split("|")[1:-1]] for line in lines)
    return heading[0], rows


def draw(model: str, rows: list[list[str]]) -> Figure:
    figure = Figure(figsize=(8, 0.27 * len(rows) + 0.9), layout="constrained")
    panel, (settings, _, speeds, peaks) = figure.subplots(), zip(*rows, strict=True)
    colours = [PEER_COLOUR if setting.startswith(PEERS) else OUR_COLOUR for setting in settings]
    bars = panel.barh(settings, [float(speed) for speed in speeds], color=colours)
    panel.bar_label(bars, [f"{speed} in {peak}" for speed, peak in zip(speeds, peaks, strict=True)], padding=4)
    panel.set_title(model, loc="left", fontsize=11)
    panel.margins(x=0.3, y=0.02)
    panel.invert_yaxis()
    panel.spines[["top", "right"]].set_visible(False)
    panel.set_xlabel("Speed relative to BF16. Blue is this package.")
    return figure


if __name__ == "__main__":
    draw(*read_table((DOCS / "performance.md").read_text())).savefig(DOCS / "images" / "performance.png", dpi=110)
