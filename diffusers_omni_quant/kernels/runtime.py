"""Chooses between an operation's Triton kernel and its torch reference, and remembers why."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, TypeVar

import torch

try:
    import triton
    import triton.language as tl
except Exception:  # A broken install raises more than ImportError.
    triton = tl = None

P = ParamSpec("P")
R = TypeVar("R")

OPERATIONS: dict[str, Operation[..., Any]] = {}
"""All of them, by name, for `omni-quant doctor`."""

_failures: dict[str, str] = {}


def jit(function: Callable[..., Any] | None = None, **options: Any) -> Any:
    """`triton.jit`, or nothing where Triton is missing, so that kernel files always import."""
    if function is None:
        return functools.partial(jit, **options)
    return function if triton is None else triton.jit(function, **options)


def note_failure(what: str, error: Exception) -> None:
    """Record that `what` cannot run in this process, and say so once."""
    if what not in _failures:
        last_line = (str(error).strip().splitlines() or [""])[-1]
        _failures[what] = f"{what} failed ({type(error).__name__}: {last_line[:200]})"
        warnings.warn(f"{_failures[what]}. Using a slower path; report() has the details.", stacklevel=2)


def failure(what: str) -> str | None:
    return _failures.get(what)


def failures() -> list[str]:
    return list(_failures.values())


@functools.cache  # Asked before every launch, and `device.type` builds a string each time.
def triton_obstacle(device: torch.device) -> str | None:
    """Why Triton kernels cannot run on `device`, or None if they can."""
    if device.type != "cuda":
        return f"no Triton kernels on {device.type}"
    if triton is None:
        note_failure("Importing Triton", ImportError("it is not installed, or is broken"))
        return "Triton is not installed"
    if torch.version.hip is not None:
        architecture = torch.cuda.get_device_properties(device).gcnArchName
        if architecture.startswith("gfx10"):  # The RX 5000 and 6000 series.
            reason = f"Triton builds no kernels for {architecture}"
            warnings.warn(f"{reason}. Quantized models save memory on this GPU, and run slower.", stacklevel=2)
            return reason
    return None


def _wants_gradient(arguments: Any) -> bool:
    return any(
        each.requires_grad if isinstance(each, torch.Tensor) else type(each) is list and _wants_gradient(each)
        for each in arguments
    )


class Operation(Generic[P, R]):
    """A pure function of tensors with two interchangeable implementations.

    The first argument is a tensor, whose device picks the implementation. Outputs are new and contiguous.
    `reference` needs annotations that `torch.library.custom_op` understands. With `by_type`, the second argument
    names a block type, each of which is a kernel of its own and fails on its own.
    """

    differentiably: Callable[..., Any] | None = None
    """Takes the calls whose result needs a gradient."""

    def __init__(self, name: str, reference: Callable[P, R], kernel: Callable[P, R], by_type: bool = False) -> None:
        self.name, self.reference, self.kernel, self.by_type = name, reference, kernel, by_type
        OPERATIONS[name] = self

        @functools.wraps(reference)
        def run(*args: Any) -> R:
            return self.run(*args)

        # Only torch.compile goes through the custom op: in eager mode its dispatch costs more than a launch.
        self.custom_op = torch.library.custom_op(f"omni_quant::{name}", run, mutates_args=())
        self.custom_op.register_fake(reference)

    def _label(self, kind: str) -> str:
        return f"The {self.name} kernel for {kind}" if kind else f"The {self.name} kernel"

    def obstacle(self, device: torch.device, kind: str = "") -> str | None:
        """Why the reference runs on `device` in place of the kernel, or None if the kernel runs."""
        return triton_obstacle(device) or (_failures.get(self._label(kind)) if _failures else None)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        if torch.compiler.is_compiling():
            return self.custom_op(*args, **kwargs)
        if torch.is_grad_enabled() and self.differentiably is not None and _wants_gradient(args):
            return self.differentiably(*args, **kwargs)
        return self.run(*args, **kwargs)

    def run(self, *args: Any, **kwargs: Any) -> R:
        device, kind = args[0].device, args[1] if self.by_type else ""
        if self.obstacle(device, kind) is None:
            try:
                # Triton launches on the current device, wherever the tensors are.
                if device.index == torch.cuda.current_device():
                    return self.kernel(*args, **kwargs)
                with torch.cuda.device(device):
                    return self.kernel(*args, **kwargs)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                # If the reference raises too, the arguments were at fault and the kernel stays in use.
                result = self.reference(*args, **kwargs)
                note_failure(self._label(kind), error)
                return result
        return self.reference(*args, **kwargs)
