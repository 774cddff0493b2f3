"""A model has gradients while none of it is streamed. A graph would hold on to weights that the ring overwrites."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

import torch

from ..common.private import tree_leaves, tree_map_only
from .members import Graph, Member


def wanted_for(model: Any, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """What a call is likely to be differentiated by. A model that was merely loaded has trainable parameters too."""
    if not torch.is_grad_enabled():
        return []
    is_trained = model is not None and (model.training or hasattr(model, "peft_config"))
    return [tensor for tensor in (*inputs, *(model.parameters() if is_trained else ())) if tensor.requires_grad]


def hold_for_backward(member: Member, result: Any) -> None:
    """The member's weights stay on the GPU while the result's graph lives."""
    graph = Graph()
    for leaf in tree_leaves(result):
        # A VAE's `encode` gives a distribution.
        for each in [leaf] if isinstance(leaf, torch.Tensor) else getattr(leaf, "__dict__", {}).values():
            if isinstance(each, torch.Tensor) and each.grad_fn is not None:
                each.grad_fn.metadata[id(graph)] = graph  # type: ignore[index]
    member.graphs.add(graph)


class _Refusal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, name: str, output: torch.Tensor, *wanted: torch.Tensor) -> torch.Tensor:
        ctx.model_name = name
        return output.detach()

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> NoReturn:
        raise RuntimeError(
            f"{ctx.model_name} ran without gradients, since its weights and this call's graph do not fit the GPU "
            "together. Raise max_memory with fit(), enable gradient checkpointing, or make the call smaller."
        )


def refusing_backward(name: str, result: Any, wanted: Sequence[torch.Tensor]) -> Any:
    """The result of a call that had no gradients, such that a backward pass through it says so."""

    def refusing(output: torch.Tensor) -> torch.Tensor:
        is_differentiable = type(output) is torch.Tensor and output.is_floating_point()
        return _Refusal.apply(name, output, *wanted) if is_differentiable else output

    return tree_map_only(torch.Tensor, refusing, result) if wanted else result
