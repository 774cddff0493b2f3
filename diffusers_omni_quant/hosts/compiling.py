"""Room in `torch.compile`'s cache for blocks that share a class but not their formats."""

from __future__ import annotations

from typing import Any

import torch

from ..common.private import private
from ..layers import packed_layers

_DEFAULT_RECOMPILE_LIMIT = 8
_FEATURE = "room for compiling blocks of mixed formats"


def allow_a_graph_per_kind(model: Any) -> None:
    """Give each kind of block as many graphs as a dense model's one kind gets.

    Published GGUF files vary the types from block to block. Each mix is a graph of the same function, and past the
    limit Dynamo raises, or runs the remaining blocks uncompiled. It has no setting but the global one.
    """
    kinds = {
        (type(block), *((layer.format, layer.code, name) for name, layer in packed_layers(block).items()))
        for block in model.modules()
        if type(block).__name__ in (private(model, "_repeated_blocks", _FEATURE) or ())
    }
    config = torch._dynamo.config
    config.recompile_limit = max(config.recompile_limit, _DEFAULT_RECOMPILE_LIMIT * len(kinds))
    config.accumulated_recompile_limit = max(config.accumulated_recompile_limit, config.recompile_limit)
