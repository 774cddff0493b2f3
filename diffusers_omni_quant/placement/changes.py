"""The one way to change placed weights. A part finds most writes by itself, but not in the ring or in a file."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch
from torch import nn

from ..common.cpu_memory import to_host
from ..common.interrupts import uninterrupted
from ..layers import LowRank, QuantizedLinear
from .card import Card
from .members import Member, member_of
from .scheduler import all_members

_MERGING_COPIES = 4  # The weight, its change, and that in float32.


def settle_low_rank(module: nn.Module, card: Card) -> None:
    """Fused adapters are no parameters, and stay on the GPU."""
    for layer in module.modules():
        if isinstance(layer, QuantizedLinear) and layer.low_rank:
            layer.low_rank = [
                LowRank(down.to(card.device), up.to(card.device), factor) for down, up, factor in layer.low_rank
            ]


def _member_holding(module: nn.Module) -> Member | None:
    if (member := member_of(module)) is not None or not (members := all_members()):
        return member
    tensors = {id(tensor) for tensor in module.parameters()}
    return next((each for each in members if not each.tensor_ids.isdisjoint(tensors)), None)


@contextlib.contextmanager
def changing(*modules: nn.Module, room: int = 0, replaces: bool = False) -> Iterator[None]:
    """Meanwhile their weights may be written to, cast, added or removed. They stay placed, if they are.

    Args:
        modules: Models, or modules inside them.
        room: GPU memory to free first, for weights that grow.
        replaces: Most weights give way to new ones, so each is to be freed as it goes.
    """
    with contextlib.ExitStack() as stack:
        for module in modules:
            if (member := _member_holding(module)) is not None:
                stack.enter_context(_changing(member, module, room, replaces))
        yield


@contextlib.contextmanager
def _changing(member: Member, module: nn.Module, room: int, replaces: bool) -> Iterator[None]:
    scheduler, is_whole = member.scheduler, module is member.model
    with scheduler.lock:
        if turn := scheduler.running_turn(member):
            turn.await_arrivals()
            turn.expect_writes()
            yield
            return
        scheduler.end_turn()
        if is_whole:
            member.check_files()
        if room:
            scheduler.make_room(room, within=member.placements[-1])
        try:
            if replaces and is_whole:
                member.let_go()
            yield
        finally:
            with uninterrupted():
                scheduler.end_turn()
                settle_low_rank(module, scheduler.card)
                if is_whole:
                    member.refresh()


@contextlib.contextmanager
def computing_on_gpu(module: nn.Module) -> Iterator[None]:
    """`changing`, for a layer whose new dense weights are computed. The CPU would be slow, and round differently."""
    if (member := _member_holding(module)) is None:
        yield
        return
    card = member.scheduler.card
    size = sum(each.nbytes for each in module.parameters() if each.is_floating_point())
    with changing(module, room=_MERGING_COPIES * size):
        away = [each for each in module.parameters() if each.is_floating_point() and each.is_cpu]
        moved = [(each, each.data, each.data.to(card.device, copy=True)) for each in away if not card.holds(each)]
        try:
            for parameter, _, data in moved:
                parameter.data = data
            yield
        finally:
            with uninterrupted(), torch.inference_mode(False):
                for parameter, before, _ in moved:
                    if (parameter.shape, parameter.dtype) == (before.shape, before.dtype):
                        parameter.data = before.copy_(parameter.data)
                    else:
                        parameter.data = to_host(parameter.data)
