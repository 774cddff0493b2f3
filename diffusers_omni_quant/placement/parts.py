"""Weights that move as one. Wherever their tensors point holds the truth, and any second copy follows it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from ..common.cpu_memory import to_host
from ..common.interrupts import uninterrupted
from ..layers import PackedWeight
from ..weights.sources.file import Extent
from .card import Card
from .copies import Copy, InFile, offsets_of
from .system import Mappings

Held = Sequence[tuple[nn.Module, torch.Tensor]]  # Tensors with their owners.

REST = ""  # The path of the part that holds whatever is in no other.
TRAINED = "<trained>"  # That of the weights that an optimizer updates, wherever in the model they are.
_SMALL = 2**17  # Bytes. Such tensors are summed together, since a switch of pipelines waits for the launches.


def _version_or_none(tensor: torch.Tensor) -> int | None:
    try:
        return tensor._version
    except RuntimeError:  # It was made in inference mode.
        return None


def version_of(tensor: torch.Tensor) -> int:
    return _version_or_none(tensor) or 0


def _as_inference(value: torch.Tensor) -> torch.Tensor:
    """The same memory. A tensor made in inference mode has no version counter, so it must stay of that kind."""
    with torch.inference_mode():
        return value.new_empty(0).set_(value.untyped_storage(), value.storage_offset(), value.shape, value.stride())


def _words(tensor: torch.Tensor) -> torch.Tensor:
    """The bytes of a dense tensor, as int64."""
    data = tensor.data.as_strided((tensor.numel(),), (1,))
    if odd := -tensor.nbytes % 8:
        data = nn.functional.pad(data.view(torch.uint8), (0, odd))
    return data.view(torch.int64)


def _checksum(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """A write through `data`, which is how adapters get merged, leaves no other trace."""
    large = [_words(tensor).sum() for tensor in tensors if tensor.nbytes > _SMALL]
    small = [_words(tensor) for tensor in tensors if 0 < tensor.nbytes <= _SMALL]
    sums = [*large, torch.cat(small).sum()] if small else large
    return torch.stack(sums) if sums else torch.zeros(0)


class Part:
    """Its tensors' `data` is on the GPU while it is resident or in use, and else in its copy, once it has one."""

    def __init__(self, path: str, held: Held, is_block: bool = False) -> None:
        self.path, self.is_block, self.tensors = path, is_block, [tensor for _, tensor in held]
        self.extents: list[Extent | None] = [
            owner.origin if isinstance(owner, PackedWeight) and tensor is owner.qweight else None
            for owner, tensor in held
        ]
        self.offsets = offsets_of(self.tensors)
        self.size = self.offsets[-1]
        self.in_file = 0
        """How many of its bytes a file holds as they are."""
        self.mapped_files: set[str] = set()
        self.copy: Copy | None = None
        self.is_resident = False
        self.is_adopted = False
        """It was found on the GPU, and so may lie in someone else's larger allocation."""
        self._arrival: Any = None
        self._checksum: torch.Tensor | None = None
        """Of the resident tensors when they equalled the copy."""
        self._places: list[tuple[Any, ...]] = []
        self._versions: list[int] = []
        self._are_inference = [_version_or_none(tensor) is None for tensor in self.tensors]

    def find_files(self, mappings: Mappings) -> None:
        self.in_file, self.mapped_files, opened = 0, set(), {}
        for tensor, extent in zip(self.copy.tensors if self.copy else self.tensors, self.extents, strict=True):
            if extent is not None and extent.path not in opened:
                opened[extent.path] = extent.open()
            # A file that is yet to be downloaded cannot be opened.
            if extent is not None and (tensor.is_meta or opened[extent.path]):
                self.in_file += tensor.nbytes
            elif tensor.is_cpu and tensor.numel() and (file := mappings.file_at(tensor.data_ptr())):
                self.in_file += tensor.nbytes
                self.mapped_files.add(file)

    def take_charge(self, card: Card) -> None:
        """Start to follow the tensors, from where they are now."""
        self.is_resident = self.is_adopted = all(map(card.holds, self.tensors))
        self._note_state()

    def _current_places(self) -> list[tuple[Any, ...]]:
        return [(tensor.data_ptr(), tensor.dtype, tensor.shape) for tensor in self.tensors]

    def _note_state(self) -> None:
        self._places, self._versions = self._current_places(), list(map(version_of, self.tensors))

    def was_replaced(self) -> bool:
        """Whether someone else has pointed a tensor elsewhere, as a cast does."""
        return self._places != self._current_places()

    def notice_writes(self) -> bool:
        """Whether torch has counted a write since this was last asked."""
        before, self._versions = self._versions, list(map(version_of, self.tensors))
        if before != self._versions:
            self._checksum = None
        return before != self._versions

    def _point_at(self, values: Sequence[torch.Tensor]) -> None:
        for tensor, value, is_inference in zip(self.tensors, values, self._are_inference, strict=True):
            tensor.data = _as_inference(value) if is_inference else value
        self._note_state()

    def upload(self, card: Card, pairs: list[tuple[torch.Tensor, torch.Tensor]]) -> Any:
        if self.copy is None:
            return card.upload(pairs)
        self.copy.check()
        arrival = card.upload(pairs)
        self.copy.after_use()
        return arrival

    def arrive(self, card: Card) -> None:
        """Start to become resident."""
        sources = [tensor.data for tensor in self.tensors] if self.copy is None else self.copy.tensors
        stay = [self.copy is None and card.holds(source) for source in sources]
        targets = [source if stays else card.empty_like(source) for source, stays in zip(sources, stay, strict=True)]
        pairs = [(target, source) for target, source in zip(targets, sources, strict=True) if target is not source]
        self._arrival, self._checksum, self.is_adopted = self.upload(card, pairs), None, any(stay)
        self._point_at(targets)
        self.is_resident = True

    def await_arrival(self, card: Card) -> None:
        if self._arrival is None:
            return
        card.wait(self._arrival)
        self._arrival = None
        if card.is_unified:  # A copy would take the same memory twice.
            self.copy = None
        if self.is_resident and self.copy is not None:
            self._checksum = _checksum(self.tensors)

    def move_to(self, copy: Copy) -> None:
        """Leave the GPU, or another copy, for this one. What has been written to the tensors goes along."""
        self.notice_writes()
        if copy is not self.copy or self._checksum is None or not torch.equal(self._checksum, _checksum(self.tensors)):
            copy.fill(self.tensors)
        with uninterrupted():
            self.copy, self.is_resident, self._checksum = copy, False, None
            self._point_at(copy.tensors)

    def borrow(self, views: Sequence[torch.Tensor]) -> None:
        """Use the ring's memory for one call."""
        self._point_at(views)

    def give_back(self, was_written: bool) -> None:
        assert self.copy is not None
        try:
            if was_written:
                with torch.inference_mode(False):
                    self.copy.fill(self.tensors)
        finally:
            self._point_at(self.copy.tensors)

    def read_into_memory(self) -> None:
        """Once it is not placed any more, nothing would notice that its file changes, or that it is written to."""
        with torch.inference_mode(False):
            if isinstance(self.copy, InFile) and not self.is_resident:
                self._point_at([tensor.data.clone() for tensor in self.tensors])
                self.copy = None

    def lift(self) -> None:
        """The first half of repacking a resident part: through CPU memory, which frees its allocation."""
        self.is_resident = self.is_adopted = False
        self._point_at([to_host(tensor.data) for tensor in self.tensors])

    def set_down(self, card: Card) -> None:
        self._point_at([card.into_gaps(tensor.data) for tensor in self.tensors])
        self.is_resident = True
