"""The time in which one model has the GPU, with any that run beside it. It streams what of them is not resident."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from .card import Card
from .parts import Part
from .ring import Ring

Key = tuple[int, str]  # A member's id and a part's path.
Order = dict[Key | None, Key]  # Which part followed which in the last call.


class Turn:
    """It refers to no model, so that deleting one frees its memory."""

    def __init__(self, parts: Mapping[Key, Part], ring: int, order: Order, repeats: bool, card: Card) -> None:
        self._parts, self._keys = dict(parts), {part: key for key, part in parts.items()}
        self._listed, self._order, self._repeats, self._card = list(parts), order, repeats, card
        self.members = {member for member, _ in parts}
        self.streaming = {member for (member, _), part in parts.items() if not part.is_resident}
        self._last: Key | None = None
        self._lent: Part | None = None
        self._was_written = False
        self.ring = Ring(ring, card) if self.streaming else None
        if self.ring is not None:
            self.ring.fill(self._predict, None)

    def _predict(self, after: Part | None) -> Part | None:
        """The next streamed part: as in the last call or, before there was one, as the model lists them."""
        key = None if after is None else self._keys[after]
        for _ in self._listed:
            index = 0 if key is None else self._listed.index(key) + 1
            if index == len(self._listed) and not self._repeats:
                return None
            seen = self._order.get(key)
            key = seen if seen in self._parts else self._listed[index % len(self._listed)]
            if not self._parts[key].is_resident:
                return self._parts[key]
        return None

    def use(self, key: Key, call: Callable[[], Any]) -> Any:
        """One call of a block, or of a large layer."""
        part = self._parts.get(key)
        if part is None or part is self._lent:
            return call()
        self._order[self._last], self._last = key, key
        if part.is_resident:
            part.await_arrival(self._card)
            return call()
        assert self.ring is not None
        views = self.ring.lend(part)
        self._lent = part
        part.borrow(views)
        self.ring.fill(self._predict, part)
        result = call()
        self._was_written |= part.notice_writes()
        self.take_back()
        self.ring.fill(self._predict, part)
        return result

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
