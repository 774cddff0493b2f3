"""Gives each layer the type that makes the total error least within a size."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from .. import ggml
from ..common.errors import InputError
from ..common.sizes import size_text
from ..ggml.writer import may_be_narrow
from ..planning.blueprint import Blueprint
from ..weights.checkpoints.renaming import file_groups

_STEPS = 2**16  # Of size, in the search.
_FILE_HEADER, _TENSOR_HEADER = 256, 112  # With padding, and room for a published name that is longer than the model's.


def cheapest_choice(sizes: Sequence[Sequence[int]], costs: Sequence[Sequence[float]], room: int) -> list[int]:
    """An option for each item, such that their sizes fit `room` and their costs are least. The smallest must fit."""
    extras = [[size - min(options) for size in options] for options in sizes]
    spare = min(room - sum(map(min, sizes)), sum(map(max, extras)) * 2)
    unit = max(math.gcd(*(extra for options in extras for extra in options)), -(-spare // _STEPS), 1)
    steps = [[-(-extra // unit) for extra in options] for options in extras]
    least, choices = np.zeros(spare // unit + 1), []  # The least cost so far, within each number of steps.
    for options, prices in zip(steps, costs, strict=True):
        totals = np.full((len(options), len(least)), np.inf)
        for total, step, price in zip(totals, options, prices, strict=True):
            total[step:] = least[: max(len(least) - step, 0)] + price
        least = totals.min(0)
        choices.append(totals.argmin(0).astype(np.uint8))
    chosen, left = [], len(least) - 1
    for options, choice in zip(reversed(steps), reversed(choices), strict=True):
        chosen.append(int(choice[left]))
        left -= options[chosen[-1]]
    return chosen[::-1]


def fixed_bytes(blueprint: Blueprint, layers: Sequence[str]) -> int:
    """All but the weights of `layers`, in memory or in an exported file, whichever takes more."""
    packed, state = {f"{name}.weight" for name in layers}, blueprint.model.state_dict()
    in_memory, in_file = 0, _FILE_HEADER
    for name, shape in blueprint.shapes.items():
        in_file += len(name) + _TENSOR_HEADER
        if name in packed:
            in_memory += 4 * shape[0]  # An 8-bit product has a scale for each row.
        else:
            in_memory += math.prod(shape) * state[name].itemsize
            in_file += math.prod(shape) * (state[name].itemsize if may_be_narrow(name, shape) else 4)
    return max(in_memory, in_file)


class Budget:
    """Making one needs no weights, and raises if the size cannot be met."""

    def __init__(self, blueprint: Blueprint, layers: Sequence[str], size: int) -> None:
        shapes = {name: blueprint.shapes[f"{name}.weight"] for name in layers}
        # What published files fuse has one type, or it could not be exported packed.
        groups = (parts for _, parts, _ in file_groups(list(blueprint.layers), blueprint.family))
        self._groups = [packed for parts in groups if (packed := [name for name in parts if name in shapes])]
        self.types = {
            name: [kind for kind in ggml.ENCODABLE if ggml.fitting_type(kind, columns) == kind]
            for name, (_, columns) in shapes.items()
        }
        self._sizes = [
            [sum(shapes[n][0] * ggml.row_bytes(kind, shapes[n][1]) for n in group) for kind in self.types[group[0]]]
            for group in self._groups
        ]
        fixed = fixed_bytes(blueprint, layers)
        self._room = size - fixed
        if size < (least := fixed + sum(map(min, self._sizes))):
            raise InputError(
                f"{blueprint.name} cannot be made as small as {size_text(size)}. "
                f"The smallest size is {least} bytes, about {size_text(least)}."
            )

    def best_types(self, costs: Mapping[str, Mapping[str, float]]) -> dict[str, str]:
        """`costs` has each layer's error under each of its `types`."""
        summed = [[sum(costs[name][kind] for name in group) for kind in self.types[group[0]]] for group in self._groups]
        chosen = zip(self._groups, cheapest_choice(self._sizes, summed, self._room), strict=True)
        return {name: self.types[name][index] for group, index in chosen for name in group}
