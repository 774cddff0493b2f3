"""Gathers the second moments of layers' inputs, for as many layers at a time as there is room for."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import nn

from ..common.cpu_memory import to_host
from .calls import Calls

_MOST_TOKENS = 4096  # Of one call. A video has many more, which add cost and little knowledge.


class Workspace(NamedTuple):
    device: torch.device
    size: int


class Moments:
    """The sum of x^T x over tokens that are scaled to one length, since a few are hundreds of times the others."""

    def __init__(self, columns: int, device: torch.device) -> None:
        self.total, self.tokens = torch.zeros(columns, columns, device=device), 0
        self._generator = torch.Generator().manual_seed(0)

    def add(self, x: torch.Tensor) -> None:
        x = x.reshape(-1, x.shape[-1])
        if len(x) > _MOST_TOKENS:
            x = x[torch.randperm(len(x), generator=self._generator)[:_MOST_TOKENS].to(x.device)]
        x = nn.functional.normalize(x.to(self.total), dim=1)
        with _tensor_cores():
            self.total.addmm_(x.T, x)
        self.tokens += len(x)


@contextlib.contextmanager
def _tensor_cores() -> Iterator[None]:
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        yield
    finally:
        matmul.fp32_precision = before


class _AllSeenError(Exception):
    """Ends a call whose remaining layers are not being gathered."""


def _gather(calls: Calls, names: Sequence[str], following: Sequence[str], device: torch.device) -> dict[str, Moments]:
    layers, later = map(calls.model.get_submodule, names), set(map(calls.model.get_submodule, following))
    moments = {layer: Moments(layer.weight.shape[1], device) for layer in layers}  # type: ignore[arg-type, index]
    waiting: set[nn.Module] = set()

    def note(layer: nn.Module, args: tuple[torch.Tensor, ...]) -> None:
        if layer in moments:
            moments[layer].add(args[0])
            waiting.discard(layer)
        elif layer in later and not waiting:
            raise _AllSeenError

    # A global hook takes all blocks off their fused forwards, so the bytes do not depend on which are gathered.
    with nn.modules.module.register_module_forward_pre_hook(note):
        for index in range(len(calls)):
            waiting.update(moments)
            with contextlib.suppress(_AllSeenError):
                calls.replay(index)
    for each in moments.values():  # Rounding needs the room.
        each.total = to_host(each.total)
    return dict(zip(names, moments.values(), strict=True))


def moments_of(calls: Calls, widths: dict[str, int], workspace: Workspace) -> Iterator[tuple[str, Moments]]:
    """For the layers of these input widths, in their order. The calls are made again for each batch of layers."""
    names = list(widths)
    while names:
        count, size = 1, widths[names[0]] ** 2 * 4
        while count < len(names) and (size := size + widths[names[count]] ** 2 * 4) <= workspace.size:
            count += 1
        batch, names = names[:count], names[count:]
        moments = _gather(calls, batch, names, workspace.device)
        yield from ((name, moments.pop(name)) for name in batch)
