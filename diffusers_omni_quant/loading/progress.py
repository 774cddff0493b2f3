"""The progress bar of a load, in bytes of the loaded weights."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar

from diffusers.utils import logging

Advance = Callable[[int], object]

_outer: ContextVar[Advance | None] = ContextVar("outer_progress", default=None)


@contextlib.contextmanager
def progress(label: str, total: int) -> Iterator[Advance]:
    """Counts toward a pipeline's bar, if there is one."""
    if (outer := _outer.get()) is not None:
        yield outer
        return
    with logging.tqdm(desc=label, total=total, unit="B", unit_scale=True, unit_divisor=1024, delay=1) as bar:
        yield bar.update


@contextlib.contextmanager
def shared_progress(label: str, total: int) -> Iterator[None]:
    """One bar for all the models that load meanwhile."""
    with progress(label, total) as advance:
        token = _outer.set(advance)
        try:
            yield
        finally:
            _outer.reset(token)
