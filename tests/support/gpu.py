"""A card that is as small as the test models. It is the GPU where there is one, and else a simulation on the CPU."""

import contextlib
import threading
from collections import deque
from unittest import mock

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from diffusers_omni_quant.placement import activations, layout
from diffusers_omni_quant.placement.card import Card


class CountingCard(Card):
    """Counts only what placement allocates. A test adds the activations that it pretends to need with `demand`."""

    def __init__(self):
        if torch.cuda.is_available():
            super().__init__(0)
        self.free, self.cap, self.peak, self.uploaded, self.pinned = 2**34, None, 0, 0, set()
        self._storages, self._lock = {}, threading.RLock()
        self._segment = {}

    def allocated(self):
        with self._lock:
            self._storages = {ref: size for ref, size in self._storages.items() if not ref.expired()}
            return sum(self._storages.values())

    def join_allocations(self):
        """As if all that is allocated had been cut from one segment, which is freed only as a whole."""
        self.allocated()
        self._segment = dict(self._storages)

    def stranded(self):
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
        self.peak = max(self.peak, self.allocated())
        if self.cap is not None and self.allocated() + size > self.cap:
            raise torch.OutOfMemoryError("simulated")

    def empty_like(self, tensor):
        return self._counted(self._allocate(tensor))

    def into_gaps(self, tensor):
        return self._counted(tensor.to(self.device, copy=True))

    def _counted(self, made):
        with self._lock:
            self._storages[StorageWeakRef(made.untyped_storage())] = made.nbytes
        self.demand(0)
        return made

    def upload(self, pairs):
        pairs = list(pairs)
        self.uploaded += sum(target.nbytes for target, _ in pairs)
        return self._upload(pairs)

    def pin(self, memory):
        self.pinned.add(memory.data_ptr())
        return super().pin(memory) if torch.cuda.is_available() else True

    def unpin(self, memory):
        self.pinned.discard(memory.data_ptr())
        if torch.cuda.is_available():
            super().unpin(memory)

    _allocate, _upload = Card.empty_like, Card.upload


class SimulatedCard(CountingCard):
    """An upload spoils its target at once and arrives only when it is waited for, so any race changes the output."""

    device = torch.device("cpu")

    def __init__(self):
        super().__init__()
        self._queue = deque()

    def holds(self, tensor):
        return StorageWeakRef(tensor.untyped_storage()) in self._storages

    def _allocate(self, tensor):
        return torch.empty_like(tensor, device="cpu")

    def _upload(self, pairs):
        with self._lock:
            for target, _ in pairs:
                target.fill_(1)
            self._queue.append([(StorageWeakRef(t.untyped_storage()), _address(t), s) for t, s in pairs])
            return self._queue[-1]

    def wait(self, upload):
        with self._lock:
            while any(each is upload for each in self._queue):
                for reference, (dtype, *place), source in (copies := self._queue.popleft()):
                    if (storage := torch.UntypedStorage._new_with_weak_ptr(reference.cdata)) is not None:
                        torch.empty(0, dtype=dtype).set_(storage, *place).copy_(source)
                copies.clear()

    def release_cache(self):
        pass

    release_workspaces = release_cache


def _address(tensor):
    return tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride()


@contextlib.contextmanager
def simulated_gpu():
    """Meanwhile placement runs on the card that this gives, and takes a typical call to be as small as a test's."""
    card = CountingCard() if torch.cuda.is_available() else SimulatedCard()
    with (
        mock.patch("diffusers_omni_quant.placement.card.find_card", lambda index: card),
        mock.patch.object(layout, "LARGE_LAYER", 2**16),
        mock.patch.multiple(activations, PICTURE_TOKENS=16, VIDEO_TOKENS=16, PROMPT_TOKENS=16, PIXELS=256),
    ):
        yield card
