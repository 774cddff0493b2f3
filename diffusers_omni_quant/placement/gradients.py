"""Keeps on the GPU what the backward pass of a call cannot fetch again, and says so where there can be no such pass."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import torch

from ..common.private import private, tree_leaves, tree_map_only
from . import saved
from .members import Graph, Member
from .parts import REST, TRAINED
from .turn import Pass

_RELEASING = "freeing a placed model after its backward pass"


def wanted_for(member: Member, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """What a call is likely to be differentiated by. A model that was merely loaded has trainable parameters too."""
    if not torch.is_grad_enabled():
        return []
    model = member.model
    is_trained = model is not None and (model.training or hasattr(model, "peft_config") or member.trained)
    return [tensor for tensor in (*inputs, *(model.parameters() if is_trained else ())) if tensor.requires_grad]


def streaming_obstacle(member: Member, is_nested: bool) -> str | None:
    """Why the member can have no gradients while it is streamed, or None."""
    movers = (part for path, part in member.parts.items() if path not in (REST, TRAINED))
    if any(tensor.requires_grad for part in movers for tensor in part.tensors):
        return "only frozen weights can be streamed in training. Call requires_grad_(False) before adding an adapter"
    if is_nested:  # Its backward pass, on another thread, would wait for that call.
        return "it was streamed within another model's call. Raise max_memory with fit()"
    return None if saved.IS_SUPPORTED else "it is streamed. Raise max_memory with fit()"


def is_in_backward() -> bool:
    task = private(torch._C, "_current_graph_task_id", "gradient checkpointing in placed models")
    return task is not None and task() != -1


def _nodes_of(result: Any) -> Iterator[Any]:
    for leaf in tree_leaves(result):
        # A VAE's `encode` gives a distribution.
        for each in [leaf] if isinstance(leaf, torch.Tensor) else getattr(leaf, "__dict__", {}).values():
            if isinstance(each, torch.Tensor) and each.grad_fn is not None:
                yield each.grad_fn


def hold_for_backward(member: Member, result: Any, graph: Graph) -> None:
    """Until the backward pass is over or the result is gone. A training loop keeps its last loss, and so the graph."""
    engine = private(torch.autograd.Variable, "_execution_engine", _RELEASING)
    is_retained = private("torch._C._autograd", "_get_current_graph_task_keep_graph", _RELEASING) or (lambda: True)
    reference = weakref.ref(member)

    def finish(releases: bool) -> None:
        if (member := reference()) is None:
            return
        if graph.is_streamed:
            member.scheduler.expect(member, Pass.FORWARD)
        if releases:
            member.graphs.discard(graph)

    def start(gradients: Any) -> None:
        if graph.is_streamed and torch.is_grad_enabled():  # The backward pass would save addresses in the ring.
            raise RuntimeError("A streamed model has no second derivative, so create_graph=True needs a larger limit.")
        releases = not is_retained()
        if engine is not None:
            engine.queue_callback(lambda: finish(releases))

    for node in _nodes_of(result):
        node.register_prehook(start)
    member.graphs.add(graph)


class _Refusal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, message: str, output: torch.Tensor, *wanted: torch.Tensor) -> torch.Tensor:
        ctx.message = message
        return output.detach()

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> NoReturn:
        raise RuntimeError(ctx.message)


def refusing_backward(name: str, cause: str | None, result: Any, wanted: Sequence[torch.Tensor]) -> Any:
    """The result of a call that had no gradients, such that a backward pass through it says so."""
    cause = cause or "they do not fit the GPU at this size. Make the call smaller, or raise max_memory with fit()"
    message = f"{name} ran without gradients, since {cause}."

    def refusing(output: torch.Tensor) -> torch.Tensor:
        is_differentiable = type(output) is torch.Tensor and output.is_floating_point()
        return _Refusal.apply(message, output, *wanted) if is_differentiable else output

    return tree_map_only(torch.Tensor, refusing, result) if wanted else result
