"""Finds a model's repeated blocks from its structure, since few models list them."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from torch import nn

from ..layers import packed_layers

_SMALLEST_SHARE = 0.1  # Of the quantized weights, for a class of blocks.
_FEWEST_ALIKE = 3
FEWEST_BYTES = 2**26  # Less is a toy or a test, whose whole run is shorter than a compile.


def _has_attention(block: nn.Module) -> bool:
    return any("Att" in type(module).__name__ for module in block.modules() if module is not block)


def _is_repeated(entry: nn.Module, parent: nn.Module) -> bool:
    """T5's block lists its own two halves, which are no blocks."""
    kinds = [type(each) for each in parent.children()]
    return isinstance(parent, nn.ModuleList | nn.Sequential) and kinds.count(type(entry)) >= min(len(kinds), 2)


def _entries(parent: nn.Module) -> Iterator[nn.Module]:
    for child in parent.children():
        if inner := list(_entries(child)):  # A UNet's stages hold lists of blocks.
            yield from inner
        elif _is_repeated(child, parent) and _has_attention(child) and packed_layers(child):
            yield child


def repeated_blocks(model: nn.Module) -> list[list[nn.Module]]:
    """The innermost entries of module lists that hold attention and quantized layers, class by class."""
    by_class = defaultdict(list)
    for block in _entries(model):
        by_class[type(block)].append(block)
    return [blocks for blocks in by_class.values() if len(blocks) > 1]


def all_modules(block: nn.Module) -> list[Any]:
    """`block.modules()` builds every name, and small blocks wait for Python."""
    found = [block]
    for module in found:
        found += [child for child in module._modules.values() if child is not None]
    return found


def modules_of(block: nn.Module) -> tuple[Any, ...]:
    """Blocks that agree in this share their compiled code."""
    found: list[Any] = []
    for module in all_modules(block):
        own = vars(module)
        found += type(module), own.get("format"), *module._modules
        found += [(each.shape, each.dtype) for each in module._parameters.values() if each is not None]
        found += [(term.down.shape, term.down.dtype) for term in own.get("low_rank", ())]
    return tuple(found)


def worth_compiling(blocks: list[nn.Module], model: nn.Module) -> list[nn.Module]:
    """Each kind of block costs a compile, which a prompt's refiner or an odd last block would not earn back."""

    def size(module: nn.Module) -> int:
        return sum(layer.qweight.numel() for layer in packed_layers(module).values())

    if sum(map(size, blocks)) < max(_SMALLEST_SHARE * size(model), FEWEST_BYTES):
        return []
    counts = Counter(map(modules_of, blocks))
    return [block for block in blocks if counts[modules_of(block)] >= min(_FEWEST_ALIKE, max(counts.values()))]
