"""Keeps Ctrl-C out of the short steps that must not stop halfway."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def handling(numbers: list[signal.Signals], handler: Any, only_default: bool = False) -> Iterator[None]:
    before = {number: signal.getsignal(number) for number in numbers}
    before = {n: old for n, old in before.items() if old is not None and (old == signal.SIG_DFL or not only_default)}
    if threading.current_thread() is not threading.main_thread():  # Python lets no other thread set a handler.
        before = {}
    try:
        for number in before:
            signal.signal(number, handler)
        yield
    finally:
        for number, old in before.items():
            signal.signal(number, old)


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Ctrl-C, or a request to terminate, takes effect when the block ends."""
    held: list[int] = []
    try:
        with handling([signal.SIGINT, signal.SIGTERM], lambda number, frame: held.append(number)):
            yield
    finally:
        for number in held:
            signal.raise_signal(number)
