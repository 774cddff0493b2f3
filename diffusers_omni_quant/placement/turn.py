"""The time in which one model has the GPU, with any that run beside it. It streams what of them is not resident."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from enum import Enum, auto
from typing import Any

from .card import Card
from .parts import Part
from .ring import Ring

Key = tuple[int, str]  # A member's id and a part's path.
Order = dict[Key | None, Key]  # Which part followed which in the last pass of a kind.


class Pass(Enum):
    INFERENCE = auto()
    FORWARD = auto()
    """One that a backward pass will follow."""
    BACKWARD = auto()


class Turn:
    """It refers to no model, so that deleting one frees its memory."""

    def __init__(
        self, parts: Mapping[Key, Part], ring: int, orders: Mapping[Pass, Order], repeats: bool, card: Card
    ) -> None:
        self._parts, self._keys = dict(parts), {part: key for key, part in parts.items()}
        self._orders, self._repeats, self._card = orders, repeats, card
        self.members = {member for member, _ in parts}
        self.streaming = {member for (member, _), part in parts.items() if not part.is_resident}
        self.current_pass: Pass | None = None
        self._listed: list[Key] = []
        self._order: Order = {}
        self._last: Key | None = None
        self._lent: Part | None = None
        self._was_written = False
        self.ring = Ring(ring, card) if self.streaming else None

    def expect(self, kind: Pass) -> None:
        """Start to fetch ahead for that kind of pass, unless it is the current one."""
        if kind is self.current_pass:
            return
        self.take_back()
        self.current_pass, self._order, self._last = kind, self._orders[kind], None
        self._listed = list(reversed(self._parts) if kind is Pass.BACKWARD else self._parts)
        if self.ring is not None:
            self.ring.forget_ahead(None)
            self.ring.fill(self._predict, None)

    def _predict(self, after: Part | None) -> Part | None:
        """The next streamed part: as in the last pass or, before there was one, as the model lists them."""
        key = None if after is None else self._keys[after]
        for _ in self._listed:
            index = 0 if key is None else self._listed.index(key) + 1
            seen = self._order.get(key)
            if index == len(self._listed) and not (self._repeats and self.current_pass is Pass.INFERENCE):
                return None
            key = seen if seen in self._parts else self._listed[index % len(self._listed)]
            if not self._parts[key].is_resident:
                return self._parts[key]
        return None

    def _bring(self, key: Key, part: Part) -> None:
        self._order[self._last], self._last = key, key
        if part.is_resident:
            part.await_arrival(self._card)
            return
        assert self.ring is not None
        views = self.ring.lend(part)
        self._lent = part
        part.borrow(views)
        self.ring.fill(self._predict, part)

    def _finish_with_lent(self) -> None:
        if (part := self._lent) is not None and self.ring is not None:
            self._was_written |= part.notice_writes()
            self.take_back()
            self.ring.fill(self._predict, part)

    def use(self, key: Key, call: Callable[[], Any]) -> Any:
        """One call of a block, or of a large layer."""
        part = self._parts.get(key)
        if part is None or part is self._lent:
            return call()
        self._bring(key, part)
        result = call()
        if part is self._lent:
            self._finish_with_lent()
        return result

    def hold(self, key: Key) -> None:
        """Have the part on the GPU until another is asked for. Nothing tells when its backward pass is over."""
        part = self._parts.get(key)
        if part is not None and not (key == self._last and (part.is_resident or part is self._lent)):
            self._finish_with_lent()
            self._bring(key, part)

    def take_back(self) -> None:
        if self._lent is not None and self.ring is not None:
            self._lent.give_back(self._was_written)
            self.ring.release(self._lent)
        self._lent, self._was_written = None, False

    def expect_writes(self) -> None:
        """Code inside the call changes weights, as peft does when it meets a merged adapter that is disabled."""
        self._was_written = self._lent is not None
        if self.ring is not None:
            self.ring.forget_ahead(self._lent)

    def await_arrivals(self) -> None:
        for part in self._parts.values():
            part.await_arrival(self._card)
