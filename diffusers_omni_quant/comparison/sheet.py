"""Lay pictures out side by side: a column per setting, and rows under their titles."""

from __future__ import annotations

import functools
import math
import textwrap
from collections.abc import Sequence
from typing import NamedTuple

from PIL import Image, ImageChops, ImageDraw, ImageFont

SMALLEST_TILE = 192
INK, FAINT_INK, PAPER = "#1a1a1a", "#595959", "white"
MOST_LINES = 4
DIFFERENCE_GAIN = 8


class Row(NamedTuple):
    title: str
    pictures: Sequence[Image.Image | None]
    captions: Sequence[str]


def difference(picture: Image.Image, baseline: Image.Image) -> Image.Image:
    """Black where they agree, and brighter with the largest gap among a pixel's channels."""
    gaps = functools.reduce(ImageChops.lighter, ImageChops.difference(picture, baseline).split())
    return gaps.point(lambda gap: min(gap * DIFFERENCE_GAIN, 255))


def contact_sheet(labels: Sequence[str], rows: Sequence[Row]) -> Image.Image:
    """Small pictures are enlarged without smoothing."""
    first = rows[0].pictures[0]
    assert first is not None
    zoom = math.ceil(SMALLEST_TILE / first.width)
    tile_width, tile_height = first.width * zoom, first.height * zoom
    font_size = max(14, tile_width // 36)
    font, line_height, gap = ImageFont.load_default(font_size), round(1.35 * font_size), font_size
    lefts = [gap + i * (tile_width + gap) for i in range(len(labels))]
    width = lefts[-1] + tile_width + gap

    def wrap(text: str, pixels: int) -> list[str]:
        letter_width = font.getlength(" ".join(text.split())) / max(len(text), 1) or 1
        return textwrap.wrap(text, max(int(0.9 * pixels / letter_width), 8), max_lines=MOST_LINES, placeholder="...")

    headers = [wrap(label, tile_width) for label in labels]
    titles = [wrap(row.title, width - 2 * gap) for row in rows]
    header_height = max(map(len, headers)) * line_height + gap
    row_heights = [
        (len(title) + max(len(caption.splitlines()) for caption in row.captions)) * line_height + tile_height + gap
        for title, row in zip(titles, rows, strict=True)
    ]
    sheet = Image.new("RGB", (width, gap + header_height + sum(row_heights)), PAPER)
    pen = ImageDraw.Draw(sheet)

    def write(lines: Sequence[str], left: int, top: int, ink: str) -> None:
        for number, line in enumerate(lines):
            pen.text((left, top + number * line_height), line, ink, font)

    for left, header in zip(lefts, headers, strict=True):
        write(header, left, gap, INK)
    top = gap + header_height
    pen.line((gap, top - gap // 2, width - gap, top - gap // 2), FAINT_INK)
    for title, row, row_height in zip(titles, rows, row_heights, strict=True):
        write(title, gap, top, INK)
        tile_top = top + len(title) * line_height
        for left, picture, caption in zip(lefts, row.pictures, row.captions, strict=True):
            if picture is not None:
                sheet.paste(picture.resize((tile_width, tile_height), Image.Resampling.NEAREST), (left, tile_top))
            write(caption.splitlines(), left, tile_top + tile_height + gap // 4, FAINT_INK)
        top += row_height
    return sheet
