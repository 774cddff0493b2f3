"""Builds MiniMax-H3 in its pruned form where its config says so, for a file and for a saved folder alike."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import diffusers

from ...families.minimax_h3 import TIME_TABLE_ROWS
from ...layers.time_table import BlockModulation, Interpolation, OutputNorm, TimeTable
from ..wrapping import wrap


def _from_config(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    result = original(*args, **kwargs)
    model: Any = result[0] if isinstance(result, tuple) else result
    rows = model.config.get(TIME_TABLE_ROWS) if isinstance(model, diffusers.ModelMixin) else None
    if rows and not isinstance(model.time_embedder, TimeTable):
        model.time_proj, model.time_embedder = Interpolation(rows), TimeTable(rows, model.config.time_embed_dim)
        for block in model.transformer_blocks:
            block.adaln_proj = BlockModulation(block.adaln_proj.linear, model.config.hidden_size)
        model.norm_out = OutputNorm(model.norm_out.linear, model.norm_out.norm)
    return result


def install() -> None:
    wrap(diffusers.ConfigMixin, "from_config", _from_config)
