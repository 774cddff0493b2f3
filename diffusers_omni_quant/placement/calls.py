"""One call of a placed model from outside. If it runs out of memory, it is repeated with more room or frugally."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from ..common.private import tree_leaves
from ..common.sizes import size_text
from . import gradients
from .members import Member
from .roles import Role
from .scheduler import GROWTH
from .turn import Turn

_SMALLEST_GROWTH = 2**26
_VAE_SAVINGS = {"use_slicing": "one picture at a time", "use_tiling": "in tiles, which can leave faint seams"}


class CallTooLargeError(torch.OutOfMemoryError):
    """No placement of the weights leaves this call the room that it needs."""


class _Way(NamedTuple):
    has_gradients: bool
    switches: tuple[str, ...]
    """Those of a VAE that are on."""


def _ways(member: Member, inputs: Sequence[torch.Tensor]) -> list[_Way]:
    """From what was asked for to the most frugal."""
    switches = []
    if member.role is Role.VAE:
        is_batch = any(each.ndim > 3 and len(each) > 1 for each in inputs)
        off = (switch for switch in _VAE_SAVINGS if getattr(member.model, switch, None) is False)
        switches = [switch for switch in off if is_batch or switch == "use_tiling"]
    ways = [_Way(False, tuple(switches[:end])) for end in range(len(switches) + 1)]
    return [_Way(True, ()), *ways] if torch.is_grad_enabled() else ways


@contextlib.contextmanager
def _switched_on(member: Member, switches: tuple[str, ...]) -> Iterator[None]:
    try:
        for switch in switches:
            setattr(member.model, switch, True)
        yield
    finally:
        for switch in switches:
            setattr(member.model, switch, False)
    member.note = f"its last call ran {_VAE_SAVINGS[switches[-1]]}" if switches else ""
    if switches:
        message = f"{member.name} does not fit the GPU at this size, so it ran {_VAE_SAVINGS[switches[-1]]}."
        warnings.warn(message, stacklevel=2)


def _attempt(member: Member, way: _Way, reserve: int, wanted: list[torch.Tensor], call: Callable[[Turn], Any]) -> Any:
    with _switched_on(member, way.switches), member.scheduler.turn_of(member, reserve, bool(wanted)) as turn:
        has_gradients = way.has_gradients and id(member) not in turn.streaming
        with torch.set_grad_enabled(has_gradients):
            result = call(turn)
    if not has_gradients:
        return gradients.refusing_backward(member.name, result, wanted)
    gradients.hold_for_backward(member, result)
    return result


def run(member: Member, method: str, call: Callable[[Turn], Any], arguments: Any) -> Any:
    leaves = tree_leaves(arguments)
    inputs = [each for each in leaves if isinstance(each, torch.Tensor)]
    count, wanted = member.estimate.count(inputs, method), gradients.wanted_for(member.model, inputs)
    may_repeat = not any(hasattr(each, "get_seq_length") for each in leaves)  # An attention cache would fill twice.
    ways, scheduler = _ways(member, inputs), member.scheduler
    with scheduler.lock:
        for way in ways:
            key, is_last = (method, count, way), way is ways[-1]
            reserve = member.reserves.get(key) or member.estimate.of(count // 4 ** len(way.switches))
            if not is_last and reserve > GROWTH * scheduler.room_of(member)[1]:
                continue
            while True:
                with contextlib.suppress(torch.OutOfMemoryError):
                    return _attempt(member, way, reserve, wanted, call)
                # Out of the `with`, the failed attempt's tensors are free.
                most = scheduler.room_of(member)[1]
                was_all, reserve = reserve >= most, max(int(reserve * GROWTH), reserve + _SMALLEST_GROWTH)
                member.reserves[key] = max(reserve, 2 * most) if was_all else min(reserve, most)
                reserve = member.reserves[key]
                if reset := getattr(member.model, "_reset_stateful_cache", None):  # It has seen half a step.
                    reset()
                if was_all or not may_repeat:
                    break
            if not may_repeat:
                break
        allowed, most = scheduler.room_of(member)
    needed = allowed - most + max(member.estimate.of(count), int(most * 1.1))
    holders = [each.name for each in scheduler.members if each.graphs and each is not member]
    held = f" {holders[0]} stays on the GPU while its output's graph lives: use torch.no_grad()." if holders else ""
    raise CallTooLargeError(
        f"This call of {member.name} needs about {size_text(needed)} of GPU memory even with its weights streamed, and "
        f"{size_text(max(allowed, 0))} is allowed. Ask for a smaller picture, batch or video, or raise max_memory with "
        f"fit().{held} The pipeline is still usable."
    )
