"""Fusing into a dense layer rounds, and cannot be undone. So it waits until the rest of a change has worked."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

from ..common.errors import InputError


class _Step(NamedTuple):
    layer: Any
    fused_before: list[str]
    run: Callable[[], None]


_waiting: ContextVar[list[_Step] | None] = ContextVar("waiting", default=None)


def is_deferring() -> bool:
    return _waiting.get() is not None


@contextlib.contextmanager
def deferring() -> Iterator[list[_Step]]:
    """Gives the steps to run. Meanwhile each layer lists its adapters as if its steps had run."""
    token = _waiting.set(steps := list[_Step]())
    try:
        yield steps
    finally:
        _waiting.reset(token)
        for step in reversed(steps):
            step.layer.merged_adapters[:] = step.fused_before


def _defer(layer: Any, fused_after: list[str], run: Callable[[], None]) -> None:
    steps = _waiting.get()
    assert steps is not None
    steps.append(_Step(layer, list(layer.merged_adapters), run))
    layer.merged_adapters[:] = fused_after


def merge(layer: Any, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
    from peft.tuners.tuners_utils import check_adapters_to_merge

    names = [name for name in check_adapters_to_merge(layer, adapter_names) or () if name in layer.lora_A]
    if safe_merge and (broken := [name for name in names if not layer.get_delta_weight(name).isfinite().all()]):
        raise InputError(f"The adapter {broken[0]!r} has values that are not finite, and was not fused.")
    if names:
        _defer(layer, [*layer.merged_adapters, *names], lambda: layer.merge(safe_merge, names))


def unmerge(layer: Any) -> None:
    if layer.merged_adapters:
        _defer(layer, [], layer.unmerge)
