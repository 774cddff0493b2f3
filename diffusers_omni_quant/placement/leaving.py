"""Models leave the GPU, or their placements, one by one."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping

import torch
from torch import nn

from ..common.interrupts import uninterrupted
from ..layers import packed_layers
from . import hooks
from .changes import changing
from .members import ATTRIBUTE, Member, bytes_on_gpu, member_of
from .roles import Role


def dismiss(member: Member) -> None:
    for placement in member.placements:
        for name in [name for name, each in placement.members.items() if each is member]:
            del placement.members[name]
    member.scheduler.leave(member)
    hooks.remove(member.model)
    del vars(member.model)[ATTRIBUTE]
    member.placements = []
    member.let_go()


@contextlib.contextmanager
def _leaving(model: nn.Module, device: torch.device) -> Iterator[None]:
    """The model leaves its placements, and the block moves it to `device`. The other models stay as they are."""
    if (member := member_of(model)) is None:
        yield
        return
    scheduler, card = member.scheduler, member.scheduler.card
    with scheduler.lock:
        member.check_files()
        member.refresh()
        if card.is_at(device):
            size = sum(part.size for part in member.parts.values())
            scheduler.make_room(size - bytes_on_gpu([member]), [member])
        else:
            with_copies = [(member, part) for part in member.resident_parts if part.copy is not None]
            scheduler.evict(with_copies, card.capacity())
        # A dense model stays mapped, as its library left it.
        for part in member.parts.values() if device.type == "cpu" and packed_layers(model) else ():
            part.read_into_memory()
        with uninterrupted():
            dismiss(member)
    try:
        yield
    finally:
        card.release_cache()
    for guest in [each for each in scheduler.members if each.is_guest and not _has_company(each)]:
        with _leaving(guest.model, card.device):
            nn.Module.to(guest.model, card.device)


def _has_company(member: Member) -> bool:
    others = (other for each in member.placements for other in each.members.values() if other is not member)
    return not all(other.is_guest for other in others)


def moved_by_user(model: nn.Module, device: torch.device) -> contextlib.AbstractContextManager[None]:
    """The model leaves. But a VAE is never streamed, and on its own it would find the GPU full of the denoiser."""
    member = member_of(model)
    if member is None or not (member.role is Role.VAE and member.scheduler.card.is_at(device) and _has_company(member)):
        return _leaving(model, device)
    member.is_guest = True
    return changing(model, room=sum(part.size for part in member.parts.values()) - bytes_on_gpu([member]))


def unplace(model: nn.Module) -> None:
    """The model leaves its placements. Unless it is wholly on the GPU, it goes to the CPU."""
    if (member := member_of(model)) is not None:
        member.refresh()
        is_whole = member.is_resident
        with _leaving(model, member.scheduler.card.device if is_whole else torch.device("cpu")):
            if not is_whole:
                nn.Module.to(model, "cpu")


def park(models: Mapping[str, nn.Module]) -> None:
    """Their weights leave the GPU until their next call."""
    members = list(filter(None, map(member_of, models.values())))
    for scheduler in {member.scheduler for member in members}:
        with scheduler.lock:
            scheduler.end_turn()
            for member in members:
                member.graphs.clear()
            scheduler.vacate(float("inf"), [each for each in scheduler.members if each not in members])
