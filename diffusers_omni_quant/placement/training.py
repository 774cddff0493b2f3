"""Weights that are trained stay on the GPU, where their gradients, an optimizer and other processes expect them."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import nn

from ..common.errors import InputError
from ..common.interrupts import uninterrupted
from ..common.sizes import size_text
from . import moving
from .budget import Home
from .members import TRAINING_COPIES, Member, member_of
from .parts import TRAINED
from .scheduler import all_members


def _keep(member: Member, parameters: Iterable[torch.Tensor]) -> None:
    scheduler = member.scheduler
    scheduler.end_turn()
    with uninterrupted():
        member.mark_trained(parameters)
    if (part := member.parts.get(TRAINED)) is not None and not part.is_resident:
        scheduler.make_room(part.size, within=scheduler.placement_for(member))
        moving.carry_out([moving.Move(part, Home.GPU, None)], scheduler.card)


def _size(tensors: Iterable[torch.Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def train(parameters: Iterable[torch.Tensor], trainer: object) -> None:
    """`trainer` is going to update them. It concerns those that are placed and not frozen."""
    ids = {id(parameter) for parameter in parameters if parameter.requires_grad}
    for member in (each for each in all_members() if each.model is not None):
        if not (own := [parameter for parameter in member.model.parameters() if id(parameter) in ids]):
            continue
        with member.scheduler.lock:
            if new := [parameter for parameter in own if id(parameter) not in member.trained]:
                if (size := _size(new)) > (allowed := member.scheduler.room_of(member)[0]):
                    raise InputError(
                        f"Weights that are trained stay on the GPU. Those of {member.name} take {size_text(size)}, and "
                        f"{size_text(max(allowed, 0))} is allowed. Train an adapter, or raise max_memory with fit()."
                    )
                _keep(member, new)
            member.trainers.add(trainer)


def notice_adapters(member: Member, wanted: Iterable[torch.Tensor]) -> None:
    """Before a call with gradients, for those that no optimizer has announced."""
    wanted = [each for each in wanted if isinstance(each, nn.Parameter) and id(each) not in member.trained]
    if not wanted or member.model is None or member.scheduler.running_turn() is not None:
        return
    # A model that nobody has frozen is more likely to be called without `no_grad` than to be trained whole.
    own = {id(each): each.requires_grad for each in member.model.parameters()}
    new = [each for each in wanted if id(each) in own]
    if new and not all(own.values()) and TRAINING_COPIES * _size(new) <= member.scheduler.room_of(member)[1]:
        _keep(member, new)


def is_trained_on(model: nn.Module, device: torch.device) -> bool:
    member = member_of(model)
    return member is not None and bool(member.trained) and member.scheduler.card.is_at(device)


def frozen_names(module: nn.Module) -> list[str]:
    """Of the tensors in it that placement moves about."""
    members = list(filter(None, map(member_of, module.modules())))
    moved = {id(tensor) for each in members for tensor in (*each.model.parameters(), *each.model.buffers())}
    named = (*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False))
    return [name for name, tensor in named if id(tensor) in moved and not tensor.requires_grad]
