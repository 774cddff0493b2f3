"""What sparse attention has to know beyond its operands: which tokens are video, and which step it is."""

from __future__ import annotations

import inspect
import threading
from typing import Any

import torch
from torch import nn

from .video_tokens import VIDEO_TOKENS, Streams

FEWEST_TOKENS = 12288  # Below this, too few blocks are left to choose from.
UNKNOWN_TOKENS = "it is not known which of this model's tokens are video"


class _Progress(threading.local):
    def __init__(self) -> None:
        self.is_early = False

    def set(self, step: int = 0, steps: int = 0) -> None:
        """The first fifth of the steps settle the composition, and stay dense. Outside a pipeline there are none."""
        self.is_early = 5 * step < steps


progress = _Progress()


class Sparsity:
    """A hook before the model's forward, which its attention modules share."""

    def __init__(self, model: nn.Module, density: float) -> None:
        self.density, self.streams = density, Streams()
        self._kind = next((kind.__name__ for kind in type(model).__mro__ if kind.__name__ in VIDEO_TOKENS), "")
        self._names = list(inspect.signature(type(model).forward).parameters)[1:]
        self.handle = model.register_forward_pre_hook(self, with_kwargs=True)

    def __call__(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        try:
            self.streams = VIDEO_TOKENS[self._kind](model, dict(zip(self._names, args, strict=False)) | kwargs)
        except (AttributeError, LookupError, TypeError):  # Another model or signature, or a call that will itself fail.
            self.streams = []

    @property
    def knows_model(self) -> bool:
        return bool(self._kind)

    def obstacle(self, queries: int, keys: int) -> str | None:
        if keys < queries:
            return "it attends to other tokens than its own"
        if queries < FEWEST_TOKENS:
            return f"there are under {FEWEST_TOKENS} tokens"
        return None if queries == sum(stream.shape[1] for stream in self.streams) else UNKNOWN_TOKENS

    def video(self, query: torch.Tensor, processes: int) -> torch.Tensor:
        """Context parallelism splits each stream on its own, and the exchange joins them process by process."""
        shares = zip(
            *(stream.expand(len(query), -1).tensor_split(processes, 1) for stream in self.streams), strict=True
        )
        return torch.cat([part.to(query.device) for share in shares for part in share], 1)
