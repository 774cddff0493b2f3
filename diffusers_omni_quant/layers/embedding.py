"""A token table that stays packed: only the rows that a prompt uses are decoded."""

from __future__ import annotations

import torch
from torch import nn

from ..ggml import row_bytes
from .gguf import BlockWeight


class GGUFEmbedding(BlockWeight, nn.Embedding):  # type: ignore[override]
    dense_class = nn.Embedding

    def __init__(self, dense: nn.Embedding, ggml_type: str) -> None:
        nn.Module.__init__(self)
        for name in nn.Embedding.__constants__:
            setattr(self, name, getattr(dense, name))
        shape = (dense.num_embeddings, dense.embedding_dim)
        self._init_payload(ggml_type, shape, row_bytes(ggml_type, shape[1]), False, dense.weight.dtype)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        rows = self.qweight.index_select(0, input.reshape(-1))
        return self.decode(rows, None, self.compute_dtype).view(*input.shape, self.embedding_dim)

    def extra_repr(self) -> str:
        return f"{nn.Embedding.extra_repr(self)}, format={self.format}"
