"""A token table that stays packed: only the rows that a prompt uses are decoded."""

from __future__ import annotations

import torch
from torch import nn

from ..common.errors import InputError
from ..formats import FORMATS, Payload
from ..kernels.rows import UNQUANTIZED
from .base import PackedWeight


class QuantizedEmbedding(PackedWeight, nn.Embedding):  # type: ignore[override]
    dense_class = nn.Embedding

    def __init__(self, dense: nn.Embedding, format: str) -> None:
        if FORMATS[format].scales_input:
            raise InputError(f"A token table cannot be {format}: it has no input to scale.")
        nn.Module.__init__(self)
        for name in nn.Embedding.__constants__:
            setattr(self, name, getattr(dense, name))
        self._init_payload(dense.weight, format, UNQUANTIZED)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        (qweight, scale), tokens = self.payload(), input.reshape(-1)
        rows = Payload(qweight.index_select(0, tokens), None if scale is None else scale.index_select(0, tokens))
        return FORMATS[self.format].decode(rows, self.compute_dtype).view(*input.shape, self.embedding_dim)

    def extra_repr(self) -> str:
        return f"{nn.Embedding.extra_repr(self)}, format={self.format}"
