"""Divides a model into the parts that move as one. It needs no weights, so a load and `inspect` see the same parts."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import torch
from torch import nn

from . import system
from .activations import Estimate
from .parts import REST, TRAINED, Held, Part
from .roles import Role, role_of

LARGE_LAYER = 32 * 2**20


@dataclass(frozen=True)
class Footprint:
    role: Role
    parts: tuple[Part, ...]
    """`REST` first, then the others in the order in which the model lists them."""
    activations: int
    """What a typical call needs besides the weights."""
    staying: frozenset[Part] = frozenset()
    """Those that cannot leave the GPU, even while the model is idle."""


def own_tensors(module: nn.Module) -> Iterator[torch.Tensor]:
    yield from module.parameters(recurse=False)
    yield from module.buffers(recurse=False)


def _movers(module: nn.Module, path: str) -> Iterator[tuple[str, nn.Module]]:
    """The entries of lists of modules, at any depth, and large layers outside those, such as token tables."""
    for name, child in module.named_children():
        is_list = isinstance(child, nn.ModuleList | nn.ModuleDict)
        is_layer = isinstance(child, nn.Linear | nn.Embedding) or hasattr(child, "base_layer")
        if is_layer and not isinstance(module, nn.ModuleList):
            if sum(parameter.nbytes for parameter in child.parameters()) >= LARGE_LAYER:
                yield path + name, child
        elif isinstance(module, nn.ModuleList) and not is_list:
            yield path + name, child
        else:
            yield from _movers(child, f"{path}{name}.")


def divide(model: nn.Module, role: Role, trained: Collection[int] = ()) -> dict[str, Held]:
    """Each part's tensors with their owners, by its path. A tensor that two parts share belongs to the rest.

    `trained` has the ids of tensors that make a part of their own.
    """
    movers = {} if role is Role.VAE else dict(_movers(model, ""))
    held = {
        path: {id(tensor): (owner, tensor) for owner in mover.modules() for tensor in own_tensors(owner)}
        for path, mover in movers.items()
    }
    inside = tuple(f"{path}." for path in movers)
    rest = {
        id(tensor): (owner, tensor)
        for path, owner in model.named_modules()
        if not f"{path}.".startswith(inside)
        for tensor in own_tensors(owner)
    }
    counts = Counter(key for tensors in (rest, *held.values()) for key in tensors)
    for tensors in held.values():
        rest |= {key: tensors.pop(key) for key in list(tensors) if counts[key] > 1}
    held[TRAINED] = {key: each.pop(key) for each in (rest, *held.values()) for key in list(each) if key in trained}
    return {REST: list(rest.values())} | {path: list(tensors.values()) for path, tensors in held.items() if tensors}


def part_of(model: nn.Module, path: str, held: Held) -> Part:
    parent = None if path in (REST, TRAINED) else model.get_submodule(path.rpartition(".")[0])
    return Part(path, held, isinstance(parent, nn.ModuleList))


def footprint_of(name: str, model: nn.Module, will_be_mapped: bool = False) -> Footprint:
    """`will_be_mapped` is for a model without weights whose files hold its parameters as they will be."""
    role, mappings = role_of(name, model), system.Mappings()
    parts = tuple(part_of(model, path, held) for path, held in divide(model, role).items())
    for part in parts:
        part.find_files(mappings)
        if will_be_mapped and system.maps_checkpoints():
            part.in_file = sum(tensor.nbytes for tensor in part.tensors if isinstance(tensor, nn.Parameter))
    estimate = Estimate(model, role)
    return Footprint(role, parts, estimate.of(estimate.typical))
