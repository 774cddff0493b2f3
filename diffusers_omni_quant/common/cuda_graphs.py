"""CUDA graphs that keep nothing between replays, and so can all share one bounded pool of memory.

A replay copies its inputs into the pool, runs, and copies its outputs out. The pool is therefore as large as the
largest call, however many graphs there are.
"""

from __future__ import annotations

import contextlib
import gc
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from .private import private

_SHARE = 32  # The pool takes at most one part in this many of the memory that the process may use.
_SPARE = 4  # A capture needs this many times that to be free, so that it costs no later call its room.
_GROWTH = 16  # About what a block needs for each byte of its inputs.
_FEATURE = "CUDA graphs"

_lock = threading.RLock()
_pools: weakref.WeakValueDictionary[torch.cuda.Stream, _Pool] = weakref.WeakValueDictionary()
_refused: list[torch.cuda.CUDAGraph] = []  # torch's allocators may still point at them.


class RefusedError(RuntimeError):
    """CUDA ended the capture, as when the function waits for a result. This drops all graphs, so do not try again."""


class _Pool:
    """For the graphs that are replayed on one stream, and so never at the same time. It lives as long as they do."""

    def __init__(self, device: torch.device) -> None:
        self.handle, self.stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)
        self.graphs: weakref.WeakSet[Graph] = weakref.WeakSet()
        self.first: torch.cuda.CUDAGraph | None = None  # torch cannot reuse a pool that has had no graph for a moment.
        self.bytes = 0


def held_bytes(device: torch.device) -> int:
    """torch counts this memory as reserved, and not as allocated."""
    return sum(pool.bytes for stream, pool in _pools.items() if stream.device == device)


def release(device: torch.device) -> None:
    """Drop the device's graphs. `torch.cuda.empty_cache` then frees their memory."""
    with _lock:
        for stream in [stream for stream in _pools if stream.device == device]:
            if (pool := _pools.pop(stream, None)) is not None:
                for graph in pool.graphs:
                    graph.captured = None
                pool.first = None


def _span(tensor: torch.Tensor) -> int:
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def _limit(device: torch.device) -> int:
    """The bytes that the pool may have now."""
    free, total = torch.cuda.mem_get_info(device)
    allowed = int(total * torch.cuda.get_per_process_memory_fraction(device))
    used = torch.cuda.memory_allocated(device)
    room = min(free + torch.cuda.memory_reserved(device), allowed) - used
    return allowed // _SHARE if room >= _SPARE * allowed // _SHARE else 0


class _Slot(NamedTuple):
    """Where a tensor was during the capture. It does not own that memory, which the next capture uses too."""

    memory: torch.Tensor
    shape: torch.Size
    strides: tuple[int, ...]

    @classmethod
    def of(cls, tensor: torch.Tensor) -> _Slot:
        storage_at = private(torch._C, "_construct_storage_from_data_pointer", _FEATURE)
        storage = storage_at(tensor.data_ptr(), tensor.device, _span(tensor) * tensor.itemsize)
        with torch.inference_mode(False):
            memory = torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(storage)
        return cls(memory, tensor.shape, tensor.stride())


def _stand_in(tensor: torch.Tensor) -> torch.Tensor:
    with torch.inference_mode(tensor.is_inference()):  # Compiled code tells the two kinds apart.
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)


@contextlib.contextmanager
def _capturing(graph: torch.cuda.CUDAGraph, pool: _Pool) -> Iterator[None]:
    """`torch.cuda.graph` would empty the allocator's cache for every block."""
    # cuBLAS keeps a workspace for each stream. The one that a graph uses has to be in the pool, and then let go.
    clear_workspaces = private(torch._C, "_cuda_clearCublasWorkspaces", _FEATURE)
    with contextlib.ExitStack() as stack:
        if gc.isenabled():  # Collecting another graph would end the capture.
            stack.callback(gc.enable)
            gc.disable()
        clear_workspaces()
        stack.callback(clear_workspaces)
        stack.enter_context(torch.cuda.stream(pool.stream))
        with torch.inference_mode(False):  # The first capture makes tensors that all later ones write to.
            graph.capture_begin(pool.handle, capture_error_mode="thread_local")
        try:
            yield
        finally:
            _end(graph, pool)


def _end(graph: torch.cuda.CUDAGraph, pool: _Pool) -> None:
    """After an operation that CUDA refuses, torch leaves its allocator and its generator in mid-capture."""
    device = pool.stream.device
    with warnings.catch_warnings(action="ignore"), torch.inference_mode(False):  # It warns of empty graphs.
        try:
            graph.capture_end()
        except RuntimeError as error:
            _refused.append(graph)
            with contextlib.suppress(RuntimeError):
                private(torch._C, "_cuda_endAllocateToPool", _FEATURE)(device.index, pool.handle)
                private(torch._C, "_cuda_releasePool", _FEATURE)(device.index, pool.handle)
            empty = torch.cuda.CUDAGraph()
            empty.capture_begin(capture_error_mode="thread_local")
            empty.capture_end()
            release(device)
            raise RefusedError("it does something that CUDA cannot capture") from error


class Graph:
    """The kernels of `function(inputs)`, for inputs of the same shapes and strides, on the current stream.

    The capture runs no kernel. It raises `torch.OutOfMemoryError` if the pool has no room for the call.
    """

    def __init__(
        self, function: Callable[[list[torch.Tensor]], Sequence[torch.Tensor]], inputs: Sequence[torch.Tensor]
    ) -> None:
        device = inputs[0].device
        with _lock, torch.cuda.device(device):
            limit, reserved = _limit(device), torch.cuda.memory_reserved(device)
            if _GROWTH * sum(_span(tensor) * tensor.itemsize for tensor in inputs) > limit:
                raise torch.OutOfMemoryError("it would take too much memory")
            stream, graph = torch.cuda.current_stream(device), torch.cuda.CUDAGraph()
            self._pool = pool = _pools.get(stream) or _Pool(device)
            try:
                with _capturing(graph, pool):
                    stand_ins = [_stand_in(tensor) for tensor in inputs]
                    outputs = function(stand_ins)
            finally:
                pool.bytes += max(torch.cuda.memory_reserved(device) - reserved, 0)
            if any(not tensor.is_inference() and tensor._version for tensor in stand_ins):
                raise RuntimeError("it writes to its input")
            self._inputs, self._outputs = list(map(_Slot.of, stand_ins)), list(map(_Slot.of, outputs))
            self.captured: torch.cuda.CUDAGraph | None = graph
            pool.first, _pools[stream] = pool.first or graph, pool
            pool.graphs.add(self)
            if pool.bytes > limit:
                del graph, stand_ins, outputs
                release(device)
                torch.cuda.empty_cache()
                raise torch.OutOfMemoryError("it would take too much memory")

    def replay(self, inputs: Sequence[torch.Tensor]) -> list[Any] | None:
        """None once the graph has been released."""
        with _lock:
            if self.captured is None:
                return None
            for (memory, _, _), tensor in zip(self._inputs, inputs, strict=True):
                memory.copy_(tensor.as_strided(memory.shape, (1,)))
            self.captured.replay()
            return [memory.clone().as_strided(shape, strides) for memory, shape, strides in self._outputs]
