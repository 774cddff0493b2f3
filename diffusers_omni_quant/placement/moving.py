"""Moves many parts at once: off the GPU to their homes, or onto it for good."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch

from ..common.cpu_memory import return_freed_memory
from ..common.sizes import size_text
from . import system
from .budget import Home
from .card import Card
from .copies import Copy, InFile, InFolder, InMemory
from .members import Member
from .parts import Part

_COPYING_THREADS = 8  # Filling fresh memory is bound by page faults, which threads take side by side.
_MOST_FRAGMENTED = 0.03  # Of the limit. It counts against the limit, and the ring and arriving weights cannot use it.
_LARGE_LOSS = 0.1


class Move(NamedTuple):
    part: Part
    home: Home
    folder: Path | None


def _home_of_copy(copy: Copy | None) -> Home | None:
    return {InMemory: Home.MEMORY, InFile: Home.FILE, InFolder: Home.FOLDER}.get(type(copy))


def _has_copy_at(part: Part, home: Home) -> bool:
    """Our own file does as well as the one that the weights came from."""
    found = _home_of_copy(part.copy)
    return found is home or (found, home) == (Home.FOLDER, Home.FILE)


def is_at(part: Part, home: Home) -> bool:
    return part.is_resident if home is Home.GPU else not part.is_resident and _has_copy_at(part, home)


def _copy_for(move: Move, card: Card) -> Copy:
    part, home, folder = move
    if part.copy is not None and _has_copy_at(part, home) and part.copy.is_intact():
        return part.copy
    if home is Home.FOLDER:
        assert folder is not None
        return InFolder(part.tensors, folder)
    if home is Home.FILE:
        return InFile(part.tensors, part.extents, part.mapped_files)
    return InMemory(part.tensors, card)


def carry_out(moves: Sequence[Move], card: Card) -> None:
    def move(each: Move) -> None:
        with torch.inference_mode(False):
            if each.home is not Home.GPU:
                each.part.move_to(_copy_for(each, card))
            elif not each.part.is_resident:
                each.part.arrive(card)
                each.part.await_arrival(card)

    for each in moves:
        each.part.await_arrival(card)
    if any(each.part.is_resident for each in moves):
        card.synchronize()  # The threads do not share the caller's stream.
    slow = [each for each in moves if not _has_copy_at(each.part, each.home)]
    for each in moves:
        if _has_copy_at(each.part, each.home):
            move(each)
    if slow:
        with ThreadPoolExecutor(_COPYING_THREADS) as pool:
            list(pool.map(move, slow))
        return_freed_memory()


def ways_out(parts: Iterable[tuple[Member, Part]]) -> list[Move]:
    """Where each part goes. One that was never expected to leave gets its copy now, in memory while that is allowed."""
    moves, allowed, spare, excess = [], {}, None, 0
    for member, part in parts:
        placement = member.placements[-1]
        if found := _home_of_copy(part.copy):
            moves.append(Move(part, found, placement.folder))
            continue
        if placement not in allowed:
            allowed[placement] = placement.limits.cpu - placement.bytes_in_memory()
        spare = system.spare_memory() if spare is None else spare
        home = placement.home_of(member, part)
        if home is Home.FILE and not part.in_file:  # It has been changed since.
            home = Home.GPU
        if home is Home.GPU:
            fits = part.size <= min(allowed[placement], spare)
            if fits or not (part.in_file or placement.folder):
                home, excess = Home.MEMORY, excess + (0 if fits else part.size)
            else:
                home = Home.FILE if 2 * part.in_file > part.size or not placement.folder else Home.FOLDER
        if home is Home.MEMORY:
            allowed[placement], spare = allowed[placement] - part.size, spare - part.size
        moves.append(Move(part, home, placement.folder))
    if excess:
        warnings.warn(
            f"{size_text(excess)} of weights have to wait in CPU memory, beyond its limit. "
            "Give fit() an offload_folder for them.",
            stacklevel=2,
        )
    return moves


def evict(moves: Sequence[Move], card: Card, staying: Callable[[], list[Part]], limit: int) -> None:
    """diffusers and transformers load a model into one large allocation, which is freed only once all have left it."""
    if not any(each.part.is_resident and each.part.is_adopted and each.part.size for each in moves):
        carry_out(moves, card)
        return
    card.release_cache()
    before = card.fragmented()
    carry_out(moves, card)
    card.release_cache()
    if card.fragmented() - before <= _MOST_FRAGMENTED * limit:
        return
    adopted = [part for part in staying() if part.is_adopted]
    with torch.inference_mode(False):
        for part in adopted:
            part.lift()
        card.release_workspaces()
        card.release_cache()
        for part in adopted:
            part.set_down(card)
    return_freed_memory()
    if (fragmented := card.fragmented()) > _LARGE_LOSS * limit:
        warnings.warn(
            f"{size_text(fragmented)} of GPU memory cannot hold weights, since torch keeps it around other tensors. "
            "Delete those, or load the pipeline with device_map='auto' and this max_memory.",
            stacklevel=2,
        )
