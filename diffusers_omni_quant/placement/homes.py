"""Gives each part of a pipeline its home, as it finishes loading or all at once."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch import nn

from ..common.cpu_memory import return_freed_memory, to_host
from ..common.sizes import size_text
from .activations import Appetite
from .budget import Home, Layouts, assign_homes, fits_whole
from .card import Limits
from .copies import Copy, InFile, InFolder, InMemory
from .layout import REST, Layout, divide, own_tensors, parts_of, role_of
from .streaming import Unit

Key = tuple[str, str]  # A model's name and a part's path.
Held = Sequence[tuple[nn.Module, torch.Tensor]]

_COPYING_THREADS = 8  # Filling fresh memory is bound by page faults, which threads take side by side.
_MOST_STRANDED = 0.03  # Of the limit. It counts against the limit, and the ring and arriving weights cannot use it.
_LARGE_LOSS = 0.1


def layout_of(name: str, model: nn.Module, will_be_mapped: bool = False) -> Layout:
    role = role_of(name, model)
    appetite = Appetite(model, role)
    return Layout(role, parts_of(name, model, role, will_be_mapped), appetite.of(appetite.typical))


class Homes:
    def __init__(self, layouts: Layouts, limits: Limits, folder: str | os.PathLike[str] | None) -> None:
        assert limits.card is not None
        self.limits, self.card, self.folder = limits, limits.card, None if folder is None else Path(folder).expanduser()
        self.is_whole = fits_whole(layouts, limits.gpu)
        homes = assign_homes(layouts, limits.gpu, limits.host, folder is not None)
        self._homes = {(part.model, part.path): home for part, home in homes.items()}
        self.units: dict[Key, Unit] = {}

    def _copy(self, unit: Unit, home: Home) -> Copy:
        if home is Home.FOLDER:
            assert self.folder is not None
            return InFolder(unit.tensors, self.folder)
        if home is Home.FILE:
            return InFile(unit.tensors, [each if each and each.is_current() else None for each in unit.extents])
        return InMemory(unit.tensors, self.card)

    def _move_in(self, unit: Unit, home: Home) -> None:
        with torch.inference_mode(False):
            if home is Home.GPU:
                unit.make_resident()
                unit.await_arrival()
            else:
                unit.copy = self._copy(unit, home)
                unit.leave()

    def evict(self, key: Key) -> None:
        """A part that was never expected to leave, as for a larger call than any before, is copied out this once."""
        unit = self.units[key]
        if unit.copy is None:
            unit.await_arrival()
            used = sum(each.size for each in self.units.values() if isinstance(each.copy, InMemory))
            if used + unit.size <= self.limits.host or not (any(unit.extents) or self.folder):
                self._homes[key] = Home.MEMORY
            else:
                self._homes[key] = Home.FILE if any(unit.extents) else Home.FOLDER
            unit.copy = self._copy(unit, self._homes[key])
        unit.leave()

    def settle(self, models: Mapping[str, nn.Module]) -> bool:
        """Bring home each part that is new or has changed, and tell whether there was one."""
        parts = {
            (n, path): held for n, model in models.items() for path, held in divide(model, role_of(n, model)).items()
        }
        for key in [key for key in self.units if key[0] in models and key not in parts]:
            del self.units[key]
        changed = [key for key, held in parts.items() if key not in self.units or not self.units[key].is_intact(held)]

        def move_in(key: Key) -> None:
            self._replace(key, parts.pop(key))

        # The GPU is emptied before it is filled. Uploads free host memory, so they run beside the copies there.
        is_leaving = {
            key: self._homes.get(key) is not Home.GPU and self.card.holds(parts[key][0][1])
            for key in changed
            if parts[key]
        }
        with ThreadPoolExecutor(_COPYING_THREADS) as pool:
            for wave in (True, False):
                list(pool.map(move_in, [key for key in changed if is_leaving.get(key, False) is wave]))
        if changed:
            return_freed_memory()
        return bool(changed)

    def repack(self) -> None:
        """The hosts load a model into one large allocation, none of which is freed while anything stays in it."""
        if self.card.stranded() <= _MOST_STRANDED * self.limits.gpu:
            return
        staying = [unit for unit in self.units.values() if unit.is_resident]
        with torch.inference_mode(False):
            for unit in staying:
                unit.point_at([to_host(tensor.data) for tensor in unit.tensors])
            self.card.release_workspaces()
            self.card.release_cache()
            for unit in staying:
                unit.point_at([self.card.into_gaps(tensor.data) for tensor in unit.tensors])
        return_freed_memory()
        if (stranded := self.card.stranded()) > _LARGE_LOSS * self.limits.gpu:
            warnings.warn(
                f"{size_text(stranded)} of GPU memory cannot hold weights, since torch keeps it around other tensors. "
                "Delete those, or load the pipeline with device_map='auto' and this max_memory.",
                stacklevel=2,
            )

    def _replace(self, key: Key, held: Held) -> None:
        unit = Unit(held, self.card)
        self._move_in(unit, self._homes.get(key, Home.MEMORY))
        self.units[key] = unit

    def while_loading(self, name: str, model: nn.Module) -> Callable[[str], None]:
        """A function to call with each tensor's name before it is loaded. It settles a part once that is whole."""
        paths = {path for path in divide(model, role_of(name, model)) if path != REST}
        unfinished: set[str] = set()

        def before(tensor_name: str) -> None:
            pieces = tensor_name.split(".")
            current = next((path for end in range(len(pieces)) if (path := ".".join(pieces[:end])) in paths), None)
            for path in unfinished - {current}:
                held = [(owner, t) for owner in model.get_submodule(path).modules() for t in own_tensors(owner)]
                if not any(tensor.is_meta for _, tensor in held):
                    unfinished.remove(path)
                    self._replace((name, path), held)
                    return_freed_memory()
            unfinished.update([current] if current else [])

        return before
