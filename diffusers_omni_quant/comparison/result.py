"""The result of `compare`."""

from __future__ import annotations

import base64
import html
import io
import json
import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from PIL.Image import Image
from rich.console import Console, RenderableType
from rich.text import Text

from ..common.staging import staged
from .metrics import Score
from .runs import Run
from .sheet import DIFFERENCE_GAIN, Row, contact_sheet, difference
from .tables import tables

SHEET_FILE, DATA_FILE = "comparison.png", "comparison.json"


def _caption(score: Score) -> str:
    lpips = "" if score.lpips is None else f"\nLPIPS {score.lpips:.3f}"
    return f"PSNR {score.psnr:.1f} dB, SSIM {score.ssim:.3f}{lpips}"


@dataclass(repr=False)
class Comparison:
    """Prints as tables; in a notebook it also shows the pictures."""

    _inputs: dict[str, Any]
    _baseline: Run
    _scored: list[tuple[Run, list[Score]]]
    _lpips_obstacle: str | None

    def to_dict(self) -> dict[str, Any]:
        """The inputs and every measurement, ready for `json.dumps`."""
        prompts = self._inputs["prompts"]
        return {
            **self._inputs,
            "lpips_unavailable": self._lpips_obstacle,
            "baseline": self._baseline.costs(),
            "runs": [
                run.costs() | {"scores": [{"prompt": p, **asdict(s)} for p, s in zip(prompts, scores, strict=True)]}
                for run, scores in self._scored
            ],
        }

    def sheet(self) -> Image:
        """The pictures side by side with their scores, and where they differ. Of a video, three frames."""
        runs = [self._baseline, *(run for run, _ in self._scored)]
        return contact_sheet([run.label for run in runs], list(self._rows(runs)))

    def _rows(self, runs: list[Run]) -> Iterator[Row]:
        for index, prompt in enumerate(self._inputs["prompts"]):
            count, blank = len(self._baseline.frames[index]), [""] * len(runs)
            captions = ["baseline", *(_caption(scores[index]) for _, scores in self._scored)]
            for frame in sorted({0, count // 2, count - 1}):
                baseline, *others = (run.frames[index][frame] for run in runs)
                title = prompt if count == 1 else f"Frame {frame + 1} of {count}: {prompt}"
                yield Row(title, [baseline, *others], blank if frame else captions)
            gaps = [None, *(difference(other, baseline) for other in others)]
            yield Row(f"Difference, times {DIFFERENCE_GAIN}", gaps, blank)

    def save(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write comparison.png and comparison.json into `folder`."""
        with staged(Path(folder), overwrite=overwrite) as new:
            self.sheet().save(new / SHEET_FILE)
            (new / DATA_FILE).write_text(json.dumps(self.to_dict(), indent=2) + "\n", encoding="utf-8")

    def _notes(self) -> Iterator[str]:
        if self._lpips_obstacle:
            yield f"LPIPS was not measured: {self._lpips_obstacle}."
        if not any(run.peak_bytes for run, _ in self._scored):
            yield "Peak memory was not measured: it needs a CUDA GPU."

    def __rich_console__(self, *_: object) -> Iterator[RenderableType]:
        for table in tables(self.to_dict()):
            yield table
            yield ""
        yield from map(Text, self._notes())

    def __repr__(self) -> str:
        text = io.StringIO()
        Console(file=text, width=120, force_jupyter=False, color_system=None).print(self)
        return text.getvalue().rstrip()

    def _repr_html_(self) -> str:
        png = io.BytesIO()
        self.sheet().save(png, "PNG")
        source = "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()
        return "".join(
            [
                f'<img src="{source}" alt="The pictures side by side">',
                *(table.to_html() for table in tables(self.to_dict())),
                *(f"<p>{html.escape(note)}</p>" for note in self._notes()),
            ]
        )
