"""A sample of the calls that a pipeline makes to a model, to be made again without the pipeline."""

from __future__ import annotations

import contextlib
import io
import random
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

MOST_CALLS = 48


class Calls:
    """Every call is as likely to be kept as any other, so the sample covers all prompts and stages of denoising."""

    def __init__(self, model: nn.Module, seed: int, most: int = MOST_CALLS) -> None:
        self.model, self._most, self._random = model, most, random.Random(seed)
        self._kept: list[bytes] = []
        self._seen = 0

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        with self.model.register_forward_pre_hook(self._offer, with_kwargs=True):
            yield
        self._random.shuffle(self._kept)

    def _offer(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._seen += 1
        place = self._seen - 1 if self._seen <= self._most else self._random.randrange(self._seen)
        if place < self._most:
            # Serialized, a call waits in CPU memory, and an attention cache in it stays as it is now.
            torch.save((args, kwargs), buffer := io.BytesIO())
            self._kept[place : place + 1] = [buffer.getvalue()]

    def __len__(self) -> int:
        return len(self._kept)

    @torch.no_grad()
    def replay(self, index: int) -> Any:
        args, kwargs = torch.load(io.BytesIO(self._kept[index]), weights_only=False)
        return self.model(*args, **kwargs)
