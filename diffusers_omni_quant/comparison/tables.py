"""A comparison's plain data as tables, for a terminal and for a notebook."""

from __future__ import annotations

import statistics
from collections.abc import Iterator
from typing import Any

from ..common.sizes import size_text
from ..common.tables import Table

_NUMBERS = ("LPIPS", "PSNR", "SSIM", "Weights", "Warm-up", "Per prompt", "Peak allocated", "Peak reserved")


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
        _NUMBERS,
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
        _NUMBERS,
    )
    stages: list[tuple[str, ...]] = [
        (run["label"] if i == 0 else "", stage, size_text(peak["allocated"]), size_text(peak["reserved"]))
        for run in runs
        for i, (stage, peak) in enumerate(run["peak_bytes"].items())
    ]
    if stages:
        yield Table(("Setting", "Stage", "Peak allocated", "Peak reserved"), stages, _NUMBERS)
