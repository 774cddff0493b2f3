"""Gives the GPU to the model that is running: makes room for its call, and streams what of it is not resident."""

from __future__ import annotations

import contextlib
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from ..common.sizes import size_text
from ..layers import LowRank, QuantizedLinear
from .activations import Appetite
from .budget import Turn, leaders, least_room, plan_turn
from .homes import Homes, Key, layout_of
from .layout import REST, Role
from .streaming import Ring, Unit

_GROWTH = 1.5  # Of a reserve that fell short.
_SMALLEST_GROWTH = 2**26
_VAE_SAVINGS = {"use_slicing": "one picture at a time", "use_tiling": "in tiles, which can leave faint seams"}


class CallTooLargeError(torch.OutOfMemoryError):
    """No placement of the weights leaves this call the room that it needs."""


class Turns:
    """Refers to the models weakly. They refer to it, so the last one to go frees all its memory."""

    def __init__(self, models: Mapping[str, nn.Module], homes: Homes) -> None:
        self.models, self.homes, self.card = weakref.WeakValueDictionary(models), homes, homes.card
        self.notes: dict[str, str] = {}
        self.last_turns: dict[str, Turn] = {}
        self.running: str | None = None
        self._raised: dict[tuple[Any, ...], int] = {}
        self._adapters: dict[str, tuple[str, ...]] = {}
        self._leader: str | None = None
        self._reserve = 0
        self._ring: Ring | None = None
        self._own: list[Key] = []
        self._keys: dict[Unit, Key] = {}
        self._cycles = False
        self._survey()

    def _survey(self) -> None:
        models = dict(self.models)
        self.layouts = {name: layout_of(name, model) for name, model in models.items()}
        self._appetites = {name: Appetite(model, self.layouts[name].role) for name, model in models.items()}
        self._successors: dict[Key | None, Key | None] = {}
        self._last: Key | None = None

    def forget(self, name: str) -> None:
        """The model is gone."""
        self.end_turn()
        self.layouts.pop(name, None)
        self.homes.units = {key: unit for key, unit in self.homes.units.items() if key[0] != name}

    def end_turn(self) -> None:
        self._leader, self._ring, self._keys = None, None, {}

    def keep_one_copy(self) -> None:
        """For code that is about to change weights in place, and would leave a second copy stale."""
        self.end_turn()
        for unit in self.homes.units.values():
            if unit.copy is not None:
                unit.leave()
            unit.await_arrival()

    def run(self, name: str, method: str, call: Callable[[], Any], arguments: Any) -> Any:
        """One call of a model from outside. If it runs out of memory, it is repeated with more room."""
        leaves = tree_leaves(arguments)
        count = self._appetites[name].count([each for each in leaves if isinstance(each, torch.Tensor)], method)
        # An attention cache would be filled twice.
        may_repeat = not any(hasattr(each, "get_seq_length") for each in leaves)
        most = self.homes.limits.gpu - least_room(self.layouts, self._leader_for(name))
        savings = self._savings(name, leaves)
        for saving, is_last in zip(savings, [False] * (len(savings) - 1) + [True], strict=True):
            key = (name, method, count, saving)
            reserve = self._raised.get(key) or self._appetites[name].of(count // 4 ** len(saving))
            if not is_last and reserve > _GROWTH * most:
                continue
            while True:
                with contextlib.suppress(torch.OutOfMemoryError), self._saving(name, saving):
                    return self._attempt(name, min(reserve, most), call)
                # Out of the `with`, the failed attempt's tensors are free.
                was_all, reserve = reserve >= most, max(int(reserve * _GROWTH), reserve + _SMALLEST_GROWTH)
                self._raised[key] = max(reserve, 2 * most) if was_all and not is_last else reserve
                self._reset_caches(name)
                if was_all or not may_repeat:
                    break
        needed = self.homes.limits.gpu - most + max(self._appetites[name].of(count), int(most * 1.1))
        raise CallTooLargeError(
            f"This call of {name} needs about {size_text(needed)} of GPU memory even with its weights streamed, and "
            f"{size_text(self.homes.limits.gpu)} is allowed. Ask for a smaller picture, batch or video, or raise "
            "max_memory with fit(). The pipeline is still usable."
        )

    def _attempt(self, name: str, reserve: int, call: Callable[[], Any]) -> Any:
        limits = self.homes.limits
        try:
            self.running = name
            # A graph would hold on to weights that the ring overwrites.
            with self.card.capped(limits.others + limits.gpu), torch.no_grad():
                self._take_turn(name, reserve)
                self.homes.units[name, REST].await_arrival()
                return call()
        except BaseException:
            self.end_turn()
            for unit in self.homes.units.values():
                if not unit.is_resident and unit.copy is not None:
                    unit.leave()
            raise
        finally:
            self.running = None

    def _savings(self, name: str, inputs: list[Any]) -> list[tuple[str, ...]]:
        """The ways to run a model, from the exact to the frugal. Each names a VAE's switches."""
        model, switches = self.models[name], []
        if self.layouts[name].role is Role.VAE:
            is_batch = any(isinstance(each, torch.Tensor) and each.ndim > 3 and len(each) > 1 for each in inputs)
            switches = [s for s in _VAE_SAVINGS if getattr(model, s, None) is False and (is_batch or s == "use_tiling")]
        return [tuple(switches[:end]) for end in range(len(switches) + 1)]

    @contextlib.contextmanager
    def _saving(self, name: str, switches: tuple[str, ...]) -> Iterator[None]:
        model = self.models[name]
        vars(model).update(dict.fromkeys(switches, True))
        try:
            yield
        finally:
            vars(model).update(dict.fromkeys(switches, False))
        self.notes.pop(name, None)
        if switches:
            self.notes[name] = f"its last call ran {_VAE_SAVINGS[switches[-1]]}"
            warnings.warn(
                f"{name} does not fit the GPU at this size, so it ran {_VAE_SAVINGS[switches[-1]]}.", stacklevel=2
            )

    def _reset_caches(self, name: str) -> None:
        """A step cache has seen half a step."""
        if reset := getattr(self.models[name], "_reset_stateful_cache", None):
            reset()

    def _leader_for(self, name: str) -> str:
        if name in leaders(self.layouts):
            return name
        denoisers = [each for each, layout in self.layouts.items() if layout.role is Role.DENOISER]
        return self._leader if self._leader in denoisers else denoisers[0]

    def _take_turn(self, name: str, reserve: int) -> None:
        leader, adapters = self._leader_for(name), tuple(getattr(self.models[name], "peft_config", ()))
        # Guided and unguided passes differ a little, as do a ControlNet and its denoiser. They share one plan.
        suffices = reserve <= self._reserve and (name != leader or self._reserve <= _GROWTH * reserve)
        if leader == self._leader and suffices and adapters == self._adapters.get(name):
            return
        self.end_turn()
        with torch.inference_mode(False):
            self._adopt_changes(plan_turn(self.layouts, leader, 0).members)
            self._adapters |= {each: tuple(getattr(model, "peft_config", ())) for each, model in self.models.items()}
            self._arrange(leader, reserve)
        self._leader, self._reserve = leader, reserve

    def _adopt_changes(self, names: tuple[str, ...]) -> None:
        models = {name: self.models[name] for name in names}
        for layer in (each for model in models.values() for each in model.modules()):
            if isinstance(layer, QuantizedLinear) and layer.low_rank:  # No parameters, so they stay on the GPU.
                device = self.card.device
                layer.low_rank = [
                    LowRank(down.to(device), up.to(device), factor) for down, up, factor in layer.low_rank
                ]
        if self.homes.settle(models):
            self._survey()

    def _arrange(self, leader: str, reserve: int) -> None:
        units, limits = self.homes.units, self.homes.limits
        ours = sum(unit.size for unit in units.values() if unit.is_resident)
        room = limits.gpu - max(self.card.allocated() - ours - limits.others, 0) - reserve
        turn = self.last_turns[leader] = plan_turn(self.layouts, leader, room)
        resident = {(part.model, part.path) for part in turn.resident}
        leaving = [key for key, unit in units.items() if unit.is_resident and key not in resident]
        own = [(part.model, part.path) for member in turn.members for part in self.layouts[member].parts]
        arriving = [key for key in own if key in resident and not units[key].is_resident]
        for key in leaving:
            self.homes.evict(key)
        if leaving or arriving:  # Or weights would be cut from large cached segments, and keep those from being freed.
            self.card.release_cache()
        for key in arriving:
            units[key].make_resident()
        self._own, self._keys = own, {units[key]: key for key in own}
        self._last, self._cycles = None, self.layouts[leader].role is Role.DENOISER
        if any(key not in resident for key in own):
            self._ring = Ring(turn.ring, self.card)
            self._ring.fill(self._predict, None)

    def _predict(self, after: Unit | None) -> Unit | None:
        """The next streamed unit: as in the last call or, before there was one, as the model lists them."""
        key = None if after is None else self._keys[after]
        for _ in self._own:
            index = 0 if key is None else self._own.index(key) + 1
            if index == len(self._own) and not self._cycles:
                return None
            seen = self._successors.get(key)
            key = seen if seen in self._own else self._own[index % len(self._own)]
            if not self.homes.units[key].is_resident:
                return self.homes.units[key]
        return None

    def use(self, key: Key, call: Callable[[], Any]) -> Any:
        """One call of a block, or of a large layer, within a turn."""
        unit, ring = self.homes.units.get(key), self._ring
        if unit is None:
            return call()
        self._successors[self._last], self._last = key, key
        if unit.is_resident:
            unit.await_arrival()
            return call()
        assert ring is not None
        ring.lend(unit)
        ring.fill(self._predict, unit)
        result = call()
        ring.take_back(unit)
        ring.fill(self._predict, unit)
        return result

    def is_in_turn(self, name: str) -> bool:
        return self.running is not None and self._leader is not None and name in self.last_turns[self._leader].members
