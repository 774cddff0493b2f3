"""Draws the chart of docs/performance.md from that page's first table, so that the two agree. Needs matplotlib."""

import itertools
from collections import defaultdict
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parents[2] / "docs"
PEERS = ("BF16", "torchao", "diffusers")
OUR_COLOUR, PEER_COLOUR = "#2563eb", "#9ca3af"


def read_table(page: str) -> dict[str, list[list[str]]]:
    """Each model's rows of setting, step, speed and peak. An empty first cell continues the model above."""
    from_table = page[page.index("| Model |") :].splitlines()
    models, model = defaultdict(list), ""
    for line in itertools.takewhile(bool, from_table[2:]):
        first, *cells = (cell.strip().replace("*", "").replace("`", "") for cell in line.split("|")[1:-1])
        model = first or model
        models[model].append(cells)
    return models


def draw(models: dict[str, list[list[str]]]) -> Figure:
    heights = [len(rows) for rows in models.values()]
    figure = Figure(figsize=(8, 0.27 * sum(heights) + 0.5 * len(heights) + 0.4), layout="constrained")
    panels = figure.subplots(len(models), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    for panel, (model, rows) in zip(panels, models.items(), strict=True):
        settings, _, speeds, peaks = zip(*rows, strict=True)
        colours = [PEER_COLOUR if setting.startswith(PEERS) else OUR_COLOUR for setting in settings]
        bars = panel.barh(settings, [float(speed) for speed in speeds], color=colours)
        panel.bar_label(bars, [f"{speed} in {peak}" for speed, peak in zip(speeds, peaks, strict=True)], padding=4)
        panel.set_title(model, loc="left", fontsize=11)
        panel.margins(x=0.3, y=0.02)
        panel.invert_yaxis()
        panel.spines[["top", "right"]].set_visible(False)
    panels[-1].set_xlabel("Speed relative to BF16. Blue is this package.")
    return figure


if __name__ == "__main__":
    draw(read_table((DOCS / "performance.md").read_text())).savefig(DOCS / "images" / "performance.png", dpi=110)
