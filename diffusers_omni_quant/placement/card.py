"""One GPU: its memory, the stream that copies weights to it, and pinning."""

from __future__ import annotations

import contextlib
import functools
import threading
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from ..common import cuda_graphs
from ..common.errors import InputError
from ..common.private import private
from . import system


def best_device() -> torch.device:
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


class Card:
    """Weights are allocated and copied on a stream of their own, so they share no cached segment with activations."""

    _pinned, _pinning = 0, threading.RLock()  # The system's allowance is for all cards together.

    def __init__(self, index: int) -> None:
        properties = torch.cuda.get_device_properties(index)
        self.device, self.total = torch.device("cuda", index), properties.total_memory
        self.is_unified = bool(properties.is_integrated)
        """Its memory is the CPU's."""

    @functools.cached_property
    def _copy_stream(self) -> Any:
        return torch.cuda.Stream(self.device)

    @property
    def _compute_stream(self) -> Any:
        return torch.cuda.current_stream(self.device)

    def allocated(self) -> int:
        # `memory_allocated` would flatten and sort all the statistics, and each call of a model asks.
        statistics = torch.cuda.memory_stats_as_nested_dict(self.device)
        tensors = statistics["allocated_bytes"]["all"]["current"] if statistics else 0
        return tensors + cuda_graphs.held_bytes(self.device)

    def fragmented(self) -> int:
        """What torch holds and does not use. After `release_cache`, it lies between tensors that are in use."""
        return torch.cuda.memory_reserved(self.device) - self.allocated()

    def capacity(self) -> int:
        """The most that torch could have allocated, given other processes and any cap on this one."""
        if self.is_unified:  # CUDA counts the page cache as used.
            free = system.spare_memory()
        else:
            free = torch.cuda.mem_get_info(self.device)[0] - system.driver_margin()
        cap = int(torch.cuda.get_per_process_memory_fraction(self.device) * self.total)
        return min(free + torch.cuda.memory_reserved(self.device), cap)

    @contextlib.contextmanager
    def capped(self, size: int) -> Iterator[None]:
        """Past `size` an allocation fails, also where the card has more or the driver would page."""
        before = torch.cuda.get_per_process_memory_fraction(self.device)
        try:
            torch.cuda.set_per_process_memory_fraction(min(before, max(size, 0) / self.total), self.device)
            yield
        finally:
            torch.cuda.set_per_process_memory_fraction(before, self.device)

    def is_at(self, device: torch.device) -> bool:
        return device.type == self.device.type and device.index in (None, self.device.index)

    def holds(self, tensor: torch.Tensor) -> bool:
        return tensor.device == self.device

    def empty_like(self, tensor: torch.Tensor) -> torch.Tensor:
        made = self._allocate(tensor)
        # Freeing waits only for the stream that allocated, and queued kernels may still read a weight.
        self._keep_for_compute(made)
        return made

    def into_gaps(self, tensor: torch.Tensor) -> torch.Tensor:
        """A copy on the caller's stream. Only that stream can use the gaps in its segments."""
        return tensor.to(self.device)

    def upload(self, pairs: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> Any:
        """Copy each source to its target, after the work that is queued so far, which may still read the targets."""
        self._copy_stream.wait_stream(self._compute_stream)
        self._copy(pairs)
        return self._copy_stream.record_event()

    def wait(self, upload: Any) -> None:
        self._compute_stream.wait_event(upload)

    def synchronize(self) -> None:
        self._compute_stream.synchronize()

    def release_cache(self) -> None:
        cuda_graphs.release(self.device)
        torch.cuda.empty_cache()

    def release_workspaces(self) -> None:
        """cuBLAS's, which it takes from any gap on first use, and takes again when it needs them."""
        if clear := private(torch._C, "_cuda_clearCublasWorkspaces", "freeing a loader's allocation"):
            clear()

    def pin(self, memory: torch.Tensor) -> bool:
        """`pin_memory` would round each allocation up to a power of two."""
        if self.is_unified:
            return False
        if self._count_pinned(memory.nbytes) <= system.pin_limit() and self._register(memory):
            return True
        self._count_pinned(-memory.nbytes)
        warnings.warn("The system would not pin all the streamed weights, so their copies are slower.", stacklevel=2)
        return False

    def unpin(self, memory: torch.Tensor) -> None:
        self._copy_stream.synchronize()
        self._unregister(memory)
        self._count_pinned(-memory.nbytes)

    def _count_pinned(self, change: int) -> int:
        with Card._pinning:
            Card._pinned += change
            return Card._pinned

    def _allocate(self, like: torch.Tensor) -> torch.Tensor:
        with torch.cuda.stream(self._copy_stream):
            return torch.empty_like(like, device=self.device)

    def _keep_for_compute(self, tensor: torch.Tensor) -> None:
        tensor.record_stream(self._compute_stream)

    def _copy(self, pairs: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> None:
        with torch.cuda.stream(self._copy_stream):
            for target, source in pairs:
                target.copy_(source, non_blocking=True)

    def _register(self, memory: torch.Tensor) -> bool:
        with torch.cuda.device(self.device):
            if int(torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), memory.nbytes, 0)) == 0:
                return True
            # The next kernel's launch reports the failure, and so clears it. A mere fill may launch none.
            with contextlib.suppress(RuntimeError):
                torch.empty(1, device=self.device).neg_()
        return False

    def _unregister(self, memory: torch.Tensor) -> None:
        torch.cuda.cudart().cudaHostUnregister(memory.data_ptr())


_card_at = functools.cache(Card)


def find_card(index: int | None) -> Card | None:
    if not torch.cuda.is_available():
        return None
    if index is not None and index >= torch.cuda.device_count():
        raise InputError(f"max_memory names GPU {index}, and this machine has {torch.cuda.device_count()}.")
    return _card_at(torch.cuda.current_device() if index is None else index)
