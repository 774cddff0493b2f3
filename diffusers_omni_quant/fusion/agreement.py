"""Whether a fused forward agrees with a stock one that it was not written against."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch

from ..common.private import tree_flatten, tree_leaves, tree_map

_TOLERANCE = 0.1  # Of what the block adds. The two forwards round activations to 8 bits at slightly different values.


def kind_of(arguments: Any) -> tuple[Any, ...]:
    """What a forward may branch on: which arguments there are, and their types."""
    leaves, structure = tree_flatten(arguments)
    kinds = (
        (x.dtype, x.ndim) if isinstance(x, torch.Tensor) else x if isinstance(x, bool) else type(x) for x in leaves
    )
    return str(structure), *kinds


def with_copied_caches(forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A trial must leave an attention cache as it was."""
    args, kwargs = tree_map(lambda x: copy.deepcopy(x) if "Cache" in type(x).__name__ else x, (args, kwargs))
    return forward(*args, **kwargs)


def _norm(tensor: torch.Tensor) -> float:
    return float(tensor.float().norm())


def agree(fused: Any, stock: Any, arguments: Any) -> bool:
    """The input passes through a block whole, and would hide a difference in what the block adds to it."""
    (ours, structure), (theirs, expected_structure) = tree_flatten(fused), tree_flatten(stock)
    if structure != expected_structure:
        return False
    inputs = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, torch.Tensor) and leaf.is_floating_point()]
    for actual, expected in zip(ours, theirs, strict=True):
        if not (isinstance(actual, torch.Tensor) and isinstance(expected, torch.Tensor)):
            if actual is not expected:
                return False
            continue
        added = min([_norm(expected), *(_norm(expected - x) for x in inputs if x.shape == expected.shape)])
        allowed = _TOLERANCE * added + torch.finfo(expected.dtype).eps * _norm(expected)
        if (actual.shape, actual.dtype) != (expected.shape, expected.dtype) or not _norm(actual - expected) <= allowed:
            return False
    return True
