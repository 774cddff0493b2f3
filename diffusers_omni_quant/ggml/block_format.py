"""What the package knows about one GGML block type."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import gguf
import numpy as np
import torch

from .fitting import Grid


@dataclass(frozen=True)
class BlockFormat:
    name: str
    decode: Callable[[torch.Tensor], torch.Tensor]
    """uint8 `[blocks, block_bytes]` to float32 `[blocks, block_size]`."""
    decode_run: Any = None
    """The same as a Triton function, for a few adjacent weights of a block: see `decode_kernel`."""
    fit: Callable[[torch.Tensor, torch.Tensor | None], Grid] | None = None
    """The grid for finite float32 `[blocks, block_size]`, given each weight's importance or None."""
    pack: Callable[..., torch.Tensor] | None = None
    """int8 codes on such a grid, and its fields, to uint8 `[blocks, block_bytes]`."""
    widest_run: int = 16
    """How many adjacent weights `decode_run` can decode in one call."""
    table: Callable[[], np.ndarray] | None = None
    """Makes the lookup table that `decode_run` is given, for types that have one."""
    halves: tuple[int, ...] | None = (0,)
    """Where a block keeps its float16 scales, in bytes. None if it keeps its scales in another form."""

    @cached_property
    def block_size(self) -> int:
        return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[self.name]][0]

    @cached_property
    def block_bytes(self) -> int:
        return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[self.name]][1]
