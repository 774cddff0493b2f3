"""A checkpointed block as one node of autograd, so that CUDA graphs can replay it. Training would wait for Python.

A graph keeps nothing between replays, so a checkpoint's work is done here: the forward pass keeps only the block's
inputs, and the backward pass is one function of those and of the outputs' gradients. The checkpoint is given nothing
to save, and so recomputes nothing.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ..common.private import private, tree_flatten, tree_leaves, tree_map_only, tree_unflatten
from ..kernels.gradients import first_order
from . import replay
from .replay import Forward, Replays
from .state import OpaqueError, call_of

_hooks_in_force = private("torch._C._autograd", "_top_saved_tensors_default_hooks", "CUDA graphs in training")
Slot = tuple[dict[str, Any], str]  # A module's parameters, and a name among them.


def checkpoint_pass() -> str | None:
    """Which pass of torch's checkpoint this is, unless something else, such as streaming, takes what is saved."""
    hooks = _hooks_in_force and _hooks_in_force(False)
    owner = getattr(hooks[0], "__qualname__", "").partition(".")[0] if hooks else ""
    return {"_checkpoint_hook": "first", "_recomputation_hook": "again"}.get(owner)


def _trained(module: nn.Module, found: list[Slot]) -> list[Slot]:
    for name, parameter in module._parameters.items():
        if parameter is not None and parameter.requires_grad:
            found.append((module._parameters, name))
    for child in module._modules.values():
        if child is not None:
            _trained(child, found)
    return found


@contextlib.contextmanager
def _standing_in(slots: list[Slot]) -> Iterator[list[torch.Tensor]]:
    """New leaves for the parameters. Their own have hooks, and belong to a stream that a capture may not touch."""
    parameters = [owner[name] for owner, name in slots]
    try:
        for owner, name in slots:
            owner[name] = owner[name].detach().requires_grad_()
        yield [owner[name] for owner, name in slots]
    finally:
        for (owner, name), parameter in zip(slots, parameters, strict=True):
            owner[name] = parameter


@dataclass
class _Call:
    block: nn.Module
    forward: Forward
    replays: Replays
    slots: list[Slot]
    device_type: str
    settings: dict[str, Any]
    """What `_run` needs beside the arguments, in a form that tells one graph from another."""

    def __call__(self, arguments: Any, gradients: tuple[Any, ...] | None) -> Any:
        with torch.autocast(self.device_type, enabled=False):
            run, is_exact = self._run, gradients is None  # Attention's backward sums in no fixed order.
            return self.replays.run(self.block, run, (arguments, gradients), self.settings, is_exact)

    def pack(self, tensor: torch.Tensor) -> torch.Tensor:
        """Keeps the inputs from the checkpoint. As their hook, this lives as long as they do, and the block with it."""
        return tensor.detach()

    def _run(self, given: tuple[Any, ...], settings: dict[str, Any]) -> Any:
        """The block's outputs or, given their gradients, those of its inputs and its trained parameters."""
        (arguments, gradients), wanted, inputs = given, iter(settings["wanted"]), []

        def leaf(tensor: torch.Tensor) -> torch.Tensor:
            inputs.append(tensor.detach().requires_grad_(next(wanted)))
            return inputs[-1]

        dtype = settings["autocast"]
        autocast = torch.autocast(self.device_type, dtype, dtype is not None, cache_enabled=False)
        with torch.enable_grad(), _standing_in(self.slots) as parameters, autocast:
            result = self.forward(*tree_map_only(torch.Tensor, leaf, arguments))
        if gradients is None or isinstance(result, str):
            return tree_map_only(torch.Tensor, torch.Tensor.detach, result)
        pairs = zip(tree_leaves(result), gradients, strict=True)
        used = [(output, gradient) for output, gradient in pairs if gradient is not None and output.requires_grad]
        leaves = [each for each in (*inputs, *parameters) if each.requires_grad]
        if not used:
            return (None,) * len(leaves)
        return torch.autograd.grad([pair[0] for pair in used], leaves, [pair[1] for pair in used], allow_unused=True)


class _Block(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, layout: Any, outputs: list[Any], *tensors: torch.Tensor) -> tuple[Any, ...]:
        ctx.call, ctx.layout = weakref.ref(call), layout  # A training loop keeps its last loss, and so this node.
        ctx.save_for_backward(*tensors[: len(call.settings["wanted"])])
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @first_order
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[Any, ...]:
        saved, call = iter(ctx.saved_tensors), ctx.call()
        found = call(tree_map_only(_Gap, lambda _: next(saved), ctx.layout), gradients)
        if isinstance(found, str):
            raise RuntimeError(f"A {type(call.block).__name__} has changed since its forward pass: {found}.")
        remaining = iter(found)
        return tuple(next(remaining) if is_wanted else None for is_wanted in ctx.needs_input_grad)


class _Gap:
    """Where a tensor was among the arguments."""


def as_one_node(block: nn.Module, forward: Forward, replays: Replays, arguments: Any) -> Any:
    """The result of `forward(*arguments)`, or None if that declines or no graph could serve it."""
    try:
        tensors = call_of(arguments)[1]
    except OpaqueError:
        return None
    if not tensors:
        return None
    kind, slots = tensors[0].device.type, _trained(block, [])
    parameters = [owner[name] for owner, name in slots]
    settings = {
        "autocast": torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None,
        "wanted": tuple(tensor.requires_grad for tensor in tensors),
    }
    call = _Call(block, forward, replays, slots, kind, settings)
    with torch.autocast(kind, enabled=False):
        if replay.stream_for(tensors) is None:
            return None
    with torch.autograd.graph.saved_tensors_hooks(call.pack, lambda tensor: tensor):
        with torch.no_grad():
            result = call(arguments, None)
        if isinstance(result, str):
            return None
        (outputs, structure), layout = tree_flatten(result), tree_map_only(torch.Tensor, lambda _: _Gap(), arguments)
        return tree_unflatten(_Block.apply(call, layout, outputs, *tensors, *parameters), structure)
