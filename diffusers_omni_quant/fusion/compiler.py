"""`torch.compile` for a block's stock forward: once for each kind of block, and for any number of tokens."""

from __future__ import annotations

import functools
import itertools
import types
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from ..common.private import tree_flatten, tree_unflatten
from .graph_attention import use_int8_attention

_FEWEST_TOKENS = 16  # A shorter axis is taken for a batch, or for the parts of a modulation, until it changes.

_numbers = itertools.count()


def lower(graph: torch.fx.GraphModule, inputs: Sequence[Any]) -> Any:
    from .inductor import compile_graph

    return compile_graph(graph, inputs)


def _call(forward: Any, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return forward(block, *args, **kwargs)


class Program:
    """What blocks with the same modules and shapes share, for one kind of arguments."""

    def __init__(self, int8_attention: bool) -> None:
        self.int8_attention, self.compilations = int8_attention, 0
        self.is_checked = False
        self.failure: str | None = None
        self.attention_note = ""
        self._token_axes: list[list[int]] | None = None
        # Dynamo allows a code object eight graphs, and only a global setting says otherwise. So each has its own.
        code = _call.__code__.replace(co_name=f"block_{next(_numbers)}")
        self._compiled = torch.compile(types.FunctionType(code, globals()), backend=self._backend, fullgraph=True)

    def _backend(self, graph: torch.fx.GraphModule, inputs: Sequence[Any]) -> Any:
        if is_capturing():
            raise RuntimeError("it would be compiled during the capture")
        self.compilations += 1
        if self.int8_attention:
            self.attention_note = use_int8_attention(graph)
        return lower(graph, inputs)

    def __call__(self, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        leaves, structure = tree_flatten((args, kwargs))
        self._token_axes = self._token_axes or _token_axes(leaves)
        # Left to itself, Dynamo compiles for the first sizes and then again for any, and the two round differently.
        for index, axes in enumerate(self._token_axes):
            if isinstance(leaves[index], torch.Tensor):
                leaves[index] = leaves[index].detach()  # The mark is an attribute, and the tensor is the caller's.
                torch._dynamo.maybe_mark_dynamic(leaves[index], axes)
        return self._compiled(type(block).forward, block, *tree_unflatten(leaves, structure))


@functools.lru_cache(maxsize=256)
def program_for(kind: tuple[Any, ...], int8_attention: bool) -> Program:
    return Program(int8_attention)


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def _token_axes(leaves: list[Any]) -> list[list[int]]:
    """A last axis is a width, unless it is a mask's, or as long as some other tensor's tokens."""
    shapes = [leaf.shape if isinstance(leaf, torch.Tensor) else () for leaf in leaves]
    is_mask = [
        isinstance(leaf, torch.Tensor) and not (leaf.is_floating_point() or leaf.is_complex()) for leaf in leaves
    ]
    lengths = {size for shape, mask in zip(shapes, is_mask, strict=True) for size in (shape if mask else shape[:-1])}
    return [[axis for axis, size in enumerate(shape) if size in lengths and size >= _FEWEST_TOKENS] for shape in shapes]
