"""Decides which parts are on the GPU in each model's turn, and where the others wait. It is arithmetic alone."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum

from ..common.errors import InputError
from ..common.sizes import size_text
from .layout import REST, Layout, Part, Role

Layouts = Mapping[str, Layout]

_GOLDEN = (5**0.5 - 1) / 2
_LARGE_CALL = 4  # Times a typical one. With room for that, nothing needs watching.


class Home(Enum):
    GPU = "GPU"
    MEMORY = "host memory"
    FILE = "its file"
    FOLDER = "offload_folder"


@dataclass(frozen=True)
class Turn:
    members: tuple[str, ...]
    """The models that run in it."""
    resident: frozenset[Part]
    ring: int
    """The bytes through which the members' other parts pass."""

    @property
    def size(self) -> int:
        return self.ring + sum(part.size for part in self.resident)


def _members(layouts: Layouts, name: str) -> tuple[str, ...]:
    helpers = (other for other, layout in layouts.items() if layout.role is Role.HELPER)
    return (name, *helpers) if layouts[name].role is Role.DENOISER else (name,)


def _by_claim(layout: Layout) -> list[Part]:
    """Any start of this order leaves out evenly spread bytes, whose copies then hide behind the blocks' compute."""
    blocks = [part for part in layout.parts if part.is_block]
    spread = sorted(range(len(blocks)), key=lambda index: -((index + 1) * _GOLDEN % 1) * blocks[index].size)
    return [part for part in layout.parts if not part.is_block] + [blocks[index] for index in spread]


def least_room(layouts: Layouts, name: str) -> int:
    """For the weights of that model's turn, with all of them streamed that can be."""
    parts = [part for member in _members(layouts, name) for part in layouts[member].parts]
    return sum(p.size for p in parts if p.path == REST) + max((p.size for p in parts if p.path != REST), default=0)


def plan_turn(layouts: Layouts, name: str, room: int) -> Turn:
    """Within `room`, or within `least_room` if that is more."""
    members, room = _members(layouts, name), max(room, least_room(layouts, name))
    own = [part for member in members for part in layouts[member].parts]
    # Only a denoiser runs often enough to push the others out.
    first = members if layouts[name].role is Role.DENOISER else ()
    order = sorted(layouts, key=lambda each: (each not in first, layouts[each].role.value))
    needed = [part for part in own if part.path == REST]
    claims = list(dict.fromkeys([*needed, *(part for each in order for part in _by_claim(layouts[each]))]))

    def within(limit: int) -> frozenset[Part]:
        totals = itertools.accumulate(part.size for part in claims)
        return frozenset(part for part, total in zip(claims, totals, strict=True) if total <= limit)

    if (resident := within(room)).issuperset(own):
        return Turn(members, resident, 0)
    # Two blocks: one in use and one on its way.
    wanted = max(part.size * (2 if part.is_block else 1) for part in own if part.path != REST)
    ring = min(wanted, room - sum(part.size for part in needed))
    return Turn(members, within(room - ring), ring)


def leaders(layouts: Layouts) -> list[str]:
    """The models that have turns of their own."""
    has_denoiser = any(layout.role is Role.DENOISER for layout in layouts.values())
    return [name for name, layout in layouts.items() if layout.role is not Role.HELPER or not has_denoiser]


def typical_turns(layouts: Layouts, gpu: int) -> dict[str, Turn]:
    return {name: plan_turn(layouts, name, gpu - layouts[name].reserve) for name in leaders(layouts)}


def streamed_in(turns: Mapping[str, Turn], layouts: Layouts, name: str) -> int:
    """The bytes of a model that pass through the ring in its turn."""
    turn = next(turn for turn in turns.values() if name in turn.members)
    return sum(part.size for part in layouts[name].parts if part not in turn.resident)


def fits_whole(layouts: Layouts, gpu: int) -> bool:
    weights = sum(part.size for layout in layouts.values() for part in layout.parts)
    return weights + _LARGE_CALL * max((layout.reserve for layout in layouts.values()), default=0) <= gpu


def assign_homes(layouts: Layouts, gpu: int, host: int, has_folder: bool) -> dict[Part, Home]:
    """A part lives on the GPU alone if every typical turn has room for it. The others have a copy that never moves."""
    for name in leaders(layouts):
        if (needed := least_room(layouts, name)) > gpu:
            raise InputError(
                f"{name} needs at least {size_text(needed)} of GPU memory for its weights, with all its blocks "
                f"streamed, and {size_text(gpu)} is allowed. Raise max_memory, or choose a smaller type."
            )
    turns = typical_turns(layouts, gpu).values()
    parts = [part for layout in sorted(layouts.values(), key=lambda each: each.role.value) for part in layout.parts]
    homes = {part: Home.GPU for part in parts if all(part in turn.resident for turn in turns)}
    away = [part for part in parts if part not in homes]

    def least(part: Part) -> int:
        return 0 if has_folder else part.size - part.in_file

    if (spare := host - sum(map(least, away))) < 0:
        raise InputError(
            f"The weights that do not fit the GPU need {size_text(host - spare)} of host memory, and "
            f"{size_text(host)} is allowed. Give from_pretrained an offload_folder, load a quantized file, whose "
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
