"""Decides which parts are on the GPU in each model's turn, and where the others wait. It is arithmetic alone."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum

from ..common.errors import InputError
from ..common.sizes import size_text
from .footprint import Footprint
from .parts import REST, Part
from .roles import Role

Footprints = Mapping[str, Footprint]

_GOLDEN = (5**0.5 - 1) / 2


class Home(Enum):
    GPU = "GPU"
    MEMORY = "CPU memory"
    FILE = "its file"
    FOLDER = "offload_folder"


@dataclass(frozen=True)
class TurnPlan:
    members: tuple[str, ...]
    """The models that run in it."""
    resident: frozenset[Part]
    ring: int
    """The bytes through which the members' other parts pass."""

    @property
    def size(self) -> int:
        return self.ring + sum(part.size for part in self.resident)


def running_with(footprints: Footprints, name: str) -> tuple[str, ...]:
    helpers = (other for other, footprint in footprints.items() if footprint.role is Role.HELPER)
    return (name, *helpers) if footprints[name].role is Role.DENOISER else (name,)


def by_claim(footprint: Footprint) -> list[Part]:
    """Any start of this order leaves out evenly spread bytes, whose copies then hide behind the blocks' compute."""
    blocks = [part for part in footprint.parts if part.is_block]
    spread = sorted(range(len(blocks)), key=lambda index: -((index + 1) * _GOLDEN % 1) * blocks[index].size)
    return [part for part in footprint.parts if not part.is_block] + [blocks[index] for index in spread]


def _needed(footprints: Footprints, name: str) -> list[Part]:
    """What has to be resident in that model's turn."""
    rests = (p for member in running_with(footprints, name) for p in footprints[member].parts if p.path == REST)
    return list(dict.fromkeys([*rests, *(part for each in footprints.values() for part in each.staying)]))


def least_room(footprints: Footprints, name: str) -> int:
    """For the weights of that model's turn, with all of them streamed that can be."""
    needed = set(_needed(footprints, name))
    parts = (part for member in running_with(footprints, name) for part in footprints[member].parts)
    return sum(part.size for part in needed) + max((part.size for part in parts if part not in needed), default=0)


def plan_turn(footprints: Footprints, name: str, room: int, goes_first: bool = False) -> TurnPlan:
    """Within `room`, or within `least_room` if that is more. With `goes_first`, any model pushes the others out."""
    members, room = running_with(footprints, name), max(room, least_room(footprints, name))
    own = [part for member in members for part in footprints[member].parts]
    # Only a denoiser runs often enough to push the others out.
    first = members if goes_first or footprints[name].role is Role.DENOISER else ()
    order = sorted(footprints, key=lambda each: (each not in first, footprints[each].role.value))
    needed = _needed(footprints, name)
    claims = list(dict.fromkeys([*needed, *(part for each in order for part in by_claim(footprints[each]))]))

    def within(limit: int) -> frozenset[Part]:
        totals = itertools.accumulate(part.size for part in claims)
        return frozenset(part for part, total in zip(claims, totals, strict=True) if total <= limit)

    if (resident := within(room)).issuperset(own):
        return TurnPlan(members, resident, 0)
    # Two blocks: one in use and one on its way.
    wanted = max(part.size * (2 if part.is_block else 1) for part in own if part not in needed)
    ring = min(wanted, room - sum(part.size for part in needed))
    return TurnPlan(members, within(room - ring), ring)


def leaders(footprints: Footprints) -> list[str]:
    """The models that have turns of their own."""
    has_denoiser = any(footprint.role is Role.DENOISER for footprint in footprints.values())
    return [name for name, footprint in footprints.items() if footprint.role is not Role.HELPER or not has_denoiser]


def typical_turns(footprints: Footprints, gpu: int) -> dict[str, TurnPlan]:
    return {name: plan_turn(footprints, name, gpu - footprints[name].activations) for name in leaders(footprints)}


def streamed_in(turns: Mapping[str, TurnPlan], footprints: Footprints, name: str) -> int:
    """The bytes of a model that pass through the ring in its turn."""
    turn = next(turn for turn in turns.values() if name in turn.members)
    return sum(part.size for part in footprints[name].parts if part not in turn.resident)


def assign_homes(footprints: Footprints, gpu: int, cpu: int, has_folder: bool) -> dict[Part, Home]:
    """A part lives on the GPU alone if every typical turn has room for it. The others have a copy that never moves."""
    for name in leaders(footprints):
        if (needed := least_room(footprints, name)) > gpu:
            raise InputError(
                f"{name} needs at least {size_text(needed)} of GPU memory for its weights, with all its blocks "
                f"streamed, and {size_text(gpu)} is allowed. Raise max_memory, or choose a smaller type."
            )
    turns = typical_turns(footprints, gpu).values()
    parts = [
        part for footprint in sorted(footprints.values(), key=lambda each: each.role.value) for part in footprint.parts
    ]
    homes = {part: Home.GPU for part in parts if all(part in turn.resident for turn in turns)}
    away = [part for part in parts if part not in homes]

    def least(part: Part) -> int:
        return 0 if has_folder else part.size - part.in_file

    if (spare := cpu - sum(map(least, away))) < 0:
        raise InputError(
            f"The weights that do not fit the GPU need {size_text(cpu - spare)} of CPU memory, and "
            f"{size_text(cpu)} is allowed. Give an offload_folder, load a quantized file, whose "
            "weights can be read from it as they are needed, or choose a smaller type."
        )
    for part in away:
        remainder = part.size - part.in_file
        if part.size - least(part) <= spare:
            homes[part], spare = Home.MEMORY, spare - (part.size - least(part))
        elif not has_folder or (part.in_file and remainder <= spare):
            homes[part], spare = Home.FILE, spare - (remainder - least(part))
        else:
            homes[part] = Home.FOLDER
    return homes


def host_bytes(homes: Mapping[Part, Home]) -> int:
    held = {Home.MEMORY: lambda part: part.size, Home.FILE: lambda part: part.size - part.in_file}
    return sum(held[home](part) for part, home in homes.items() if home in held)
