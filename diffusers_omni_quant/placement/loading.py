"""Takes each part of a loading model to its home as soon as it is whole, so that no model need fit CPU memory."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING

from torch import nn

from . import moving, system
from .footprint import divide, own_tensors
from .members import Member
from .parts import REST

if TYPE_CHECKING:
    from .joining import Placement

_loading: weakref.WeakKeyDictionary[nn.Module, Member] = weakref.WeakKeyDictionary()


def member_for(placement: Placement, name: str, model: nn.Module) -> Member:
    """The one that `watch` has begun, or a new one."""
    return _loading.pop(model, None) or Member(name, model, placement.scheduler)


def watch(placement: Placement, name: str, model: nn.Module) -> Callable[[str], None]:
    scheduler, homes = placement.scheduler, placement.homes[name]
    member = _loading[model] = Member(name, model, scheduler)
    paths, unfinished = divide(model, member.role).keys() - {REST}, set[str]()
    scheduler.make_room(placement.needs[name], list(placement.members.values()))

    def before(tensor_name: str) -> None:
        pieces = tensor_name.split(".")
        current = next((path for end in range(len(pieces)) if (path := ".".join(pieces[:end])) in paths), None)
        for path in unfinished - {current}:
            held = [(owner, tensor) for owner in model.get_submodule(path).modules() for tensor in own_tensors(owner)]
            if not any(tensor.is_meta for _, tensor in held):
                unfinished.remove(path)
                if path in homes:
                    part = member.adopt(path, held, system.Mappings())
                    moving.carry_out([moving.Move(part, homes[path], placement.folder)], scheduler.card)
        unfinished.update([current] if current else [])

    return before
