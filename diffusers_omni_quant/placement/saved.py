"""What autograd saves in a streamed model. It would keep a weight's address, and the ring reuses that."""

from __future__ import annotations

import bisect
import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from ..common.private import private
from .members import Member, is_plain
from .parts import Part, version_of

_hooks_in_force = private("torch._C._autograd", "_top_saved_tensors_default_hooks", "gradients in streamed models")
IS_SUPPORTED = _hooks_in_force is not None


class _View(NamedTuple):
    """Of a weight, wherever that is."""

    weight: torch.Tensor
    weight_dtype: torch.dtype
    offset: int
    """In bytes."""
    dtype: torch.dtype
    shape: torch.Size
    strides: tuple[int, ...]

    def tensor(self) -> torch.Tensor:
        data = self.weight.data
        start = (int(data.storage_offset()) * data.itemsize + self.offset) // self.dtype.itemsize
        return data.new_empty(0, dtype=self.dtype).set_(data.untyped_storage(), start, self.shape, self.strides)


class _Saved(NamedTuple):
    packed: Any
    """By the hooks that were in force, which are those of gradient checkpointing if it is on."""
    source: _View | torch.Tensor | None
    """None leaves it to those hooks."""
    version: int


class _Saver:
    def __init__(self, member: Member, part: Part) -> None:
        self._member, self._path = member, part.path
        self._weights = sorted((each for each in part.tensors if each.numel()), key=torch.Tensor.data_ptr)
        self._starts = [each.data_ptr() for each in self._weights]
        self._outer = _hooks_in_force(False)

    def _view_of(self, tensor: torch.Tensor) -> _View | None:
        if not (is_plain(tensor) and tensor.layout is torch.strided and self._weights):
            return None
        index = bisect.bisect(self._starts, address := tensor.data_ptr()) - 1
        weight, offset = self._weights[index], address - self._starts[index]
        if index < 0 or offset >= weight.nbytes or tensor.device != weight.device:
            return None
        return _View(weight, weight.dtype, offset, tensor.dtype, tensor.shape, tensor.stride())

    def pack(self, tensor: torch.Tensor) -> _Saved:
        """A checkpoint gets weights too, since it counts them again when it runs the block anew."""
        packed = self._outer[0](tensor) if self._outer else None
        if (view := self._view_of(tensor)) is not None:
            return _Saved(packed, view, version_of(view.weight))
        return _Saved(packed, None if self._outer else tensor.detach(), version_of(tensor))

    def unpack(self, saved: _Saved) -> torch.Tensor:
        # A checkpoint comes first, since it may run other parts too. One inside this part finds its weights in place.
        unpacked = self._outer[1](saved.packed) if self._outer else None
        member, source = self._member, saved.source
        with member.scheduler.backward_turn(member) as turn:
            turn.hold((id(member), self._path))
            if source is None:
                return unpacked  # type: ignore[return-value]
            # Hooks turn torch's own check off.
            if not isinstance(source, _View):
                if version_of(source) == saved.version:
                    return source
            elif (version_of(source.weight), source.weight.dtype) == (saved.version, source.weight_dtype):
                return source.tensor()
        raise RuntimeError(f"A tensor that {self._path} of {member.name} saved for the backward pass has been changed.")


@contextlib.contextmanager
def weights_by_reference(member: Member, part: Part) -> Iterator[None]:
    """For a call of a part that is on the GPU. The backward pass brings it back before it reads what was saved."""
    saver = _Saver(member, part)
    with torch.autograd.graph.saved_tensors_hooks(saver.pack, saver.unpack):
        yield
