"""Moves parts to the GPU: for good, or through a ring of memory just ahead of their use."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from ..layers import PackedWeight
from ..weights.sources.file import Extent
from .card import Card
from .copies import Copy, offsets_of, shaped_like


class Unit:
    """The tensors of one part. Their `data` is on the GPU while the part is resident or in use, and else its copy."""

    def __init__(self, held: Sequence[tuple[nn.Module, torch.Tensor]], card: Card) -> None:
        self.tensors, self.card = [tensor for _, tensor in held], card
        self.extents: list[Extent | None] = [
            owner.origin if isinstance(owner, PackedWeight) and tensor is owner.qweight else None
            for owner, tensor in held
        ]
        self.offsets = offsets_of(self.tensors)
        self.size = self.offsets[-1]
        self.copy: Copy | None = None
        self.is_resident = False
        self._arrival: Any = None

    def point_at(self, values: Sequence[torch.Tensor]) -> None:
        for tensor, value in zip(self.tensors, values, strict=True):
            tensor.data = value

    def upload(self, pairs: list[tuple[torch.Tensor, torch.Tensor]]) -> Any:
        assert self.copy is not None
        self.copy.before_use()
        arrival = self.card.upload(pairs)
        self.copy.after_use()
        return arrival

    def make_resident(self) -> None:
        sources = [tensor.data for tensor in self.tensors] if self.copy is None else self.copy.tensors
        targets = [source if self.card.holds(source) else self.card.empty_like(source) for source in sources]
        pairs = [(target, source) for target, source in zip(targets, sources, strict=True) if target is not source]
        self._arrival = self.card.upload(pairs) if self.copy is None else self.upload(pairs)
        self.point_at(targets)
        self.is_resident = True

    def await_arrival(self) -> None:
        if self._arrival is not None:
            self.card.wait(self._arrival)
            self._arrival = None

    def leave(self) -> None:
        assert self.copy is not None
        self.is_resident, self._arrival = False, None
        self.point_at(self.copy.tensors)

    def is_intact(self, held: Sequence[tuple[nn.Module, torch.Tensor]]) -> bool:
        """Whether these are its tensors, with the data that it gave them."""
        if [id(tensor) for _, tensor in held] != [id(tensor) for tensor in self.tensors]:
            return False
        if self.is_resident or self.copy is None:
            return all(map(self.card.holds, self.tensors))
        return all(a.data_ptr() == b.data_ptr() for a, b in zip(self.tensors, self.copy.tensors, strict=True))


class _Slot(NamedTuple):
    unit: Unit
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
        for start in (self._slots[-1].start + self._slots[-1].unit.size, 0):
            overlaps = (slot.start < start + size and start < slot.start + slot.unit.size for slot in self._slots)
            if start + size <= self.size and not any(overlaps):
                return start
        return None

    def _views(self, unit: Unit, start: int) -> list[torch.Tensor]:
        return [
            shaped_like(self._memory[start + offset : start + offset + like.nbytes], like)
            for offset, like in zip(unit.offsets, unit.tensors, strict=False)
        ]

    def _fetch(self, unit: Unit) -> bool:
        if (start := self._free_start(unit.size)) is None or any(slot.unit is unit for slot in self._slots):
            return False
        assert unit.copy is not None
        if unit.copy.whole is not None:
            pairs = [(self._memory[start : start + unit.size], unit.copy.whole[: unit.size])]
        else:
            pairs = list(zip(self._views(unit, start), unit.copy.tensors, strict=True))
        self._slots.append(_Slot(unit, start, unit.upload(pairs)))
        return True

    def fill(self, predict: Callable[[Unit | None], Unit | None], after: Unit | None) -> None:
        """Fetch ahead as far as there is room. `predict` gives the streamed unit that is likely to follow one."""
        unit = predict(self._slots[-1].unit if self._slots else after)
        while unit is not None and self._fetch(unit):
            unit = predict(unit)

    def lend(self, unit: Unit) -> None:
        """Point the unit's tensors at the ring. Those ahead of it were skipped, as a step cache skips blocks."""
        while self._slots and self._slots[0].unit is not unit:
            self._slots.popleft()
        if not self._slots:
            self._fetch(unit)
        self._card.wait(self._slots[0].arrival)
        unit.point_at(self._views(unit, self._slots[0].start))

    def take_back(self, unit: Unit) -> None:
        unit.leave()
        if self._slots and self._slots[0].unit is unit:
            self._slots.popleft()
