"""What the user allows a placement, and what that comes to on this machine."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from ..common.errors import InputError
from ..common.sizes import parse_size
from . import card as cards
from . import system
from .card import Card
from .scheduler import scheduler_of

MaxMemory = Mapping[int | str, int | str]

_USABLE_SHARE = 0.75  # Of the machine's memory, for weights.
_UNIFIED_CPU_SHARE = 16  # Weights that stream from a file keep their scales and norms in memory.


@dataclass(frozen=True)
class Settings:
    max_memory: MaxMemory | None = None
    offload_folder: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        parse_limits(self.max_memory)
        if not isinstance(self.offload_folder, str | os.PathLike | None):
            raise InputError(f"offload_folder is a path, not {self.offload_folder!r}.")
        # They are used again later, when the caller's dict or the working directory may have changed.
        object.__setattr__(self, "max_memory", None if self.max_memory is None else dict(self.max_memory))
        if self.offload_folder is not None:
            object.__setattr__(self, "offload_folder", Path(self.offload_folder).expanduser().absolute())


@dataclass(frozen=True)
class Limits:
    card: Card | None
    gpu: int
    """For the pipeline's weights and activations."""
    cpu: int
    """For its weights in CPU memory."""


def parse_limits(max_memory: MaxMemory | None) -> tuple[dict[int, int], int | None]:
    """The limits by GPU, and the CPU's."""
    if not isinstance(max_memory, Mapping | None):
        raise InputError(f"max_memory is a dict such as {{0: '8GiB', 'cpu': '24GiB'}}, not {max_memory!r}.")
    gpus, cpu = {}, None
    for key, size in (max_memory or {}).items():
        if key == "cpu":
            cpu = parse_size(size)
        elif str(key).removeprefix("cuda:").isdecimal():
            gpus[int(str(key).removeprefix("cuda:"))] = parse_size(size)
        elif key not in ("disk", "mps"):
            raise InputError(f"max_memory takes a GPU's number or 'cpu' as a key, not {key!r}.")
    return gpus, cpu


def take_limits(max_memory: MaxMemory | None, held: Iterable[torch.Tensor] = ()) -> Limits:
    """What is given, or else what is free, on one GPU.

    The pipeline's own tensors, `held`, count as free. So do the placed weights on the GPU, since they make way.
    """
    (gpus, cpu), held, mappings = parse_limits(max_memory), list(held), system.Mappings()
    # Weights that are mapped from a file count as available already.
    in_memory = sum(tensor.nbytes for tensor in held if tensor.is_cpu and not mappings.file_at(tensor.data_ptr()))
    index = max(gpus, key=gpus.__getitem__, default=None)
    if (card := cards.find_card(index)) is None:
        return Limits(None, 0, system.spare_memory() + in_memory if cpu is None else cpu)
    scheduler = scheduler_of(card)
    with scheduler.lock:
        placed = {
            id(tensor) for member in scheduler.members for part in member.resident_parts for tensor in part.tensors
        }
        own = sum(tensor.nbytes for tensor in held if card.holds(tensor) and id(tensor) not in placed)
        free = card.capacity() - max(scheduler.unplaced_bytes() - own, 0)
    if not card.is_unified:
        gpu = free if index is None else min(free, gpus[index])
        return Limits(card, gpu, system.spare_memory() + in_memory if cpu is None else cpu)
    shared = free + in_memory
    gpu = shared - min(shared // _UNIFIED_CPU_SHARE, shared if cpu is None else cpu)
    gpu = gpu if index is None else min(gpu, gpus[index])
    return Limits(card, gpu, shared - gpu if cpu is None else min(cpu, shared - gpu))


def machine_limits(max_memory: MaxMemory | None) -> Limits:
    """What is given, or else what the machine has, whatever is in use now."""
    gpus, cpu = parse_limits(max_memory)
    index, usable = max(gpus, key=gpus.__getitem__, default=None), int(_USABLE_SHARE * system.total_memory())
    if (card := cards.find_card(index)) is None:
        return Limits(None, 0, usable if cpu is None else cpu)
    whole = usable if card.is_unified else card.total - system.driver_margin()
    gpu = whole if index is None else min(whole, gpus[index])
    if card.is_unified:
        return Limits(card, gpu, whole - gpu if cpu is None else min(cpu, whole - gpu))
    return Limits(card, gpu, usable if cpu is None else cpu)


def tensors_of(models: Iterable[nn.Module]) -> list[torch.Tensor]:
    tensors = (tensor for model in models for tensor in (*model.parameters(), *model.buffers()))
    return list({id(tensor): tensor for tensor in tensors if not tensor.is_meta}.values())
