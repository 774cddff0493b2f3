"""For blocks with no fused forward: the stock one, compiled or as it is, and replayed where that pays."""

from __future__ import annotations

import logging
from typing import Any

import torch
from torch import nn

from ..common.private import tree_map_only
from ..kernels.runtime import triton_obstacle
from .adapters import with_plain_adapters
from .agreement import agree, kind_of
from .blocks import all_modules, modules_of
from .compiler import Program, is_capturing, program_for
from .forward import BlockForward, main_input, warn_once
from .projection import is_hooked
from .state import OpaqueError, call_of

_log = logging.getLogger(__name__)


def device_obstacle(device: torch.device) -> str | None:
    """Elsewhere, Inductor needs a C++ compiler."""
    return triton_obstacle(device)


def _module_obstacle(module: nn.Module) -> str | None:
    if is_hooked(module):
        return "hooks on inner modules"
    if isinstance(module, nn.Dropout) and module.training and module.p:
        return "dropout is on"
    processor = vars(module).get("processor")
    if processor is not None and not type(processor).__module__.startswith("diffusers."):
        return f"attention processor {type(processor).__name__}"
    return "context parallelism is on" if getattr(processor, "_parallel_config", None) else None


class StockForward(BlockForward):
    """For blocks that run too seldom, or do too little, to be worth a compile."""

    def obstacle(self, device: torch.device) -> str | None:
        inner = all_modules(self.owner.module)[1:]
        return (
            super().obstacle(device)
            or device_obstacle(device)
            or next(filter(None, map(_module_obstacle, inner)), None)
        )

    def _attempt(self, x: torch.Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return "attention weights are asked for" if kwargs.get("output_attentions") else self._stock(args, kwargs)


class CompiledForward(StockForward):
    def __init__(self, block: nn.Module, int8_attention: bool) -> None:
        super().__init__(block)
        self.int8_attention = int8_attention
        self.attention_note = "8-bit attention where it applies" if int8_attention else ""
        parameters = self.__signature__.parameters.values()
        self._optional = {key for i, each in enumerate(parameters) if each.default is None for key in (i, each.name)}

    def _eager(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Brings the arguments into one form, since each other would cost a compile."""
        if (x := main_input(args, kwargs)) is None or torch.is_grad_enabled():
            return super()._eager(args, kwargs)

        def plain(key: int | str | None, value: Any) -> Any:
            if type(value) is tuple:
                return tuple(plain(None, each) for each in value)
            if isinstance(value, torch.Tensor):
                return _in_plain_layout(value, x)
            # `attention_kwargs={"scale": 0.5}` arrives as an empty dict, where other calls give None.
            return None if type(value) is dict and not value and key in self._optional else value

        args = tuple(map(plain, range(len(args)), args))
        return super()._eager(args, {key: plain(key, value) for key, value in kwargs.items()})

    def _program(self, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Program:
        int8_attention = self.int8_attention and not any(
            getattr(vars(each).get("processor"), "_attention_backend", None) for each in all_modules(block)
        )
        return program_for((modules_of(block), kind_of((args, kwargs))), int8_attention)

    def _attempt(self, x: torch.Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            call_of((args, kwargs))
        except OpaqueError as error:
            return f"not compiled, since {error}"
        block = with_plain_adapters(self.owner.module, x.device)
        program = self._program(block, args, kwargs)
        if program.failure is None and not program.is_checked:
            self._check(program, block, args, kwargs)
        if program.failure is not None:
            return program.failure
        try:
            result = program(block, args, kwargs)
        except Exception as error:
            if isinstance(error, torch.OutOfMemoryError) or is_capturing():
                raise
            result = self._stock(args, kwargs)  # If this raises too, the arguments were at fault.
            self.last_call_obstacle = self._fail(program, _described(error))
        self.attention_note = program.attention_note
        return result

    def _check(self, program: Program, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Compile, and compare with the stock forward. Both get copies, since a block may write to its input."""
        arguments, attributes = _copied((args, kwargs)), _attributes(self.owner.module)
        expected = self._stock(*arguments)
        if call_of(arguments)[0] != call_of((args, kwargs))[0] or _attributes(self.owner.module) != attributes:
            program.failure = "not compiled, since it keeps something from call to call"
            return
        _log.warning(
            "Compiling %s, which can take 25 s the first time and a few seconds in later runs. fused=False skips it.",
            type(block).__name__,
        )
        try:
            result = program(block, *_copied((args, kwargs)))
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            self._fail(program, _described(error))
            return
        if not program.compilations:
            program.failure = "torch.compile is turned off"
        elif not agree(result, expected, (args, kwargs)):
            self._fail(program, "the result differs from the stock one")
        program.is_checked = True

    def _fail(self, program: Program, why: str) -> str:
        name = type(self.owner.module).__name__
        program.failure = f"torch.compile failed ({why})"
        warn_once(f"Running {name} uncompiled, and slower: {program.failure}.")
        return program.failure


def _in_plain_layout(tensor: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    """A first block often gets its tokens as a view, and CogView4's get their rotary embedding on the CPU."""
    if tensor.is_cpu and tensor.ndim > 1 and tensor.is_floating_point():
        tensor = tensor.to(x.device)
    if tensor.ndim == x.ndim and tensor.shape[-1:] == x.shape[-1:]:
        tensor = tensor.contiguous().view(-1).view(tensor.shape)  # The views mend the stride of a batch of one.
    return tensor.clone() if tensor.storage_offset() else tensor


def _attributes(block: nn.Module) -> list[Any]:
    return [(name, id(value)) for module in all_modules(block) for name, value in vars(module).items()]


def _copied(arguments: Any) -> Any:
    def copy(tensor: torch.Tensor) -> torch.Tensor:
        """With the same strides, or the real call would be compiled anew."""
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            storage = tensor.untyped_storage().clone()
            return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())

    return tree_map_only(torch.Tensor, copy, arguments)


def _described(error: Exception) -> str:
    first_line = (str(error).strip().splitlines() or [""])[0]
    return f"{type(error).__name__}: {first_line[:200]}".replace("; ", ", ")
