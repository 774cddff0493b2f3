"""A card that is as small as the test models. It is the GPU where there is one, and else a simulation on the CPU."""

import contextlib
import threading
import weakref
from collections import deque
from unittest import mock

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from diffusers_omni_quant.placement import activations, footprint
from diffusers_omni_quant.placement.card import Card
from diffusers_omni_quant.placement.copies import aligned


def _storage(tensor):
    return StorageWeakRef(tensor.untyped_storage())


class CountingCard(Card):
    """Counts only what placement allocates. A test adds the activations that it pretends to need with `demand`."""

    def __init__(self):
        if torch.cuda.is_available():
            super().__init__(0)
        self.total = self.free = 2**34
        self.is_unified, self.cap, self.peak, self.uploaded, self.pinned = False, None, 0, 0, set()
        self._storages, self._lock = {}, threading.RLock()
        self._segment = {}

    def allocated(self):
        return sum(self._storages.values())

    def join_allocations(self):
        """As if all that is allocated had been cut from one segment, which is freed only as a whole."""
        self._segment = dict(self._storages)

    def fragmented(self):
        freed = [size for ref, size in self._segment.items() if ref.expired()]
        return sum(freed) if len(freed) < len(self._segment) else 0

    def capacity(self):
        return self.free

    @contextlib.contextmanager
    def capped(self, size):
        before, self.cap = self.cap, size
        try:
            yield
        finally:
            self.cap = before

    def demand(self, size):
        allocated = self.allocated()
        if allocated + size > min(self.free, self.free if self.cap is None else self.cap):
            raise torch.OutOfMemoryError("simulated")
        self.peak = max(self.peak, allocated)

    def empty_like(self, tensor):
        return self._counted(super().empty_like(tensor))

    def into_gaps(self, tensor):
        return self._counted(tensor.to(self.device, copy=True))

    def _counted(self, made):
        self._storages[reference := _storage(made)] = aligned(made.nbytes)
        weakref.finalize(made.untyped_storage(), self._storages.pop, reference, None)
        self.demand(0)
        return made

    def upload(self, pairs):
        pairs = list(pairs)
        with self._lock:
            self.uploaded += sum(target.nbytes for target, _ in pairs)
            return super().upload(pairs)

    def pin(self, memory):
        if is_pinned := super().pin(memory):
            self.pinned.add(memory.data_ptr())
        return is_pinned

    def unpin(self, memory):
        self.pinned.discard(memory.data_ptr())
        super().unpin(memory)


class _Streams:
    """Stands for both streams. Each lags as far behind as CUDA would let it.

    A copy spoils its target at once, and arrives only when it is waited for, so a race changes the output.
    Compute does run at once, but counts as still reading what it has waited for, until something waits for it in turn.
    """

    def __init__(self):
        self.copies, self.being_read, self.kept, self._lock = deque(), [], set(), threading.RLock()

    def copy(self, pairs):
        with self._lock:
            queued = [(_storage(target), _span(target), _address(target), source) for target, source in pairs]
            for storage, (start, end), _, _ in queued:
                is_read = any(each == storage and a < end and start < b for each, (a, b) in self.being_read)
                assert not is_read, "a copy overwrites weights that queued kernels still read"
            for target, _ in pairs:
                target.fill_(1)
            self.copies.append((queued, [(storage, span) for storage, span, _, _ in queued]))

    def record_event(self):
        return self.copies[-1]

    def wait_event(self, event):
        with self._lock:
            while any(each is event for each in self.copies):
                queued, _ = self.copies.popleft()
                for reference, _, (dtype, *place), source in queued:
                    if (storage := torch.UntypedStorage._new_with_weak_ptr(reference.cdata)) is not None:
                        torch.empty(0, dtype=dtype).set_(storage, *place).copy_(source)
                queued.clear()
            self.being_read += event[1]

    def wait_stream(self, compute):
        with self._lock:
            self.being_read = []

    def check_frees(self):
        with self._lock:
            is_early = any(storage.expired() and storage not in self.kept for storage, _ in self.being_read)
        assert not is_early, "weights are freed that queued kernels still read"

    def synchronize(self):
        """Finishing nothing is the harder case, and lets no test rest on a pause that happens to come."""


class SimulatedCard(CountingCard):
    device = torch.device("cpu")

    def __init__(self):
        super().__init__()
        self._copy_stream = _Streams()

    @property
    def _compute_stream(self):
        return self._copy_stream

    def holds(self, tensor):
        return type(tensor) in (torch.Tensor, torch.nn.Parameter) and _storage(tensor) in self._storages

    def release_cache(self):
        self._copy_stream.check_frees()

    release_workspaces = release_cache

    def _allocate(self, like):
        self._copy_stream.check_frees()
        return torch.empty_like(like, device="cpu")

    def _keep_for_compute(self, tensor):
        self._copy_stream.kept.add(_storage(tensor))

    def _copy(self, pairs):
        self._copy_stream.copy(pairs)

    def _register(self, memory):
        return True

    def _unregister(self, memory):
        pass


def _span(tensor):
    start = tensor.storage_offset() * tensor.element_size()
    return start, start + tensor.nbytes


def _address(tensor):
    return tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride()


@contextlib.contextmanager
def simulated_gpu():
    """Meanwhile placement runs on the card that this gives, and takes a typical call to be as small as a test's."""
    card = CountingCard() if torch.cuda.is_available() else SimulatedCard()
    with (
        mock.patch("diffusers_omni_quant.placement.card.find_card", lambda index: card),
        mock.patch.object(footprint, "LARGE_LAYER", 2**16),
        mock.patch.multiple(activations, PICTURE_TOKENS=16, VIDEO_TOKENS=16, PROMPT_TOKENS=16, PIXELS=256),
    ):
        yield card
