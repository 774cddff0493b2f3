"""Changes what a module computes while keeping the hooks that have wrapped its `forward`."""

from __future__ import annotations

import types
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

Forward = Callable[..., Any]


def class_forward(module: nn.Module) -> Forward:
    return types.MethodType(type(module).forward, module)


def diffusers_hooks(module: nn.Module) -> dict[str, Any]:
    """Those that diffusers has put on this module itself, such as a step cache's, by name."""
    return getattr(vars(module).get("_diffusers_hook"), "hooks", {})


def replace_forward(module: nn.Module, old: Forward, new: Forward) -> bool:
    """Have `new` run where `old` did. False if that is inside a wrapper that neither diffusers nor accelerate made."""
    vars(module).setdefault("forward", old)
    callers = [(module, "forward"), (module, "_old_forward")]
    callers += [(hook.fn_ref, key) for hook in diffusers_hooks(module).values() for key in vars(hook.fn_ref)]
    callers = [(owner, key) for owner, key in callers if vars(owner).get(key) == old]
    signatures = [(wrapper, "__wrapped__") for wrapper in _wrappers(module.forward) if wrapper.__wrapped__ == old]
    for owner, key in callers and callers + signatures:
        vars(owner)[key] = new
    if module.forward == class_forward(module):
        del module.forward
    return bool(callers)


def _wrappers(forward: Any) -> Iterator[Any]:
    while not isinstance(forward, types.MethodType) and hasattr(forward, "__wrapped__"):
        yield forward
        forward = forward.__wrapped__
