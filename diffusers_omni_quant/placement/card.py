"""The GPU that a pipeline is placed on, and the limits on its memory and the host's."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import psutil
import torch

from ..common.errors import InputError
from ..common.private import private
from ..common.sizes import parse_size

MaxMemory = Mapping[int | str, int | str]

_DRIVER_MARGIN = 384 * 2**20  # Kernels and libraries take memory that torch does not count.
_PROCESS_MARGIN = 2 * 2**30


def best_device() -> torch.device:
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


class Card:
    """Weights are allocated and copied on a stream of their own, so they share no cached segment with activations."""

    def __init__(self, index: int) -> None:
        self.device = torch.device("cuda", index)
        self._total = torch.cuda.get_device_properties(index).total_memory

    @functools.cached_property
    def _stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self.device)

    def allocated(self) -> int:
        return torch.cuda.memory_allocated(self.device)

    def stranded(self) -> int:
        """What torch holds and does not use. After `release_cache`, it lies between tensors that are in use."""
        return torch.cuda.memory_reserved(self.device) - self.allocated()

    def capacity(self) -> int:
        """The most that torch could have allocated, given other processes and any cap on this one."""
        free = torch.cuda.mem_get_info(self.device)[0] + torch.cuda.memory_reserved(self.device) - _DRIVER_MARGIN
        return min(free, int(torch.cuda.get_per_process_memory_fraction(self.device) * self._total))

    @contextlib.contextmanager
    def capped(self, size: int) -> Iterator[None]:
        """Past `size` an allocation fails, also where the card has more or the driver would page to the host."""
        before = torch.cuda.get_per_process_memory_fraction(self.device)
        torch.cuda.set_per_process_memory_fraction(min(before, size / self._total), self.device)
        try:
            yield
        finally:
            torch.cuda.set_per_process_memory_fraction(before, self.device)

    def holds(self, tensor: torch.Tensor) -> bool:
        return tensor.device == self.device

    def empty_like(self, tensor: torch.Tensor) -> torch.Tensor:
        with torch.cuda.stream(self._stream):
            return torch.empty_like(tensor, device=self.device)

    def into_gaps(self, tensor: torch.Tensor) -> torch.Tensor:
        """A copy on the caller's stream. Only that stream can use the gaps in its segments."""
        return tensor.to(self.device)

    def upload(self, pairs: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> Any:
        """Copy each source to its target, after the work that is queued so far, which may still read the targets."""
        self._stream.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(self._stream):
            for target, source in pairs:
                target.copy_(source, non_blocking=True)
            return self._stream.record_event()

    def wait(self, upload: Any) -> None:
        torch.cuda.current_stream(self.device).wait_event(upload)

    def release_cache(self) -> None:
        torch.cuda.empty_cache()

    def release_workspaces(self) -> None:
        """cuBLAS's, which it takes from any gap on first use, and takes again when it needs them."""
        if clear := private(torch._C, "_cuda_clearCublasWorkspaces", "freeing a loader's allocation"):
            clear()

    def pin(self, memory: torch.Tensor) -> bool:
        """`pin_memory` would round each allocation up to a power of two."""
        with torch.cuda.device(self.device):
            if int(torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), memory.nbytes, 0)) == 0:
                return True
            with contextlib.suppress(RuntimeError):  # The next launch reports the failure, and so clears it.
                torch.zeros(1, device=self.device)
        warnings.warn("The system would not pin all the streamed weights, so their copies are slower.", stacklevel=2)
        return False

    def unpin(self, memory: torch.Tensor) -> None:
        self._stream.synchronize()
        torch.cuda.cudart().cudaHostUnregister(memory.data_ptr())


def find_card(index: int | None) -> Card | None:
    if not torch.cuda.is_available():
        return None
    if index is not None and index >= torch.cuda.device_count():
        raise InputError(f"max_memory names GPU {index}, and this machine has {torch.cuda.device_count()}.")
    return Card(torch.cuda.current_device() if index is None else index)


@dataclass(frozen=True)
class Limits:
    card: Card | None
    gpu: int
    """For the pipeline's weights and activations."""
    host: int
    """For its weights."""
    others: int = 0
    """What the rest of the program had on the GPU when the limits were taken."""


def parse_limits(max_memory: MaxMemory | None) -> tuple[dict[int, int], int | None]:
    """The limits by GPU, and the host's."""
    if not isinstance(max_memory, Mapping | None):
        raise InputError(f"max_memory is a dict such as {{0: '8GiB', 'cpu': '24GiB'}}, not {max_memory!r}.")
    gpus, host = {}, None
    for key, size in (max_memory or {}).items():
        if key == "cpu":
            host = parse_size(size)
        elif str(key).removeprefix("cuda:").isdecimal():
            gpus[int(str(key).removeprefix("cuda:"))] = parse_size(size)
        elif key not in ("disk", "mps"):
            raise InputError(f"max_memory takes a GPU's number or 'cpu' as a key, not {key!r}.")
    return gpus, host


def take_limits(max_memory: MaxMemory | None, held: Iterable[torch.Tensor] = ()) -> Limits:
    """What is given, or else what is free. The pipeline's own tensors, `held`, count as free. It uses one GPU."""
    (gpus, host), held = parse_limits(max_memory), list(held)
    if host is None:
        # Weights that are mapped from a file count as available already.
        process = psutil.Process().memory_info()
        in_memory = min(sum(t.nbytes for t in held if t.is_cpu), process.rss - getattr(process, "shared", 0))
        host = max(psutil.virtual_memory().available - _PROCESS_MARGIN, 0) + in_memory
    index = max(gpus, key=gpus.__getitem__, default=None)
    if (card := find_card(index)) is None:
        return Limits(None, 0, host)
    others = max(card.allocated() - sum(tensor.nbytes for tensor in held if card.holds(tensor)), 0)
    free = card.capacity() - others
    return Limits(card, free if index is None else min(free, gpus[index]), host, others)
