"""Runs a block's fused forward when that computes what the stock one would, and the stock one otherwise."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ..common.private import private
from ..kernels.activate import activate
from ..kernels.gradients import NoGradientError
from ..kernels.norm import norm_modulate
from ..kernels.residual import gated_residual
from ..kernels.rope import norm_rope
from ..kernels.row_rope import row_rope
from ..layers.joined import JOINS, JoinedLinear
from .agreement import agree, kind_of, with_copied_caches
from .attention import dispatch_attention_fn
from .fingerprint import fingerprint
from .forward import BlockForward, warn_once
from .projection import is_hooked, projection_obstacle
from .recomputing import as_one_node, checkpoint_pass

Structure = tuple[tuple[str, type, "Structure"], ...]
# Without gradients, tracking a fused forward's views would take a tenth of a small block's time on the CPU.
_WITHOUT_VIEW_TRACKING = private(torch._C, "_AutoDispatchBelowADInplaceOrView", "quick views in fused blocks")


@dataclass(frozen=True)
class Fusion:
    block: str
    """The block's class name."""
    forward: Callable[..., Any]
    """Has the stock signature. For arguments that it does not cover, it returns the reason as a string."""
    replaces: tuple[str, ...]
    """The library's functions whose work `forward` does, as named in the block's module."""
    fingerprints: tuple[str, ...]
    """Those functions' fingerprints in the releases that `forward` is tested against."""
    processors: tuple[str, ...] = ()


def _structure(module: nn.Module) -> Structure:
    return tuple(
        (name, nn.Linear, ()) if isinstance(child, nn.Linear) else (name, type(child), _structure(child))
        for name, child in module.named_children()
    )


def _structure_obstacle(
    parent: nn.Module, structure: Structure, processors: tuple[str, ...], device: torch.device
) -> str | None:
    """The fused forward calls none of the inner modules, so each must still be what it was at load."""
    for name, kind, inner in structure:
        module = parent._modules.get(name)
        if module is None or (kind is not nn.Linear and type(module) is not kind):
            return f"{name} was replaced"
        if kind is nn.Linear:
            obstacle = projection_obstacle(module, device)
        elif is_hooked(module, device):
            obstacle = "hooks on inner modules"
        elif kind is nn.Dropout and module.training and module.p:
            obstacle = "dropout is on"
        else:
            obstacle = _attention_obstacle(module, processors) or _structure_obstacle(module, inner, processors, device)
        if obstacle:
            return obstacle
    return None


def _attention_obstacle(module: nn.Module, processors: tuple[str, ...]) -> str | None:
    if "processor" not in module.__dict__ and "processor" not in module._modules:
        return None
    found = type(module.processor)
    if found.__name__ not in processors or not found.__module__.startswith("diffusers."):
        return f"attention processor {found.__name__}"
    for name in JOINS:
        joined = module._modules.get(name)
        if joined is not None and (type(joined) is not JoinedLinear or is_hooked(joined)):
            return f"{name} was replaced or hooked"
    return None


@torch.compiler.assume_constant_result
def device_obstacle(device: torch.device) -> str | None:
    """The kernels' torch references are slower than the stock forward."""
    obstacles = (
        operation.obstacle(device) for operation in (activate, norm_modulate, gated_residual, norm_rope, row_rope)
    )
    return next(filter(None, obstacles), None)


class FusedForward(BlockForward):
    has_backward = True
    axes: tuple[int, ...] = (3,)
    """How many the input may have."""

    def __init__(self, block: nn.Module, fusion: Fusion) -> None:
        super().__init__(block)
        self.fusion, self.structure = fusion, _structure(block)
        is_unserved = fusion.processors and dispatch_attention_fn is None
        self.fixed_obstacle = "this diffusers has no attention dispatcher" if is_unserved else None
        # The kinds of arguments on which it has agreed with the stock forward. None if that is one that it knows.
        is_known = fingerprint(type(block), fusion.replaces) in fusion.fingerprints
        self.agreed: set[tuple[Any, ...]] | None = None if is_known else set()
        self._was_one_node = False

    def obstacle(self, device: torch.device) -> str | None:
        return (
            super().obstacle(device)
            or _structure_obstacle(self.owner.module, self.structure, self.fusion.processors, device)
            or device_obstacle(device)
        )

    def _traced(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._guarded(args, kwargs)

    def _eager(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not (torch.is_grad_enabled() and self.has_backward):
            return super()._eager(args, kwargs)
        block, result, current = self.owner.module, None, checkpoint_pass()
        # One node's backward pass runs outside the block's hooks, which may be what fetches its weights.
        is_bare = block.forward is self and not (block._forward_pre_hooks or block._forward_hooks)
        if self._was_one_node if current == "again" else (current and is_bare and self.may_replay):
            result = as_one_node(block, self._guarded, self.replays, (args, kwargs))
        if current != "again":
            self._was_one_node = result is not None
        return self._guarded(args, kwargs) if result is None else result

    def _attempt(self, x: torch.Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # With dynamic=True, Dynamo makes these numbers symbols, among which `in` finds none.
        if all(x.ndim != each for each in self.axes) or x.dtype == torch.float64 or x.numel() == 0:
            return "the input is empty, is float64 or has other axes"
        return self._fused(args, kwargs) if self.agreed is None else self._on_trial(args, kwargs)

    def _fused(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if torch.is_grad_enabled():
            try:
                return self.fusion.forward(self.owner.module, *args, **kwargs)
            except NoGradientError as error:
                return str(error)
        if _WITHOUT_VIEW_TRACKING is None or torch.compiler.is_compiling():
            return self.fusion.forward(self.owner.module, *args, **kwargs)
        with _WITHOUT_VIEW_TRACKING():
            return self.fusion.forward(self.owner.module, *args, **kwargs)

    def _on_trial(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The fused result, once it has agreed with the stock one for this kind of arguments, or else the reason."""
        block, changed = self.owner.module, f"this release's {self.fusion.block} is new to the fused forward"
        assert self.agreed is not None
        if torch.compiler.is_compiling():
            return _unfused(f"{changed}, which is not checked under torch.compile")
        if (kind := kind_of((args, kwargs))) in self.agreed:
            return self._fused(args, kwargs)
        with torch.no_grad():  # Checkpointing recomputes the call once the trial is over, and must find the same graph.
            try:
                result = with_copied_caches(functools.partial(self.fusion.forward, block), args, kwargs)
            except (AttributeError, TypeError, ValueError, IndexError):  # It has other arguments or modules by now.
                result = None
            if isinstance(result, str):
                return result
            stock = functools.partial(type(block).forward, block)
            agrees = result is not None and agree(result, with_copied_caches(stock, args, kwargs), (args, kwargs))
        if agrees:
            self.agreed.add(kind)
            return self._fused(args, kwargs)  # Again, since the trial filled only a cache's copy.
        self.fixed_obstacle = _unfused(f"{changed}, and computes something else")
        return self.fixed_obstacle


@torch.compiler.assume_constant_result
def _unfused(reason: str) -> str:
    warn_once(f"Running unfused, and slower: {reason}. Upgrade diffusers_omni_quant.")
    return reason
