"""The GPU memory through which streamed parts pass, just ahead of their use."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .card import Card
from .copies import shaped_like
from .parts import Part


class _Slot(NamedTuple):
    part: Part
    start: int
    arrival: Any


class Ring:
    """First in, first out."""

    def __init__(self, size: int, card: Card) -> None:
        self.size, self._card = size, card
        self._memory = card.empty_like(torch.empty(size, dtype=torch.uint8, device="meta"))
        self._slots: deque[_Slot] = deque()

    def _free_start(self, size: int) -> int | None:
        if not self._slots:
            return 0
        for start in (self._slots[-1].start + self._slots[-1].part.size, 0):
            overlaps = (slot.start < start + size and start < slot.start + slot.part.size for slot in self._slots)
            if start + size <= self.size and not any(overlaps):
                return start
        return None

    def _views(self, part: Part, start: int) -> list[torch.Tensor]:
        return [
            shaped_like(self._memory[start + offset : start + offset + like.nbytes], like)
            for offset, like in zip(part.offsets, part.tensors, strict=False)
        ]

    def _fetch(self, part: Part) -> bool:
        if (start := self._free_start(part.size)) is None or any(slot.part is part for slot in self._slots):
            return False
        assert part.copy is not None
        if part.copy.whole is not None:
            pairs = [(self._memory[start : start + part.size], part.copy.whole[: part.size])]
        else:
            pairs = list(zip(self._views(part, start), part.copy.tensors, strict=True))
        self._slots.append(_Slot(part, start, part.upload(self._card, pairs)))
        return True

    def fill(self, predict: Callable[[Part | None], Part | None], after: Part | None) -> None:
        """Fetch ahead as far as there is room. `predict` gives the streamed part that is likely to follow one."""
        part = predict(self._slots[-1].part if self._slots else after)
        while part is not None and self._fetch(part):
            part = predict(part)

    def lend(self, part: Part) -> list[torch.Tensor]:
        """The part's tensors in the ring. Those ahead of it were skipped, as a step cache skips blocks."""
        while self._slots and self._slots[0].part is not part:
            self._slots.popleft()
        if not self._slots:
            self._fetch(part)
        self._card.wait(self._slots[0].arrival)
        return self._views(part, self._slots[0].start)

    def release(self, part: Part) -> None:
        if self._slots and self._slots[0].part is part:
            self._slots.popleft()

    def forget_ahead(self, in_use: Part | None) -> None:
        """What has been fetched ahead is out of date."""
        self._slots = deque(slot for slot in self._slots if slot.part is in_use)
