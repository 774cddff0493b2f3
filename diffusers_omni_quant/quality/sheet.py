"""Lay pictures out side by side: a column per setting, a row per prompt."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Sequence

from PIL import Image, ImageDraw, ImageFont

SMALLEST_TILE = 192
INK, FAINT_INK, PAPER = "#1a1a1a", "#595959", "white"
MOST_LINES = 4


def contact_sheet(
    labels: Sequence[str], prompts: Sequence[str], columns: Sequence[Sequence[tuple[Image.Image, str]]]
) -> Image.Image:
    """`columns` holds a (picture, caption) per label and prompt. Small pictures are enlarged without smoothing."""
    first = columns[0][0][0]
    zoom = math.ceil(SMALLEST_TILE / first.width)
    tile_width, tile_height = first.width * zoom, first.height * zoom
    font_size = max(14, tile_width // 36)
    font, line_height, gap = ImageFont.load_default(font_size), round(1.35 * font_size), font_size
    lefts = [gap + i * (tile_width + gap) for i in range(len(columns))]
    width = lefts[-1] + tile_width + gap

    def wrap(text: str, pixels: int) -> list[str]:
        letter_width = font.getlength(" ".join(text.split())) / max(len(text), 1) or 1
        return textwrap.wrap(text, max(int(0.9 * pixels / letter_width), 8), max_lines=MOST_LINES, placeholder="...")

    headers = [wrap(label, tile_width) for label in labels]
    titles = [wrap(prompt, width - 2 * gap) for prompt in prompts]
    caption_lines = max(len(caption.splitlines()) for column in columns for _, caption in column)
    header_height = max(map(len, headers)) * line_height + gap
    row_heights = [(len(title) + caption_lines) * line_height + tile_height + gap for title in titles]
    sheet = Image.new("RGB", (width, gap + header_height + sum(row_heights)), PAPER)
    pen = ImageDraw.Draw(sheet)

    def write(lines: Sequence[str], left: int, top: int, ink: str) -> None:
        for number, line in enumerate(lines):
            pen.text((left, top + number * line_height), line, ink, font)

    for left, header in zip(lefts, headers, strict=True):
        write(header, left, gap, INK)
    top = gap + header_height
    pen.line((gap, top - gap // 2, width - gap, top - gap // 2), FAINT_INK)
    for title, cells, row_height in zip(titles, zip(*columns, strict=True), row_heights, strict=True):
        write(title, gap, top, INK)
        tile_top = top + len(title) * line_height
        for left, (picture, caption) in zip(lefts, cells, strict=True):
            sheet.paste(picture.resize((tile_width, tile_height), Image.Resampling.NEAREST), (left, tile_top))
            write(caption.splitlines(), left, tile_top + tile_height + gap // 4, FAINT_INK)
        top += row_height
    return sheet
