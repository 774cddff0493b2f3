"""What stands in for a block's `forward`: a faster way where that applies, and the stock forward otherwise."""

from __future__ import annotations

import functools
import inspect
import warnings
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as module_internals

from ..common.forwards import class_forward, replace_forward
from ..layers.backlink import Backlink
from .replay import Replays

ATTRIBUTE = "_fused_forward"  # Hooks wrap `forward` itself, and hide what it was.


class BlockForward:
    """The block's class stays the library's, since caches and compilation look blocks up by it."""

    has_backward = False

    def __init__(self, block: nn.Module) -> None:
        self.owner, self.replays = Backlink(block), Replays()
        self.__signature__ = inspect.signature(class_forward(block))
        self._traceable = type(block).forward  # Dynamo cannot look it up on the classes that diffusers marks.
        self.may_replay = True
        self.fixed_obstacle: str | None = None
        self.last_call_obstacle: str | None = None

    def install(self) -> None:
        """Hooks that the block has, such as a step cache's, go on to wrap this."""
        block = self.owner.module
        vars(block)[ATTRIBUTE] = self
        if not replace_forward(block, class_forward(block), self):
            self.fixed_obstacle = "the block's forward was replaced"

    def remove(self) -> None:
        block = self.owner.module
        self.fixed_obstacle = "unfused"  # A wrapper of the user's may still hold it.
        self.replays.clear()
        replace_forward(block, self, class_forward(block))
        del vars(block)[ATTRIBUTE]

    def obstacle(self, device: torch.device) -> str | None:
        """Why the stock forward runs whatever the arguments are."""
        if module_internals._global_forward_hooks or module_internals._global_forward_pre_hooks:
            return "global module hooks"
        return self.fixed_obstacle

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            result = self._traced(args, kwargs)
        else:
            self.last_call_obstacle = None
            result = self._eager(args, kwargs)
        return self._stock(args, kwargs) if isinstance(result, str) else result

    def _traced(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Under the user's own `torch.compile`."""
        return self._stock(args, kwargs)

    def _eager(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self.may_replay:
            return self._guarded(args, kwargs)
        return self.replays.run(self.owner.module, self._guarded, args, kwargs)

    def _guarded(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The result, or the reason why there is none."""
        if (x := main_input(args, kwargs)) is None:
            return "no tensor is given"
        if obstacle := self.obstacle(x.device):
            return obstacle
        is_served = not torch.is_grad_enabled() or (self.has_backward and not torch.compiler.is_compiling())
        result = self._attempt(x, args, kwargs) if is_served else "gradients are enabled"
        if isinstance(result, str) and not torch.compiler.is_compiling():
            self.last_call_obstacle = result
        return result

    def _attempt(self, x: torch.Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The faster way, for a call whose main input is `x`. It returns a string, the reason, to decline."""
        raise NotImplementedError

    def _stock(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        block = self.owner.module
        forward = self._traceable if torch.compiler.is_compiling() else type(block).forward
        return forward(block, *args, **kwargs)


def main_input(args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Tensor | None:
    for each in (*args, kwargs.get("hidden_states"), kwargs.get("x"), *kwargs.values()):
        if isinstance(each, torch.Tensor):
            return each
    return None


@functools.cache
def warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=2)
