"""Places a pipeline's models, hooks them if any weights have to move, and undoes that."""

from __future__ import annotations

import functools
import itertools
import os
import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from ..layers.backlink import Backlink
from .budget import streamed_in, typical_turns
from .card import Limits, MaxMemory, best_device, take_limits
from .homes import Homes, layout_of
from .layout import REST, Role
from .turns import Turns

_ATTRIBUTE = "_omni_quant_placement"
# `nn.Module` calls this in place of its hooks and forward if it is set. That puts ours outside what `compile` traces.
_CALL = "_compiled_call_impl"
_VAE_METHODS = ("encode", "decode")


@dataclass
class Placed:
    """What a placed model holds. A copy or a pickle of the model holds None."""

    name: str
    turns: Turns
    max_memory: MaxMemory | None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


def placed(model: Any) -> Placed | None:
    return vars(model).get(_ATTRIBUTE)


def placement_of(models: Iterable[Any]) -> Placed | None:
    """Models that are placed together share their limits and turns, so any one of them speaks for all."""
    return next(filter(None, map(placed, models)), None)


class _Hook:
    """Stands for a module's call, or for one of a VAE's methods."""

    def __init__(self, module: nn.Module, method: str, state: Placed, path: str | None) -> None:
        """`path` is the module's if it is a part that moves."""
        self.owner, self.method, self.state, self.path = Backlink(module), method, state, path
        self.inner: Callable[..., Any] | None = vars(module).get(method)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (getattr(type(self.owner.module), self.method), self.owner.module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module, name, turns = self.owner.module, self.state.name, self.state.turns
        inner = self.inner or functools.partial(
            getattr(type(module), "_call_impl" if self.method == _CALL else self.method), module
        )
        call = functools.partial(inner, *args, **kwargs)
        if self.path is not None:
            call = functools.partial(turns.use, (name, self.path), call)
        if turns.is_in_turn(name):
            return call()
        _hook(turns.models[name], self.state, only_blocks=True)  # Compiling a block replaces its hook.
        return turns.run(name, self.method, call, (args, kwargs))


def _hook(model: nn.Module, state: Placed, only_blocks: bool = False) -> None:
    """Pipelines also call a model's inner modules, so every module outside its blocks can start its turn."""
    layout = state.turns.layouts[state.name]
    paths = [part.path for part in layout.parts if part.path != REST]
    targets: list[tuple[nn.Module, str, str | None]] = [(model.get_submodule(path), _CALL, path) for path in paths]
    if not only_blocks:
        inside = tuple(f"{path}." for path in paths)
        outer = dict(model.named_modules())
        if layout.role is Role.VAE:
            outer = {"": model, **dict(model.named_children())}
            targets += [(model, method, None) for method in _VAE_METHODS if hasattr(model, method)]
        targets += [(module, _CALL, None) for path, module in outer.items() if not f"{path}.".startswith(inside)]
    for module, method, path in targets:
        if not isinstance(vars(module).get(method), _Hook):
            vars(module)[method] = _Hook(module, method, state, path)


def _unhook(model: nn.Module) -> None:
    for module, method in itertools.product(model.modules(), (_CALL, *_VAE_METHODS)):
        if isinstance(hook := vars(module).get(method), _Hook):
            del vars(module)[method]
            vars(module).update({method: hook.inner} if hook.inner else {})
    del vars(model)[_ATTRIBUTE]


def unplace(model: nn.Module, gather: bool = True) -> None:
    """Undo the placement that `model` is in. With `gather`, a model that is not wholly on the GPU goes to the CPU."""
    if (state := placed(model)) is None:
        return
    turns = state.turns
    turns.end_turn()
    for unit in turns.homes.units.values():
        unit.await_arrival()
    for name, each in list(turns.models.items()):
        _unhook(each)
        if gather and not all(unit.is_resident for key, unit in turns.homes.units.items() if key[0] == name):
            for unit in (u for key, u in turns.homes.units.items() if key[0] == name and u.copy is not None):
                unit.leave()
            nn.Module.to(each, "cpu")
    turns.homes.units.clear()
    turns.card.release_cache()


def is_movable(model: nn.Module) -> bool:
    """Another library's tensor subclasses are more than their `data`."""
    return all(type(parameter) is nn.Parameter for parameter in model.parameters())


def limits_for(models: Mapping[str, nn.Module], max_memory: MaxMemory | None) -> Limits:
    for state in filter(None, map(placed, models.values())):
        state.turns.end_turn()  # Its ring would count as someone else's memory.
    tensors = {id(t): t for model in models.values() for t in (*model.parameters(), *model.buffers()) if not t.is_meta}
    return take_limits(max_memory, tensors.values())


def place(
    models: Mapping[str, nn.Module],
    max_memory: MaxMemory | None,
    folder: str | os.PathLike[str] | None = None,
    homes: Homes | None = None,
) -> None:
    """`homes` are those that a load has begun to fill."""
    names: dict[nn.Module, str] = {}
    models = {name: model for name, model in models.items() if names.setdefault(model, name) == name}
    limits = limits_for(models, max_memory) if homes is None else homes.limits
    if limits.card is None:
        for model in models.values():
            model.to(best_device())
        return
    for model in (model for model in models.values() if not is_movable(model)):
        model.to(limits.card.device)
    models = {name: model for name, model in models.items() if is_movable(model)}
    earlier = [state.turns for model in models.values() if (state := placed(model))]
    if homes is None:  # This raises before anything has changed.
        folder = folder or next((turns.homes.folder for turns in earlier), None)
        homes = Homes({name: layout_of(name, model) for name, model in models.items()}, limits, folder)
    for turns in earlier:
        for model in list(turns.models.values()):
            unplace(model, gather=not set(turns.models.values()) <= set(models.values()))
    before = limits.card.allocated()
    homes.settle(models)
    limits.card.release_cache()
    if limits.card.allocated() < before:
        homes.repack()
    if homes.is_whole:
        for model in models.values():  # For what is no parameter, such as a fused adapter.
            nn.Module.to(model, limits.card.device)
        return
    turns = Turns(models, homes)
    for name, model in models.items():
        state = vars(model)[_ATTRIBUTE] = Placed(name, turns, max_memory)
        _hook(model, state)
        weakref.finalize(model, _forget, weakref.ref(turns), name).atexit = False


def _forget(reference: weakref.ref[Turns], name: str) -> None:
    if (turns := reference()) is not None:
        turns.forget(name)


def streamed_bytes(state: Placed) -> int:
    """In the model's last call or, before there was one, in a typical one."""
    layouts, known = state.turns.layouts, state.turns.last_turns
    current = {
        name: turn for name, turn in known.items() if name in layouts and layouts[name].parts[0] in turn.resident
    }
    return streamed_in(typical_turns(layouts, state.turns.homes.limits.gpu) | current, layouts, state.name)


def device_of(model: Any) -> torch.device | None:
    """Where a placed model runs, wherever its first parameter is now."""
    state = placed(model)
    return None if state is None else state.turns.card.device


def leave_room(models: Mapping[str, nn.Module], size: int) -> None:
    """Let the rest of the program take `size` more on the GPU, also during the calls of these models."""
    for homes in {state.turns.homes for state in filter(None, map(placed, models.values()))}:
        homes.limits = replace(homes.limits, others=homes.limits.others + size)
