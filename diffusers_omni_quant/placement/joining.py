"""Models join a GPU's scheduler as a placement, with limits in common."""

from __future__ import annotations

import contextlib
import os
import shutil
import weakref
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from ..common.errors import InputError
from ..common.interrupts import uninterrupted
from ..common.sizes import size_text
from . import hooks, loading, moving, system
from .budget import Footprints, Home, assign_homes, streamed_in, typical_turns
from .card import best_device
from .changes import changing, settle_low_rank
from .copies import InFile, InFolder, InMemory
from .footprint import Footprint, footprint_of
from .leaving import dismiss, unplace
from .limits import Limits, MaxMemory, Settings, parse_limits, take_limits, tensors_of
from .members import ATTRIBUTE, Member, is_plain, member_of
from .parts import TRAINED, Part
from .scheduler import scheduler_of

Models = Mapping[str, nn.Module]
Becoming = Mapping[nn.Module, nn.Module]  # For models that are about to change, stand-ins with no weights.


class Placement:
    """Models that share their limits, as a pipeline's do. Making one raises every refusal, and changes nothing."""

    def __init__(self, footprints: Footprints, settings: Settings, limits: Limits) -> None:
        assert limits.card is not None
        self.settings, self.limits, self.scheduler = settings, limits, scheduler_of(limits.card)
        self.folder = None if settings.offload_folder is None else Path(settings.offload_folder)
        homes = assign_homes(footprints, limits.gpu, limits.cpu, self.folder is not None)
        self.homes = {name: {part.path: homes[part] for part in each.parts} for name, each in footprints.items()}
        """Where each model's parts live, by their paths."""
        self.needs = {
            name: each.activations + sum(part.size for part in each.parts if homes[part] is Home.GPU)
            for name, each in footprints.items()
        }
        """The GPU memory that loading each model takes."""
        if self.folder is not None:
            new = (part for part, home in homes.items() if home is Home.FOLDER and not isinstance(part.copy, InFolder))
            _check_folder(self.folder, sum(part.size for part in new))
        given = max(parse_limits(settings.max_memory)[0].values(), default=limits.card.total)
        self.ceiling = limits.gpu if limits.card.is_unified else given
        """Its limit on the GPU, however much is free."""
        self.headroom = 0
        """What hooks in its calls may take besides."""
        self.members: weakref.WeakValueDictionary[str, Member] = weakref.WeakValueDictionary()

    def footprints(self) -> dict[str, Footprint]:
        return {name: member.footprint for name, member in self.members.items()}

    def name_of(self, member: Member) -> str:
        return next(name for name, each in self.members.items() if each is member)

    def home_of(self, member: Member, part: Part) -> Home:
        """A part that was not foreseen stays on the GPU until it has to leave."""
        return self.homes[self.name_of(member)].get(part.path, Home.GPU)

    def bytes_in_memory(self) -> int:
        parts = [part for member in self.members.values() for part in member.parts.values()]
        in_files = sum(part.size - part.in_file for part in parts if isinstance(part.copy, InFile))
        return in_files + sum(part.size for part in parts if isinstance(part.copy, InMemory))

    def while_loading(self, name: str, model: nn.Module, keys: Iterable[str]) -> loading.Landing:
        return loading.Landing(self, name, model, keys)

    def add(self, name: str, model: nn.Module) -> None:
        """Take in a model that has loaded."""
        with self.scheduler.lock:
            self._bring_home([self._admit(name, model)])

    def _admit(self, name: str, model: nn.Module) -> Member:
        if (member := member_of(model)) is not None and member.scheduler is not self.scheduler:
            unplace(model)
        member = member_of(model) or loading.member_for(self, name, model)
        member.refresh()
        with uninterrupted():
            for inner in filter(None, map(member_of, list(model.modules())[1:])):  # It was placed as a model itself.
                _succeed(inner, member)
            member.placements = [*(each for each in member.placements if each is not self), self]
            member.name, member.streamed, member.reserves, member.is_guest = name, None, {}, False
            self.members[name] = vars(model)[ATTRIBUTE] = member
            self.scheduler.join(member)
            hooks.install(member)
        return member

    def _bring_home(self, members: list[Member]) -> None:
        """The GPU is emptied before it is filled."""
        scheduler = self.scheduler
        moves = [
            moving.Move(part, self.home_of(member, part), self.folder)
            for member in members
            for part in member.parts.values()
        ]
        moves = [move for move in moves if not moving.is_at(move.part, move.home)]
        arriving = [move for move in moves if move.home is Home.GPU]
        scheduler.carry_out([move for move in moves if move.home is not Home.GPU], self.limits.gpu)
        scheduler.make_room(sum(move.part.size for move in arriving), list(self.members.values()))
        scheduler.card.release_cache()
        with contextlib.suppress(torch.OutOfMemoryError):  # Another program has taken the room. A call plans anew.
            moving.carry_out(arriving, scheduler.card)
        for member in members:
            settle_low_rank(member.model, scheduler.card)
            # Beside other placements it may have to make way again, and a copy is slow to make.
            if all(each.placements == [self] for each in scheduler.members):
                for part in member.resident_parts:
                    part.copy = None


def _check_folder(folder: Path, size: int) -> None:
    existing = next(each for each in (folder, *folder.parents) if each.exists())
    if not (existing.is_dir() and os.access(existing, os.W_OK)):
        raise InputError(f"offload_folder cannot be {folder}: {existing} is no folder that can be written to.")
    if size > (free := shutil.disk_usage(existing).free):
        raise InputError(f"offload_folder needs {size_text(size)}, and {existing} has {size_text(free)} free.")


def _succeed(old: Member, new: Member) -> None:
    for placement in old.placements:
        if placement not in new.placements:
            placement.members[placement.name_of(old)] = new
            new.placements.append(placement)
    dismiss(old)


def is_movable(model: nn.Module) -> bool:
    return all(map(is_plain, model.parameters()))


def _stored_bytes(tensor: torch.Tensor) -> int:
    names = tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else ()
    return sum(_stored_bytes(getattr(tensor, name)) for name in names) if names else tensor.nbytes


def _outermost(models: Models) -> dict[str, nn.Module]:
    """Each once. A model that lies inside another, or inside one that is placed, goes with that one."""
    found: dict[nn.Module, str] = {}
    for name, model in models.items():
        around = hooks.member_around(model)
        found.setdefault(model if around is None or around.model is None else around.model, name)
    inner = {module for model in found for module in model.modules() if module is not model}
    return {name: model for model, name in found.items() if model not in inner}


def limits_for(models: Models, max_memory: MaxMemory | None) -> Limits:
    parts = (part for member in filter(None, map(member_of, models.values())) for part in member.resident_parts)
    copies = [tensor for part in parts if part.copy is not None for tensor in part.copy.tensors]
    return take_limits(max_memory, [*tensors_of(models.values()), *copies])


def _footprint(name: str, model: nn.Module) -> Footprint:
    if (member := member_of(model)) is None or any(tensor.is_meta for tensor in model.parameters()):
        return footprint_of(name, model)
    with member.scheduler.lock:
        member.scheduler.end_turn()
        member.forget_finished_training()
        member.refresh()
    mappings = system.Mappings()
    for part in member.parts.values():
        part.find_files(mappings)
    return replace(member.footprint, staying=frozenset(part for part in member.staying if part.path == TRAINED))


def check(models: Models, settings: Settings, becoming: Becoming | None = None) -> Placement | None:
    """Raises what `place` would, and changes nothing. It gives what `place` takes as `planned`, if there is a GPU."""
    models, becoming = _outermost(models), becoming or {}
    limits = limits_for(models, settings.max_memory)
    if limits.card is None:
        return None
    footprints = {
        name: footprint_of(name, becoming[model]) if model in becoming else _footprint(name, model)
        for name, model in models.items()
        if is_movable(model)
    }
    whole = sum(map(_stored_bytes, tensors_of(model for model in models.values() if not is_movable(model))))
    placement = Placement(footprints, settings, replace(limits, gpu=limits.gpu - whole))
    placement.ceiling -= whole
    return placement


def place(models: Models, settings: Settings, planned: Placement | None = None) -> None:
    """`planned` is from `check`, or is what a load has begun to fill. It serves if it has foreseen these models."""
    models = _outermost(models)
    is_foreseen = planned is not None and planned.homes.keys() == models.keys()
    if (placement := planned if is_foreseen else check(models, settings)) is None:
        for model in models.values():
            model.to(best_device())
        return
    scheduler = placement.scheduler
    with scheduler.lock:
        members = [placement._admit(name, model) for name, model in models.items() if is_movable(model)]
        with uninterrupted():
            for member in members:  # A placement whose models are all here is superseded.
                earlier = (each for each in member.placements[:-1] if not set(each.members.values()) <= set(members))
                member.placements = [*earlier, placement]
        placement._bring_home(members)
        for model in (model for model in models.values() if not is_movable(model)):
            unplace(model)
            elsewhere = (tensor for tensor in tensors_of([model]) if not scheduler.card.holds(tensor))
            scheduler.make_room(sum(map(_stored_bytes, elsewhere)))
            model.to(scheduler.card.device)


@contextlib.contextmanager
def converting(becoming: Becoming) -> Iterator[None]:
    """`changing`, for models that become others. A refusal comes first, and afterwards they are placed anew."""
    placements = dict.fromkeys(each for member in filter(None, map(member_of, becoming)) for each in member.placements)
    groups = {each: {name: member.model for name, member in each.members.items()} for each in placements}
    plans = {each: check(models, each.settings, becoming) for each, models in groups.items()}
    with changing(*becoming, replaces=True):
        yield
    for each, models in groups.items():
        place(models, each.settings, plans[each])


def _placement_of(models: Models) -> Placement | None:
    """The one that has the most of them, and of equals the latest."""
    members = set(filter(None, map(member_of, models.values())))
    placements = [each for member in members for each in reversed(member.placements)]
    return max(placements, key=lambda each: len(members.intersection(each.members.values())), default=None)


def settings_of(models: Models) -> Settings | None:
    placement = _placement_of(models)
    return None if placement is None else placement.settings


def leave_room(models: Models, size: int) -> None:
    """Let hooks in the calls of these models take `size` on the GPU beyond the limit, until they are placed again."""
    if placement := _placement_of(models):
        placement.headroom += size


def device_of(model: nn.Module) -> torch.device | None:
    """Where a placed model runs, wherever its first parameter is now."""
    member = member_of(model) or hooks.member_around(model)
    return None if member is None else member.scheduler.card.device


def streamed_bytes(model: nn.Module) -> int:
    """In the model's last call or, before there was one, in a typical one."""
    if (member := member_of(model)) is None:
        return 0
    if member.streamed is not None:
        return member.streamed
    placement = member.placements[-1]
    footprints = placement.footprints()
    return streamed_in(typical_turns(footprints, placement.limits.gpu), footprints, placement.name_of(member))


def note_of(model: nn.Module) -> str:
    member = member_of(model)
    return "" if member is None else member.note
