"""The progress bar of a load, in bytes of the loaded weights."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any, TypeVar

from diffusers.utils import logging
from transformers.utils.logging import set_tqdm_hook

Advance = Callable[[int], object]
Model = TypeVar("Model")

_outer: ContextVar[Advance | None] = ContextVar("outer_progress", default=None)


def _bar(label: str, total: int) -> Any:
    return logging.tqdm(desc=label, total=total, unit="B", unit_scale=True, unit_divisor=1024, delay=1)


@contextlib.contextmanager
def without_transformers_bars() -> Iterator[None]:
    """Its own switch would hide the bars of downloads too."""
    before = set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **kwargs | {"disable": True}))
    try:
        yield
    finally:
        set_tqdm_hook(before)


@contextlib.contextmanager
def without_other_bars() -> Iterator[None]:
    """Those of diffusers and transformers, which count files and tensors."""
    with contextlib.ExitStack() as stack, without_transformers_bars():
        if logging.is_progress_bar_enabled():
            stack.callback(logging.enable_progress_bar)
            logging.disable_progress_bar()
        yield


@contextlib.contextmanager
def progress(label: str, total: int) -> Iterator[Advance]:
    """Counts toward a pipeline's bar, if there is one."""
    if (outer := _outer.get()) is not None:
        yield outer
        return
    with _bar(label, total) as bar:
        yield bar.update


def load_each(sizes: Mapping[str, int], load: Callable[[str], Model]) -> dict[str, Model]:
    """Under one bar. A model that is mapped from its files, and so is not read, counts when it is done."""
    models, left = {}, 0

    def advance(size: int) -> None:
        nonlocal left
        bar.update(size := min(size, left))
        left -= size

    with _bar("Loading weights", sum(sizes.values())) as bar, without_other_bars():
        token = _outer.set(advance)
        try:
            for name in sizes:
                left = sizes[name]
                models[name] = load(name)
                advance(left)
        finally:
            _outer.reset(token)
    return models
