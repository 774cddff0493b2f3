"""Replays a block as a CUDA graph where the GPU would otherwise wait for Python.

Timing decides where that is. It cannot change a result, since a graph is kept only if it gives the same bits.
A backward pass never does, even without a graph, and has to come close.
"""

from __future__ import annotations

import math
import sys
import threading
import time
import traceback
from collections import OrderedDict
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as module_internals

from ..common.cuda_graphs import Graph, RefusedError
from ..common.private import tree_flatten, tree_map_only, tree_unflatten
from .state import OpaqueError, State, call_of, state_of

Forward = Callable[[tuple[Any, ...], dict[str, Any]], Any]  # Returns a string, the reason, if it declines a call.

_REMEMBERED = 8  # Kinds of call, for each block.
_BUSY = 0.7  # Launching takes at least this share of a call that a graph might shorten.
_REST = 100  # Calls that pass before a block that was left alone is timed again.
_CAPTURE_COST = 3  # In calls.
_CLOSE = 0.05  # Of a gradient's norm. One last bit that differs changes how later products round.
# Other code may have effects that a replay would leave out.
_LIBRARIES = ("torch.", "diffusers.", "transformers.", "peft.", "diffusers_omni_quant.")
_MODELS = ("torch.nn.", "diffusers.", "transformers.")

_refusals: dict[type, str] = {}


def _may_use_the_gpu(innermost: FrameType) -> bool:
    """A thread does so within a model or a pipeline, or in other code that imports torch. Idle ones wait elsewhere."""
    modules = [frame.f_globals.get("__name__") or "" for frame, _ in traceback.walk_stack(innermost)]
    is_own_code = "torch" in innermost.f_globals and not modules[0].startswith("torch.")
    return is_own_code or any(module.startswith(_MODELS) for module in modules)


def _is_alone() -> bool:
    """During a capture, torch refuses another thread's random numbers, and CUDA its wait for the whole GPU."""
    own = threading.get_ident()
    return not any(_may_use_the_gpu(frame) for thread, frame in sys._current_frames().items() if thread != own)


def stream_for(tensors: list[torch.Tensor]) -> Any:
    """The stream that a graph of this call would run on, or None if it cannot have one."""
    if not (tensors and tensors[0].is_cuda) or torch.version.hip or torch.cuda.is_current_stream_capturing():
        return None
    return None if torch.is_autocast_enabled("cuda") else torch.cuda.current_stream(tensors[0].device)


def timed(call: Callable[[], Any], stream: Any) -> tuple[Any, float, float]:
    """The result, and the seconds until the last kernel was launched and until it had run."""
    stream.synchronize()
    start = time.perf_counter()
    result = call()
    launched = time.perf_counter()
    stream.synchronize()
    return result, launched - start, time.perf_counter() - start


class _Replay:
    def __init__(self, forward: Forward, arguments: Any, tensors: list[torch.Tensor]) -> None:
        def capture(stand_ins: list[torch.Tensor]) -> list[torch.Tensor]:
            remaining = iter(stand_ins)
            given = tree_map_only(torch.Tensor, lambda _: next(remaining), arguments)
            leaves, self._structure = tree_flatten(forward(*given))
            self._is_tensor = [leaf is not None for leaf in leaves]
            if not all(leaf is None or type(leaf) is torch.Tensor for leaf in leaves):
                raise RuntimeError("it returns more than tensors")
            return [leaf for leaf in leaves if leaf is not None]

        self.graph = Graph(capture, tensors)

    def __call__(self, tensors: list[torch.Tensor]) -> Any:
        if (outputs := self.graph.replay(tensors)) is None:
            return None
        return tree_unflatten([outputs.pop(0) if each else None for each in self._is_tensor], self._structure)


class Replays:
    """One block's graphs. A copy of the block starts with none."""

    def __init__(self) -> None:
        self.failure: str | None = None
        self._known: OrderedDict[State, _Replay | int] = OrderedDict()  # A graph, or the calls that went without.
        self._rests: dict[State, float] = {}
        self._patience = {True: 2, False: 2}  # For forward passes, which are exact, and for backward ones.

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Replays, ()

    def __bool__(self) -> bool:
        return any(isinstance(each, _Replay) and each.graph.captured for each in list(self._known.values()))

    def clear(self) -> None:
        self._known.clear()

    def run(
        self, block: nn.Module, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any], is_exact: bool = True
    ) -> Any:
        has_hooks = module_internals._global_forward_hooks or module_internals._global_forward_pre_hooks
        if has_hooks or torch.is_grad_enabled():
            return forward(args, kwargs)
        try:
            call, tensors = call_of((args, kwargs))
            if rest := self._rests.get(call):
                self._rests[call] = rest - 1
            stream = None if rest else stream_for(tensors)
            key = None if stream is None else (call, stream, state_of(block))
        except OpaqueError:
            key = None
        if key is None:
            return forward(args, kwargs)
        known = self._known.pop(key, 0)
        if isinstance(known, _Replay):
            if (result := known(tensors)) is not None:
                self._known[key] = known
                return result
            known = 0
        if known >= self._patience[is_exact]:
            return self._consider(block, forward, (args, kwargs), key, is_exact)
        self._remember(key, known + 1)
        return forward(args, kwargs)

    def _remember(self, key: State, value: _Replay | int) -> None:
        self._known[key] = value
        if len(self._known) > _REMEMBERED:
            self._known.popitem(last=False)

    def _consider(self, block: nn.Module, forward: Forward, arguments: Any, key: State, is_exact: bool) -> Any:
        """Make the call without a graph, and capture one for the next if it pays."""
        (call, stream, state), tensors = key, call_of(arguments)[1]
        result, launching, whole = timed(lambda: forward(*arguments), stream)
        if len(self._rests) > _REST:
            self._rests.clear()
        self._rests[call] = _REST
        if isinstance(result, str) or launching < _BUSY * whole:
            return result
        try:
            _require_capturable(block, tensors, state, has_same_arguments=call_of(arguments)[0] == call)
            if not _is_alone():
                self.failure = "no CUDA graph while another thread may use the GPU"
                return result
            replay = _Replay(forward, arguments, tensors)
            if not _agree(replay(tensors), result, torch.equal if is_exact else _is_close):
                raise RuntimeError("its replay gives other bits")
            saved = whole - timed(lambda: replay(tensors), stream)[2]
        except Exception as error:
            if isinstance(error, RefusedError):
                _refusals[type(block)] = str(error)
            self.failure = f"no CUDA graph: {str(error).strip().splitlines()[0][:120] if str(error) else repr(error)}"
            self._rests[call] = _REST if isinstance(error, torch.OutOfMemoryError) else math.inf
            return result
        # Each prompt length needs its own graph. It gets one when waiting has cost as much as the capture will.
        self._patience[is_exact] = min(math.ceil(_CAPTURE_COST * whole / saved), _REST) if saved > 0 else _REST
        if saved > 0:
            self.failure, self._rests[call] = None, 0
            self._remember(key, replay)
        return result


def _require_capturable(block: nn.Module, tensors: list[torch.Tensor], state: State, has_same_arguments: bool) -> None:
    if refusal := _refusals.get(type(block)):
        raise RuntimeError(refusal)
    if foreign := [type(each).__name__ for each in block.modules() if not type(each).__module__.startswith(_LIBRARIES)]:
        raise RuntimeError(f"{foreign[0]} may do more than launch kernels")
    if any(tensor.device != tensors[0].device or not tensor.numel() for tensor in tensors):
        raise RuntimeError("an input is empty, or on another device")
    if state_of(block) != state or not has_same_arguments:
        raise RuntimeError("it keeps something from call to call")


def _is_close(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    norm = expected.float().norm()  # Under loss scaling it may have overflowed.
    return bool(((actual.float() - expected).norm() <= _CLOSE * norm) | ~norm.isfinite())


def _agree(first: Any, second: Any, compare: Callable[[torch.Tensor, torch.Tensor], bool]) -> bool:
    (ours, structure), (theirs, other) = tree_flatten(first), tree_flatten(second)
    return structure == other and all(a is b or compare(a, b) for a, b in zip(ours, theirs, strict=True))
