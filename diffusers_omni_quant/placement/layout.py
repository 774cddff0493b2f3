"""Divides a model into the parts that move as one. It needs no weights, so a load and `inspect` see the same parts."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum

import torch
from torch import nn

from ..layers import PackedWeight

ALIGNMENT = 256
LARGE_LAYER = 32 * 2**20
REST = ""  # The path of the part that holds whatever is in no other.


class Role(Enum):
    """In the order of their claims on spare GPU memory."""

    DENOISER = 0
    HELPER = 1
    """Runs in every step beside a denoiser, as a ControlNet does."""
    VAE = 2
    ENCODER = 3
    """Runs once for a call."""


def is_denoiser(name: str, model_class: type) -> bool:
    homes = ("diffusers.models.transformers.", "diffusers.models.unets.")
    is_one = any(base.__module__.startswith(homes) for base in model_class.__mro__)
    return is_one or name.startswith(("transformer", "unet")) or name.endswith("transformer")


def role_of(name: str, model: nn.Module) -> Role:
    if is_denoiser(name, type(model)):
        return Role.DENOISER
    if "ControlNet" in type(model).__name__:
        return Role.HELPER
    return Role.VAE if callable(getattr(model, "decode", None)) else Role.ENCODER


@dataclass(frozen=True)
class Part:
    model: str
    path: str
    size: int
    is_block: bool = False
    in_file: int = 0
    """How many of its bytes a file holds as they are."""


@dataclass(frozen=True)
class Layout:
    role: Role
    parts: tuple[Part, ...]
    """`REST` first, then the others in the order in which the model lists them."""
    reserve: int
    """What a typical call needs besides the weights."""


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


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


def divide(model: nn.Module, role: Role) -> dict[str, list[tuple[nn.Module, torch.Tensor]]]:
    """Each part's tensors with their owners, by its path. A tensor that two parts share belongs to the rest."""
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
    return {REST: list(rest.values())} | {path: list(tensors.values()) for path, tensors in held.items() if tensors}


def is_in_file(owner: nn.Module, tensor: torch.Tensor) -> bool:
    """Packed bytes that a file holds as they are, or a tensor that a host library has mapped from its checkpoint."""
    if isinstance(owner, PackedWeight) and tensor is owner.qweight and owner.origin is not None:
        return True
    return tensor.is_cpu and not tensor.untyped_storage().resizable() and not tensor.is_pinned()


def parts_of(name: str, model: nn.Module, role: Role, will_be_mapped: bool = False) -> tuple[Part, ...]:
    return tuple(
        Part(
            name,
            path,
            sum(aligned(tensor.nbytes) for _, tensor in tensors),
            path != REST and isinstance(model.get_submodule(path.rpartition(".")[0]), nn.ModuleList),
            sum(tensor.nbytes for owner, tensor in tensors if will_be_mapped or is_in_file(owner, tensor)),
        )
        for path, tensors in divide(model, role).items()
    )
