"""Shares one GPU among the models that are placed on it. The one that runs gets its room, and idle ones make way."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from ..common.interrupts import uninterrupted
from . import moving, system
from .budget import TurnPlan, by_claim, leaders, least_room, plan_turn, running_with
from .card import Card
from .members import Member, bytes_on_gpu
from .parts import REST, TRAINED, Part
from .roles import Role
from .turn import Pass, Turn

if TYPE_CHECKING:
    from .joining import Placement

GROWTH = 1.5  # Of a reserve that fell short. Calls that are within this of each other share a turn.

_schedulers: weakref.WeakValueDictionary[Card, Scheduler] = weakref.WeakValueDictionary()


def scheduler_of(card: Card) -> Scheduler:
    return _schedulers.get(card) or _schedulers.setdefault(card, Scheduler(card))


def all_members() -> list[Member]:
    return [member for scheduler in list(_schedulers.values()) for member in scheduler.members]


@dataclass
class _Terms:
    """What the current turn was planned for."""

    placement: Placement
    leader: str
    reserve: int
    goes_first: bool
    room: int
    """What the rest of the program and other programs left of the card."""


class Scheduler:
    """Its members refer to it, and it refers to them weakly, so the last one to go frees all its memory."""

    def __init__(self, card: Card) -> None:
        self.card, self.lock = card, threading.RLock()
        self._members: weakref.WeakKeyDictionary[Member, None] = weakref.WeakKeyDictionary()
        self._turn: Turn | None = None
        self._terms: _Terms | None = None
        self._running: list[Turn] = []
        """The calls in progress. There are several if one model calls another."""
        self._thread: int | None = None
        self._capacity = 0
        self._unplaced = 0
        self._kept = 0
        """What calls have allocated and not freed, such as a step cache. It counts against their limit."""

    @property
    def members(self) -> list[Member]:
        """The one that ran longest ago comes first."""
        return list(self._members)

    def join(self, member: Member) -> None:
        if member not in self._members:
            self._members[member] = None
            weakref.finalize(member, _forget, weakref.ref(self), id(member)).atexit = False
        self.end_turn()
        self._terms, self._kept = None, 0

    def leave(self, member: Member) -> None:
        self._members.pop(member, None)
        self.end_turn()

    def end_turn(self) -> None:
        """Frees the ring. The next call plans anew."""
        if self._turn is not None and self._turn not in self._running:
            self._turn.take_back()  # After a backward pass that failed.
        self._turn = None

    def running_turn(self, member: Member | None = None) -> Turn | None:
        """The turn in which this thread is calling that member, or any."""
        if not self._running or self._thread != threading.get_ident():
            return None
        return self._running[-1] if member is None or id(member) in self._running[-1].members else None

    def unplaced_bytes(self) -> int:
        """What is allocated on the card besides placed weights."""
        rings = {turn.ring for turn in (self._turn, *self._running) if turn is not None and turn.ring is not None}
        return max(self.card.allocated() - bytes_on_gpu(self._members) - sum(ring.size for ring in rings), 0)

    def _others(self) -> int:
        """What the rest of the program has on the card. Whatever is freed between calls is taken off what they kept."""
        before, self._unplaced = self._unplaced, self.unplaced_bytes()
        self._kept = max(self._kept - max(before - self._unplaced, 0), 0)
        return self._unplaced - self._kept

    def placement_for(self, member: Member) -> Placement:
        """A shared model runs under the placement that is running, unless it has a later one of its own."""
        latest, current = member.placements[-1], self._terms and self._terms.placement
        if current in member.placements and not set(latest.members.values()) <= set(current.members.values()):
            return current
        return latest

    def _leader_for(self, placement: Placement, member: Member) -> str:
        """A helper runs in a denoiser's turn."""
        name = placement.name_of(member)
        if member.role is not Role.HELPER or name in leaders(placement.footprints()):
            return name
        denoisers = [each for each, other in placement.members.items() if other.role is Role.DENOISER]
        return self._terms.leader if self._terms and self._terms.leader in denoisers else denoisers[0]

    def _unmovable(self) -> list[Member]:
        """A call in progress needs its weights."""
        running = {each for turn in self._running for each in turn.members}
        return [member for member in self._members if id(member) in running]

    def _rings_in_use(self) -> int:
        return sum(turn.ring.size for turn in self._running if turn.ring is not None)

    def _allowed(self, placement: Placement, others: int, running: Collection[Member]) -> int:
        """What the placement may take now, less its members that cannot make way."""
        fixed, own = [each for each in self._unmovable() if each not in running], set(placement.members.values())
        idle = (each for each in self._members if each not in own and each not in fixed)
        room = self._capacity - others - self._rings_in_use() - sum(p.size for each in idle for p in each.staying)
        ceiling = placement.ceiling + min(placement.headroom, self._kept)
        return min(ceiling - bytes_on_gpu(own.intersection(fixed)), room - bytes_on_gpu(fixed))

    def _set_aside(self, placement: Placement) -> int:
        """What its calls have kept. An optimizer makes its state between calls, so that counts from the start."""
        return max(self._kept, sum(member.training_bytes for member in placement.members.values()))

    def spare_for(self, member: Member) -> int:
        """What is left of its limit, and of the card, as its last call has left them."""
        placement, ring = self.placement_for(member), None if self._turn is None else self._turn.ring
        taken = bytes_on_gpu(placement.members.values()) + self._kept + (ring.size if ring else 0)
        return min(placement.ceiling + placement.headroom - taken, self._capacity - self.card.allocated())

    def room_of(self, member: Member) -> tuple[int, int]:
        """The GPU memory that a call of it may take, and how much of that its streamed weights leave to activations."""
        placement, self._capacity = self.placement_for(member), self.card.capacity()
        footprints, leader = placement.footprints(), self._leader_for(placement, member)
        running = [placement.members[name] for name in running_with(footprints, leader)]
        allowed = self._allowed(placement, self._others(), running)
        return allowed, allowed - self._set_aside(placement) - least_room(footprints, leader)

    @contextlib.contextmanager
    def turn_of(self, member: Member, reserve: int, goes_first: bool = False) -> Iterator[Turn]:
        """For one call of the member, whose activations take `reserve`. The caller holds the lock."""
        placement, others = self.placement_for(member), self._others()
        outer, turn = (self._turn if self._running else None, self._terms), None
        try:
            turn = self._take_turn(placement, member, reserve, goes_first, others)
            with self._capped(placement, others):
                self._thread = threading.get_ident()
                self._running.append(turn)
                for path in member.parts.keys() & {REST, TRAINED}:  # No hook stands for these.
                    member.parts[path].await_arrival(self.card)
                yield turn
            turn.await_arrivals()
        except BaseException:
            with uninterrupted():
                self.end_turn()
                if turn is not None:
                    turn.take_back()
                    turn.ring = None  # The traceback holds the turn.
                for part in (part for each in self.members for part in each.parts.values()):
                    part.await_arrival(self.card)
            raise
        finally:
            if self._running and self._running[-1] is turn:
                self._running.pop()
            if self._running:
                self._turn, self._terms = outer
            self._unplaced = self.unplaced_bytes()
            self._kept = max(self._unplaced - others, 0)

    @contextlib.contextmanager
    def backward_turn(self, member: Member) -> Iterator[Turn]:
        """The turn of its forward pass, or a new one if other calls have come between."""
        if any(id(member) in turn.members for turn in self._running) or member not in self._members:
            raise RuntimeError(f"The backward pass cannot stream {member.name}, which is running or has been moved.")
        with self.lock:
            turn, terms = self._turn, self._terms
            if not (turn and terms and id(member) in turn.members and member.backward_reserve <= terms.reserve):
                self.end_turn()
                with torch.no_grad():
                    placement, reserve = self.placement_for(member), member.backward_reserve
                    turn = self._take_turn(placement, member, reserve, True, self._others())
                turn.await_arrivals()
            turn.expect(Pass.BACKWARD)
            yield turn

    def expect(self, member: Member, kind: Pass) -> None:
        """Between calls, fetch ahead for that pass if the turn is still the member's."""
        with self.lock:
            if self._turn is not None and id(member) in self._turn.members and not self._running:
                self._turn.expect(kind)

    def _capped(self, placement: Placement, others: int) -> contextlib.AbstractContextManager[None]:
        idle = bytes_on_gpu(self._members) - bytes_on_gpu(placement.members.values())
        idle += self._rings_in_use()
        return self.card.capped(min(self._capacity, others + idle + placement.ceiling + placement.headroom))

    def _take_turn(self, placement: Placement, member: Member, reserve: int, goes_first: bool, others: int) -> Turn:
        leader, turn, terms = self._leader_for(placement, member), self._turn, self._terms
        if turn is not None and turn not in self._running:
            turn.take_back()
        if system.has_windows_driver():
            self._capacity = self.card.capacity()
        if turn is not None and terms is not None and (terms.placement, terms.leader) == (placement, leader):
            # Guided and unguided passes differ a little, as do a ControlNet and its denoiser. They share one plan.
            is_leader = placement.members[leader] is member
            suffices = reserve <= terms.reserve and (not is_leader or terms.reserve <= GROWTH * reserve)
            is_as_planned = goes_first <= terms.goes_first and abs(self._capacity - others - terms.room) <= reserve // 4
            streaming = [each for each in self._members if id(each) in turn.streaming]
            if suffices and is_as_planned and id(member) in turn.members and not _refresh(streaming):
                return turn
        self._turn = turn = None
        self._capacity = self.card.capacity()
        self._terms = _Terms(placement, leader, reserve, goes_first, self._capacity - others)
        with torch.inference_mode(False):
            self._turn = self._arrange(self._terms, others)
        return self._turn

    def _plan(self, terms: _Terms, others: int) -> tuple[TurnPlan, list[Member], list[tuple[Member, Part]]]:
        """The plan, the members that run in it, and the parts that have to leave the GPU."""
        placement, footprints = terms.placement, terms.placement.footprints()
        running = [placement.members[name] for name in running_with(footprints, terms.leader)]
        fixed = [each for each in self._unmovable() if each not in running]
        movable = {name: each for name, each in placement.members.items() if each not in fixed}
        room = self._allowed(placement, others, running) - self._set_aside(placement) - terms.reserve
        plan = plan_turn({name: footprints[name] for name in movable}, terms.leader, room, terms.goes_first)
        leaving = [(each, p) for each in movable.values() for p in each.resident_parts if p not in plan.resident]
        arriving = (p for each in running for p in each.parts.values() if p in plan.resident and not p.is_resident)
        wanted = plan.ring + sum(part.size for part in arriving) - sum(part.size for _, part in leaving)
        # A reserve may be more than there is, and a pipeline never needs more than its limit.
        wanted += min(terms.reserve, max(room + terms.reserve - least_room(footprints, terms.leader), 0))
        wanted += max(placement.headroom - self._kept, 0) + self._set_aside(placement) - self._kept
        free = self._capacity - others - self._kept - self._rings_in_use() - bytes_on_gpu(self._members)
        return plan, running, leaving + self._making_way(_padded(wanted) - free, [*fixed, *movable.values()])

    def _making_way(self, size: float, spared: Collection[Member]) -> list[tuple[Member, Part]]:
        """That many bytes of resident parts, from the members that have been idle longest."""
        chosen = []
        for member in (each for each in self.members if each not in spared):
            footprint = member.footprint
            for part in reversed(by_claim(footprint)) if size > 0 else ():
                if size > 0 and part.is_resident and part not in footprint.staying:
                    chosen.append((member, part))
                    size -= part.size
        return chosen

    def _arrange(self, terms: _Terms, others: int) -> Turn:
        plan, running, leaving = self._plan(terms, others)
        is_settled = not leaving and all(each.is_resident for each in running)
        if not is_settled and _refresh(
            [each for each in self.members if each not in self._unmovable() or each in running]
        ):
            plan, running, leaving = self._plan(terms, others)
        away = [(each, part) for each in running for part in each.parts.values() if not part.is_resident]
        # A part that has been changed since it left has no copy yet.
        loose = [(each, part) for each, part in away if part.copy is None and part not in plan.resident]
        arriving = [part for _, part in away if part in plan.resident]
        self.evict([*leaving, *loose], terms.placement.limits.gpu)
        if leaving or arriving:  # Or weights would be cut from large cached segments, and keep those from being freed.
            self.card.release_cache()
        parts = {(id(member), path): part for member in running for path, part in member.parts.items()}
        for member in running:
            member.streamed = sum(part.size for part in member.parts.values() if part not in plan.resident)
            self._members[member] = self._members.pop(member)
        with self._capped(terms.placement, others):
            for part in arriving:
                part.arrive(self.card)
            return Turn(parts, plan.ring, running[0].orders, running[0].role is Role.DENOISER, self.card)

    def evict(self, parts: Sequence[tuple[Member, Part]], limit: int) -> None:
        self.carry_out(moving.ways_out(parts), limit)

    def carry_out(self, departures: Sequence[moving.Move], limit: int) -> None:
        if departures:
            self.end_turn()
            moving.evict(departures, self.card, self._repackable, limit)

    def _repackable(self) -> list[Part]:
        """A trained weight that has been on the CPU has lost the hooks of data-parallel training."""
        return [part for member in self.members for part in member.resident_parts if part.path != TRAINED]

    def make_room(self, size: float, spared: Collection[Member] = (), within: Placement | None = None) -> None:
        """Between calls, free that much of the card, and of a placement's limit, as far as evicting members can."""
        with self.lock:
            self.end_turn()
            if within is not None:
                own = list(within.members.values())
                outside = [each for each in self._members if each not in own]
                self.vacate(bytes_on_gpu(own) + size - within.ceiling, [*spared, *outside])
            self.vacate(self.card.allocated() + _padded(size) - self.card.capacity(), spared)
            # Weights that stay keep the segments that they shared with those that left.
            while self._shortfall(size) > 0 and self._making_way(1, [*spared, *self._unmovable()]):
                self.card.release_cache()
                self.vacate(self._shortfall(size), spared)

    def _shortfall(self, size: float) -> float:
        return self.card.allocated() + self.card.fragmented() + _padded(size) - self.card.capacity()

    def vacate(self, size: float, spared: Collection[Member]) -> None:
        if size > 0:
            spared = [*spared, *self._unmovable()]
            _refresh(each for each in self.members if each not in spared)
            self.evict(self._making_way(size, spared), self.card.capacity())
            self.card.release_cache()


def _padded(size: float) -> float:
    """What the allocator may take for weights of that size, with the gaps at the ends of its segments."""
    return size + max(size, 0) / 8


def _refresh(members: Iterable[Member]) -> bool:
    return any([member.refresh() for member in members])  # noqa: C419


def _forget(reference: weakref.ref[Scheduler], member: int) -> None:
    if (scheduler := reference()) is not None and scheduler._turn is not None and member in scheduler._turn.members:
        scheduler.end_turn()
