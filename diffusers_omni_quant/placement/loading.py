"""Has each weight of a loading model written straight into its home, so that no model need fit CPU memory."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING

import torch
from torch import nn

from . import moving, system
from .budget import Home
from .copies import InMemory
from .footprint import divide, own_tensors
from .members import Member
from .parts import REST

if TYPE_CHECKING:
    from .joining import Placement

_PARTS_AHEAD = 8  # Fresh memory is bound by page faults, which threads take side by side.

_loading: weakref.WeakKeyDictionary[nn.Module, Member] = weakref.WeakKeyDictionary()


def member_for(placement: Placement, name: str, model: nn.Module) -> Member:
    """The one that a `Landing` has begun, or a new one."""
    return _loading.pop(model, None) or Member(name, model, placement.scheduler)


class Landing:
    """For a model without weights, whose state dict's `keys` are about to be loaded in that order."""

    def __init__(self, placement: Placement, name: str, model: nn.Module, keys: Iterable[str]) -> None:
        self._card, self._folder, self._homes = placement.scheduler.card, placement.folder, placement.homes[name]
        self._model, self.device = model, self._card.device
        self._member = _loading[model] = Member(name, model, placement.scheduler)
        placement.scheduler.make_room(placement.needs[name], list(placement.members.values()))
        self._planned = {path: [t for _, t in held] for path, held in divide(model, self._member.role).items()}
        places = {id(t): (path, index) for path, tensors in self._planned.items() for index, t in enumerate(tensors)}
        state = model.state_dict(keep_vars=True)
        self._places = {key: places[id(state[key])] for key in keys}
        paths = dict.fromkeys(path for path, _ in self._places.values() if path != REST)
        self._unstarted = (path for path in paths if self._homes.get(path) is Home.MEMORY)
        self._copies: dict[str, Future[InMemory]] = {}
        self._pool = ThreadPoolExecutor(_PARTS_AHEAD, "omni-quant-pinning")
        self._unfinished: set[str] = set()

    def _home_of(self, key: str) -> Home:
        """A part that was not foreseen holds a weight that is about to be tied, which makes it one of the rest."""
        return self._homes.get(self._places[key][0], self._homes[REST])

    def is_mapped(self, key: str) -> bool:
        """Whether a weight that is not packed should stay in its file."""
        return self._home_of(key) is Home.FILE and system.maps_checkpoints()

    def tensor_for(self, key: str) -> torch.Tensor | None:
        """The one to fill, or None for a weight that passes through CPU memory."""
        path, index = self._places[key]
        if self._home_of(key) is Home.GPU:
            with torch.inference_mode(False):
                tensor = self._card.empty_like(self._planned[path][index].detach())
            self._card.wait(self._card.upload([]))  # It was allocated on the stream that copies.
            return tensor
        if path == REST or self._homes.get(path) is not Home.MEMORY:
            return None
        while path not in self._copies or len(self._copies) < _PARTS_AHEAD:
            if (upcoming := next(self._unstarted, None)) is None:
                break
            self._copies[upcoming] = self._pool.submit(InMemory, self._planned[upcoming], self._card)
        # A second tensor on that memory, since the model's one is pointed elsewhere whenever it is used.
        return self._copies[path].result().tensors[index].data

    def before(self, key: str) -> None:
        """Call this before each tensor is put into the model. It takes charge of each part that is whole."""
        path = self._places[key][0]
        self._settle(self._unfinished - {path})
        if path != REST and path in self._homes:
            self._unfinished.add(path)

    def finish(self) -> None:
        self._settle(set(self._unfinished))
        self._pool.shutdown()

    def _settle(self, paths: Iterable[str]) -> None:
        for path in paths:
            held = [(owner, t) for owner in self._model.get_submodule(path).modules() for t in own_tensors(owner)]
            if any(tensor.is_meta for _, tensor in held):
                continue
            self._unfinished.remove(path)
            part, copy = self._member.adopt(path, held, system.Mappings()), self._copies.pop(path, None)
            part.is_adopted = False
            if copy is not None and _alike(copy.result().tensors, part.tensors):
                with torch.inference_mode(False):
                    part.move_to(copy.result())
            elif not moving.is_at(part, self._homes[path]):
                moving.carry_out([moving.Move(part, self._homes[path], self._folder)], self._card)


def _alike(planned: list[torch.Tensor], loaded: list[torch.Tensor]) -> bool:
    """diffusers casts some buffers as it loads."""
    return [(t.shape, t.dtype) for t in planned] == [(t.shape, t.dtype) for t in loaded]
