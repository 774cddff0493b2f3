"""Stands between a placed model's modules and their callers, where neither fused blocks nor `torch.compile` see it."""

from __future__ import annotations

import functools
import itertools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from ..common.private import private, tree_flatten, tree_unflatten
from ..layers.backlink import Backlink
from . import calls, gradients, saved
from .members import Member, member_of
from .parts import REST
from .roles import Role
from .turn import Pass, Turn

# `nn.Module` calls this in place of its hooks and forward if it is set.
_CALL = "_compiled_call_impl"
_VAE_METHODS = ("encode", "decode")

# Sets the compiler that watches the frames to come, and gives the one that did.
_set_compiler = private("torch._C._dynamo.eval_frame", "set_eval_frame", "compiling a placed model whole") or (
    lambda compiler: None
)


def _under(compiler: Any, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    _set_compiler(compiler)
    try:
        return function(*args, **kwargs)
    finally:
        _set_compiler(None)


def _compiled_for_show(tensor: torch.Tensor) -> torch.Tensor:
    """With `fullgraph`, torch raises after a call in which it has compiled nothing."""
    return tensor


class _Hook:
    """Stands for a module's call. A copy or a pickle of the module goes without it."""

    def __init__(self, module: nn.Module, method: str, member: Member, path: str | None) -> None:
        """`path` is the module's if it is a part."""
        self.owner, self.method, self.member, self.path = Backlink(module), method, member, path
        self.inner: Callable[..., Any] | None = vars(module).get(method)

    @torch.compiler.disable(recursive=False)
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        compiler = _set_compiler(None)
        try:
            if not self.member.placements:  # The model has left, and someone has kept its hook.
                return self._call(compiler, args, kwargs)
            if turn := self.member.scheduler.running_turn(self.member):
                return self._in_turn(turn, compiler, args, kwargs)
            if self.member.graphs and self.owner.module is not self.member.model and gradients.is_in_backward():
                return self._again(compiler, args, kwargs)
            call = functools.partial(self._starting, compiler=compiler, args=args, kwargs=kwargs)
            return calls.run(self.member, self.method, call, (args, kwargs))
        finally:
            _set_compiler(compiler)

    def _call(self, compiler: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        module = self.owner.module
        name = "_call_impl" if self.method == _CALL else self.method
        function = self.inner or getattr(type(module), name).__get__(module)
        return _under(compiler, function, args, kwargs)

    def _in_turn(self, turn: Turn, compiler: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.path is None:
            return self._call(compiler, args, kwargs)
        part = self.member.parts.get(self.path)
        if not (self.member.checkpoints_blocks and part is not None and part.is_block and torch.is_grad_enabled()):
            return self._use(turn, compiler, args, kwargs)
        leaves, structure = tree_flatten((args, kwargs))

        def block(*leaves: Any) -> Any:
            turn, arguments = self.member.scheduler.running_turn(self.member), tree_unflatten(leaves, structure)
            return self._again(compiler, *arguments) if turn is None else self._use(turn, compiler, *arguments)

        return checkpoint(block, *leaves, use_reentrant=False)

    def _use(self, turn: Turn, compiler: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        assert self.path is not None
        is_saved = turn.current_pass is Pass.FORWARD and id(self.member) in turn.streaming
        call = self._saving if is_saved and self.path in self.member.parts else self._call
        return turn.use((id(self.member), self.path), functools.partial(call, compiler, args, kwargs))

    def _saving(self, compiler: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        assert self.path is not None
        with saved.weights_by_reference(self.member, self.member.parts[self.path]):
            return self._call(compiler, args, kwargs)

    def _again(self, compiler: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Gradient checkpointing runs it during the backward pass."""
        if self.path is None or not any(graph.is_streamed for graph in self.member.graphs):
            return self._call(compiler, args, kwargs)
        with self.member.scheduler.backward_turn(self.member) as turn:
            turn.hold((id(self.member), self.path))
            return self._call(compiler, args, kwargs)

    def _starting(self, turn: Turn, compiler: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A graph of the whole model calls no hooks, so its weights have to be there before it starts."""
        member, module = self.member, self.owner.module
        is_streamed = id(member) in turn.streaming
        _renew(member)
        is_compiled = self.path is None and bool(compiler or self.inner or _has_compiled_forward(module))
        if is_compiled and not is_streamed:
            turn.await_arrivals()
        elif is_compiled:
            warnings.warn(
                f"{member.name} is streamed at this size, so it runs uncompiled. Use compile_repeated_blocks().",
                stacklevel=2,
            )
            _under(compiler, _compiled_for_show, (torch.empty(0),), {})
            with torch.compiler.set_stance("force_eager"):
                return self._in_turn(turn, None, args, kwargs)
        return self._in_turn(turn, compiler, args, kwargs)


class _MethodHook(_Hook):
    """Stands for one of a VAE's methods, which users hand to `torch.compile`."""

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (getattr(type(self.owner.module), self.method), self.owner.module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            return super().__call__(*args, **kwargs)
        if self.inner is not None:
            return self.inner(*args, **kwargs)
        module = self.owner.module
        return getattr(type(module), self.method)(module, *args, **kwargs)


def _has_compiled_forward(module: nn.Module) -> bool:
    return hasattr(vars(module).get("forward"), "_torchdynamo_orig_callable")


def _put(module: nn.Module, method: str, member: Member, path: str | None) -> None:
    if isinstance(hook := vars(module).get(method), _Hook):
        hook.member, hook.path = member, path
    else:
        vars(module)[method] = (_Hook if method == _CALL else _MethodHook)(module, method, member, path)


def _put_on_tree(module: nn.Module, path: str, member: Member) -> None:
    is_part = path != REST and path in member.parts
    _put(module, _CALL, member, path if is_part else None)
    member.hooked.append(Backlink(module))
    if is_part:
        for inner in itertools.islice(module.modules(), 1, None):  # It was the part, until an adapter wrapped it.
            _take(inner, _CALL)
    elif member.role is not Role.VAE or path == REST:
        for name, child in module.named_children():
            _put_on_tree(child, name if path == REST else f"{path}.{name}", member)


def _put_on_methods(member: Member) -> None:
    for method in _VAE_METHODS if member.role is Role.VAE else ():
        if hasattr(member.model, method):
            _put(member.model, method, member, None)


def install(member: Member) -> None:
    """Pipelines also call a model's inner modules, so every module outside its parts can start its turn."""
    if (model := member.model) is None:
        return
    member.hooked = []
    _put_on_tree(model, REST, member)
    _put_on_methods(member)


def restore_hooks(model: nn.Module) -> None:
    if (member := member_of(model)) is not None:
        install(member)


def _renew(member: Member) -> None:
    """Compiling a module, or one of a VAE's methods, replaces its hook."""
    modules = [link.module for link in member.hooked]
    if not modules or not all(each is not None and isinstance(vars(each).get(_CALL), _Hook) for each in modules):
        install(member)
    for other in member.scheduler.members:
        _put_on_methods(other)


def _take(module: nn.Module, method: str) -> None:
    if isinstance(hook := vars(module).get(method), _Hook):
        del vars(module)[method]
        vars(module).update({method: hook.inner} if hook.inner else {})


def remove(model: nn.Module) -> None:
    for module, method in itertools.product(model.modules(), (_CALL, *_VAE_METHODS)):
        _take(module, method)


def member_around(module: nn.Module) -> Member | None:
    """The member that a module is, or is one of the outer modules of."""
    hook = vars(module).get(_CALL)
    return hook.member if isinstance(hook, _Hook) else None
