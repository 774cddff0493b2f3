"""A model that has joined a GPU's scheduler."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from ..layers.backlink import Backlink
from .activations import Estimate
from .footprint import Footprint, divide, part_of
from .parts import REST, TRAINED, Held, Part
from .roles import role_of
from .system import Mappings
from .turn import Order, Pass

if TYPE_CHECKING:
    from .joining import Placement
    from .scheduler import Scheduler

ATTRIBUTE = "_omni_quant_placement"
TRAINING_COPIES = 4  # A weight, its gradient, and the two moments of Adam.


def is_plain(tensor: torch.Tensor) -> bool:
    """Another library's tensor subclasses are more than their `data`."""
    return type(tensor) in (nn.Parameter, torch.Tensor)


def _tensor_ids(model: nn.Module) -> list[int]:
    """It runs before each call of a streamed model, and `parameters()` takes several times as long."""
    modules, ids = [model], []
    for module in modules:
        modules += [child for child in module._modules.values() if child is not None]
        ids.append(id(module))
        ids += map(id, module._parameters.values())
        ids += map(id, module._buffers.values())
    return ids


@dataclass(eq=False)
class Graph:
    """Lives as long as the autograd graph of one call."""

    is_streamed: bool
    """It finds blocks wherever they are. Any other graph has their addresses."""
    is_wanted: bool


class Member:
    """The model refers to it, and it refers to the model weakly. A copy or a pickle of the model holds None."""

    def __init__(self, name: str, model: nn.Module, scheduler: Scheduler) -> None:
        self._model, self.role, self.scheduler = weakref.ref(model), role_of(name, model), scheduler
        self.name = name
        self.placements: list[Placement] = []
        """Those that it is in, the latest last."""
        self.parts: dict[str, Part] = {}
        self.tensor_ids: set[int] = set()
        self.estimate = Estimate(model, self.role)
        self.graphs: weakref.WeakSet[Graph] = weakref.WeakSet()
        self.trained: set[int] = set()
        """The ids of the tensors in the part `TRAINED`."""
        self.trainers: weakref.WeakSet[object] = weakref.WeakSet()
        self.orders: dict[Pass, Order] = {kind: {} for kind in Pass}
        self.backward_reserve = 0
        self.checkpoints_blocks = False
        self.reserves: dict[tuple[Any, ...], int] = {}
        """For the kinds of calls whose estimate fell short."""
        self.streamed: int | None = None
        """The bytes that were streamed in its last turn."""
        self.note = ""
        self.is_guest = False
        """The user has moved it to the GPU, and it stays only so that the others make room for its calls."""
        self.hooked: list[Backlink] = []
        """The modules that have hooks. It is emptied when the model changes."""
        self._structure: list[int] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()

    @property
    def model(self) -> Any:
        """None once it has been deleted, while one of its modules lives on."""
        return self._model()

    @property
    def footprint(self) -> Footprint:
        return Footprint(self.role, tuple(self.parts.values()), self.estimate.of(self.estimate.typical), self.staying)

    @property
    def staying(self) -> frozenset[Part]:
        """The parts that are trained, and those that a backward pass to come cannot fetch again."""
        if any(not graph.is_streamed for graph in self.graphs):
            return frozenset(self.resident_parts)
        paths = (TRAINED, REST) if self.graphs else (TRAINED,)
        return frozenset(self.parts[path] for path in paths if path in self.parts)

    @property
    def training_bytes(self) -> int:
        """What gradients and an optimizer's state are expected to take."""
        return (TRAINING_COPIES - 1) * self.parts[TRAINED].size if TRAINED in self.parts else 0

    @property
    def largest_block(self) -> int:
        return max((part.size for part in self.parts.values() if part.is_block), default=0)

    @property
    def streamable_bytes(self) -> int:
        """What streaming can save: all that may leave the GPU, less the largest part, which passes through it."""
        staying = self.staying
        sizes = [part.size for part in self.parts.values() if part.path != REST and part not in staying]
        return sum(sizes) - max(sizes, default=0)

    @property
    def resident_parts(self) -> list[Part]:
        return [part for part in self.parts.values() if part.is_resident]

    @property
    def is_resident(self) -> bool:
        return bool(self.parts) and all(part.is_resident for part in self.parts.values())

    def adopt(self, path: str, held: Held, mappings: Mappings) -> Part:
        """The part with these tensors: the one that there is, if nothing has replaced them."""
        known = self.parts.get(path)
        is_same = known is not None and [id(tensor) for _, tensor in held] == list(map(id, known.tensors))
        if known is not None and is_same and not known.was_replaced():
            return known
        if known is not None:
            known.await_arrival(self.scheduler.card)
        part = self.parts[path] = part_of(self.model, path, held)
        part.find_files(mappings)
        part.take_charge(self.scheduler.card)
        return part

    def refresh(self) -> bool:
        """Catch up with whatever has been done to the model, and tell whether anything has."""
        if (model := self.model) is None:
            return False
        structure, parts = _tensor_ids(model), self.parts.values()
        if structure == self._structure and not any(part.was_replaced() for part in parts):
            return any([part.notice_writes() and not part.is_resident for part in parts])  # noqa: C419
        # A tensor on the meta device, or of a subclass, has been taken over by another library.
        divided = {
            path: [(owner, tensor) for owner, tensor in held if is_plain(tensor) and not tensor.is_meta]
            for path, held in divide(model, self.role, self.trained).items()
        }
        mappings = Mappings()
        self.parts = {path: self.adopt(path, held, mappings) for path, held in divided.items() if held or path == REST}
        self.tensor_ids = {id(tensor) for part in self.parts.values() for tensor in part.tensors}
        self.trained &= self.tensor_ids
        self.estimate, self.hooked, self._structure = Estimate(model, self.role), [], structure
        return True

    def mark_trained(self, tensors: Iterable[torch.Tensor]) -> None:
        self.trained, self._structure = self.trained | set(map(id, tensors)), []
        self.refresh()

    def forget_finished_training(self) -> None:
        tensors = self.parts[TRAINED].tensors if TRAINED in self.parts else ()
        if tensors and not self.trainers and all(tensor.grad is None for tensor in tensors):
            self.trained, self._structure = set(), []

    def let_go(self) -> None:
        """Until the next `refresh`, nothing here keeps a weight or a copy of it alive."""
        self.parts, self._structure = {}, []

    def check_files(self) -> None:
        """Raises if a file has changed that its tensors point into."""
        for part in self.parts.values():
            if part.copy is not None and not part.is_resident:
                part.copy.check()


def member_of(model: Any) -> Member | None:
    return vars(model).get(ATTRIBUTE)


def is_placed(model: Any) -> bool:
    return member_of(model) is not None


def check_files(model: Any) -> None:
    if (member := member_of(model)) is not None:
        member.check_files()


def bytes_on_gpu(members: Iterable[Member]) -> int:
    return sum(part.size for member in members for part in member.parts.values() if part.is_resident)
