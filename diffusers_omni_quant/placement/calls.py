"""One call of a placed model from outside. If it runs out of memory, it is repeated with more room or frugally."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from ..common.private import tree_leaves
from ..common.sizes import size_text
from . import gradients, training
from .members import Graph, Member
from .roles import Role
from .scheduler import GROWTH
from .turn import Pass, Turn

_SMALLEST_GROWTH = 2**26
_LEAST_FOR_BACKWARD = 8  # That part of the limit. A backward pass that runs out of memory cannot be repeated.
_VAE_SAVINGS = {"use_slicing": "one picture at a time", "use_tiling": "in tiles, which can leave faint seams"}


class CallTooLargeError(torch.OutOfMemoryError):
    """No placement of the weights leaves this call the room that it needs."""


class _Way(NamedTuple):
    has_gradients: bool
    switches: tuple[str, ...] = ()
    """Those of a VAE that are on."""
    adds_checkpointing: bool = False
    stays_whole: bool = False
    """It is given up before any weight is streamed for it."""


def _can_add_checkpointing(model: Any, keywords: Mapping[str, Any]) -> bool:
    """diffusers applies a call's LoRA scale only until the call returns, so a block would run again without it."""
    is_scaled = any(isinstance(each, Mapping) and each.get("scale", 1) != 1 for each in keywords.values())
    is_supported = getattr(model, "_supports_gradient_checkpointing", False)
    return is_supported and not (
        is_scaled or model.is_gradient_checkpointing or getattr(model, "is_cache_enabled", False)
    )


@contextlib.contextmanager
def _switched_on(member: Member, way: _Way) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for switch in way.switches:
            undo.callback(setattr, member.model, switch, False)
            setattr(member.model, switch, True)
        if way.adds_checkpointing and hasattr(member.model, "gradient_checkpointing"):
            # The model's own switch may change the result: Chroma's leaves out the mask.
            undo.callback(setattr, member, "checkpoints_blocks", False)
            member.checkpoints_blocks = True
        elif way.adds_checkpointing:  # A UNet's or a VAE's parts are too large, and have switches inside.
            undo.callback(member.model.disable_gradient_checkpointing)
            member.model.enable_gradient_checkpointing()
        yield
    member.note = "its last call ran with gradient checkpointing" if way.adds_checkpointing else ""
    if way.switches:
        saving = _VAE_SAVINGS[way.switches[-1]]
        member.note = f"its last call ran {saving}"
        warnings.warn(f"{member.name} does not fit the GPU at this size, so it ran {saving}.", stacklevel=2)


class _Call:
    def __init__(self, member: Member, method: str, function: Callable[[Turn], Any], arguments: Any) -> None:
        self.member, self.scheduler, self.method, self.function = member, member.scheduler, method, function
        leaves, self.keywords = tree_leaves(arguments), arguments[1]
        self.inputs = [each for each in leaves if isinstance(each, torch.Tensor)]
        self.count, self.wanted = member.estimate.count(self.inputs, method), gradients.wanted_for(member, self.inputs)
        # An attention cache would fill twice.
        self.may_repeat = not any(hasattr(each, "get_seq_length") for each in leaves)

    def ways(self) -> list[_Way]:
        """From what was asked for to the most frugal."""
        model, switches = self.member.model, []
        if self.member.role is Role.VAE:
            is_batch = any(each.ndim > 3 and len(each) > 1 for each in self.inputs)
            off = (switch for switch in _VAE_SAVINGS if getattr(model, switch, None) is False)
            switches = [switch for switch in off if is_batch or switch == "use_tiling"]
        ways = [_Way(False, tuple(switches[:end])) for end in range(len(switches) + 1)]
        if self.wanted and self.may_repeat and _can_add_checkpointing(model, self.keywords):
            return [_Way(True, stays_whole=True), _Way(True, adds_checkpointing=True), *ways]
        return [_Way(True), *ways] if torch.is_grad_enabled() else ways

    def _is_training(self, way: _Way) -> bool:
        return way.has_gradients and bool(self.wanted)

    def _for_backward(self) -> int:
        allowed = self.scheduler.room_of(self.member)[0]
        return max(self.member.estimate.of_backward(self.count), allowed // _LEAST_FOR_BACKWARD)

    def _limits(self, way: _Way) -> tuple[int, int]:
        """The largest reserve that is granted on an estimate, and the largest of all."""
        most = self.scheduler.room_of(self.member)[1]
        if way.stays_whole:
            return (most := most - self.member.streamable_bytes), most
        # Without room for a second block, no copy hides behind the compute.
        return max(most - self.member.largest_block, 0) if self._is_training(way) else most, most

    def _estimate(self, way: _Way) -> int:
        estimate, model = self.member.estimate, self.member.model
        if not self._is_training(way):
            return estimate.of(self.count // 4 ** len(way.switches))
        is_checkpointed = way.adds_checkpointing or getattr(model, "is_gradient_checkpointing", False)
        blocks = sum(part.is_block for part in self.member.parts.values())
        size = estimate.of_graph(self.count, blocks, is_checkpointed) + self._for_backward()
        return size if way.stays_whole else min(size, max(self._limits(way)[0], estimate.of(self.count)))

    def _attempt(self, way: _Way, reserve: int) -> Any:
        member, is_training = self.member, self._is_training(way)
        is_nested = self.scheduler.running_turn() is not None
        with _switched_on(member, way), self.scheduler.turn_of(member, reserve, bool(self.wanted)) as turn:
            is_streamed = id(member) in turn.streaming
            obstacle = gradients.streaming_obstacle(member, is_nested) if is_streamed and is_training else None
            has_gradients = way.has_gradients and (not is_streamed or (is_training and obstacle is None))
            turn.expect(Pass.FORWARD if has_gradients and is_training else Pass.INFERENCE)
            with torch.set_grad_enabled(has_gradients):
                result = self.function(turn)
        if not has_gradients:
            return gradients.refusing_backward(member.name, obstacle, result, self.wanted)
        if is_training:
            needed = self._for_backward()
            can_do_better = self.may_repeat and (way.stays_whole or reserve < self._limits(way)[0])
            if can_do_better and self.scheduler.spare_for(member) < needed:
                raise torch.OutOfMemoryError("The backward pass would not fit.")
            member.backward_reserve = min(needed, reserve)
        if is_streamed:
            turn.expect(Pass.BACKWARD)
        gradients.hold_for_backward(member, result, Graph(is_streamed, is_training))
        return result

    def reserves(self, way: _Way, is_last: bool) -> Iterator[int]:
        """Asking for the next one tells that the last fell short."""
        key, known = (self.method, self.count, way, self._is_training(way)), self.member.reserves
        reserve = known.get(key) or self._estimate(way)
        # Gradients that are wanted are not given up on an estimate.
        is_tried = is_last or (self._is_training(way) and not way.stays_whole and key not in known)
        if not is_tried and reserve > (1 if way.stays_whole else GROWTH) * self._limits(way)[1]:
            return
        while True:
            yield reserve
            roomy, most = self._limits(way)
            grown = max(int(reserve * GROWTH), reserve + _SMALLEST_GROWTH)
            if reserve >= most:
                known[key] = max(grown, 2 * most)
                return
            reserve = known[key] = min(grown, roomy if reserve < roomy else most)

    def run(self) -> Any:
        ways, has_failed = self.ways(), False
        for way in ways:
            for reserve in self.reserves(way, way is ways[-1]):
                if has_failed and not self.may_repeat:
                    raise self._too_large()
                with contextlib.suppress(torch.OutOfMemoryError):
                    return self._attempt(way, reserve)
                # Out of the `with`, the failed attempt's tensors are free.
                has_failed = True
                if reset := getattr(self.member.model, "_reset_stateful_cache", None):  # It has seen half a step.
                    reset()
        raise self._too_large()

    def _too_large(self) -> CallTooLargeError:
        member = self.member
        allowed, most = self.scheduler.room_of(member)
        needed = allowed - most + max(member.estimate.of(self.count), int(most * 1.1))
        holders = [each.name for each in self.scheduler.members if each.graphs]
        held = f" {holders[0]} keeps memory while its output's graph lives: use torch.no_grad()." if holders else ""
        return CallTooLargeError(
            f"This call of {member.name} needs about {size_text(needed)} of GPU memory even with its weights streamed, "
            f"and {size_text(max(allowed, 0))} is allowed. Ask for a smaller picture, batch or video, or raise "
            f"max_memory with fit().{held} The pipeline is still usable."
        )


def run(member: Member, method: str, function: Callable[[Turn], Any], arguments: Any) -> Any:
    """`arguments` are the positional ones and the keywords."""
    call = _Call(member, method, function, arguments)
    with member.scheduler.lock:
        # A graph that was recorded for want of `no_grad` must not keep the model from adapting to this call.
        member.graphs -= {graph for graph in member.graphs if not graph.is_wanted}
        training.notice_adapters(member, call.wanted)
        return call.run()
