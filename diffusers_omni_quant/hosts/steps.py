"""Tells sparse attention which step a pipeline is in, by the progress bar that every denoising loop has.

The bar knows the steps that are really taken, whatever the guidance, the scheduler's order or a step cache, and it is
closed however the loop ends.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import diffusers

from ..common.private import private
from ..fusion.sparsity import progress
from .wrapping import wrap


class _CountedBar:
    """A bar that is switched off counts nothing itself."""

    def __init__(self, bar: Any, steps: int) -> None:
        self._bar, self._step, self._steps = bar, 0, steps

    def __getattr__(self, name: str) -> Any:
        return getattr(self._bar, name)

    def __len__(self) -> int:
        return len(self._bar)

    def __enter__(self) -> _CountedBar:
        self._bar.__enter__()
        progress.set(self._step, self._steps)
        return self

    def __exit__(self, *exception: Any) -> None:
        progress.set()
        self._bar.__exit__(*exception)

    def __iter__(self) -> Iterator[Any]:
        try:
            for step, item in enumerate(self._bar):
                progress.set(step, self._steps)
                yield item
        finally:
            progress.set()

    def update(self, n: int = 1) -> Any:
        self._step += n
        progress.set(self._step, self._steps)
        return self._bar.update(n)


def _progress_bar(original: Callable[..., Any], owner: Any, iterable: Any = None, total: int | None = None) -> Any:
    steps = len(iterable) if hasattr(iterable, "__len__") else total or 0
    return _CountedBar(original(owner, iterable, total), steps)


@functools.cache
def install() -> None:
    """For the first model with sparse attention. A modular pipeline's loop cannot tell whose models it calls."""
    feature = "dense attention in the first steps"
    wrap(diffusers.DiffusionPipeline, "progress_bar", _progress_bar, feature)
    loop = private("diffusers.modular_pipelines", "LoopSequentialPipelineBlocks", feature)
    wrap(loop, "progress_bar", _progress_bar, feature)
