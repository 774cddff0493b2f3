"""The steps that fused forwards are written in. Each is one kernel, followed by the products that it feeds."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from ..kernels.activate import activate
from ..kernels.norm import norm_modulate
from ..kernels.residual import gated_residual
from ..kernels.rope import norm_rope
from ..kernels.row_rope import row_rope
from ..kernels.rows import UNQUANTIZED, RowCode
from .attention import attention
from .projection import Projections

Rope = tuple[torch.Tensor, torch.Tensor]  # A rotary embedding's cosines and sines.


class RMSNorm(NamedTuple):
    """Stands for a norm whose own attributes say something else."""

    weight: torch.Tensor
    eps: float


class Stream(NamedTuple):
    """One sequence's share of an attention call. Without `sin`, `cos` is a complex table."""

    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    query_norm: Any
    key_norm: Any
    cos: torch.Tensor
    sin: torch.Tensor | None = None


def project(x: torch.Tensor, *layers: nn.Module) -> list[torch.Tensor]:
    return Projections(layers, x.device)(x.dtype, x)


def _normed(
    x: torch.Tensor, norm: Any, scale: Any, shift: Any, code: RowCode, index: torch.Tensor | None = None
) -> Sequence[torch.Tensor]:
    return norm_modulate(x, norm.weight, scale, shift, norm.eps, isinstance(norm, nn.LayerNorm), *code, index)


def norm_project(
    x: torch.Tensor,
    norm: Any,
    scale: torch.Tensor | None,
    shift: torch.Tensor | None,
    *layers: nn.Module,
    index: torch.Tensor | None = None,
) -> Sequence[torch.Tensor]:
    """Each layer applied to `norm(x) * (1 + scale) + shift`. `norm` is a LayerNorm, less its bias, or an RMSNorm.

    The scale and the shift have a row for each sample or each token, or else the rows that `index` picks from.
    """
    projections = Projections(layers, x.device)
    return projections(x.dtype, *_normed(x, norm, scale, shift, projections.takes, index))


def joined_norm_project(
    xs: Sequence[torch.Tensor], norm: Any, scales: Sequence[Any], shifts: Sequence[Any], *layers: nn.Module
) -> Sequence[torch.Tensor]:
    """`norm_project` of several sequences end to end. They are joined once they are rounded, when they are smallest."""
    if len(xs) == 1:
        return norm_project(xs[0], norm, scales[0], shifts[0], *layers)
    projections = Projections(layers, xs[0].device)
    code = UNQUANTIZED if torch.is_grad_enabled() else projections.takes  # Joined carriers would take memory.
    parts = [_normed(x, norm, scale, shift, code) for x, scale, shift in zip(xs, scales, shifts, strict=True)]
    row_scales = None if code.dtype is None else torch.cat([part[1] for part in parts], 1)
    return projections(xs[0].dtype, torch.cat([part[0] for part in parts], 1), row_scales)


def activate_project(
    layer: nn.Module,
    gate: torch.Tensor,
    up: torch.Tensor | None,
    plain: torch.Tensor | None = None,
    activation: str = "silu",
) -> torch.Tensor:
    """`layer(cat(plain, activation(gate) * up))`, where the activation is "silu", "gelu" or "sigmoid"."""
    projection = Projections([layer], gate.device)
    return projection(gate.dtype, *activate(gate, up, plain, activation, *projection.takes))[0]


def add_gated(
    x: torch.Tensor,
    update: torch.Tensor,
    gate: torch.Tensor | None,
    clip: bool = False,
    index: torch.Tensor | None = None,
) -> torch.Tensor:
    """`x + gate * update`. `clip` follows the stock blocks, which keep float16 finite."""
    return gated_residual(x, update, gate, None, 0.0, clip and x.dtype == torch.float16, index)


def gelu_feed_forward(
    x: torch.Tensor, norm: Any, ff: Any, modulation: Sequence[torch.Tensor], clip: bool = False
) -> torch.Tensor:
    """diffusers' `FeedForward` with the tanh form of GELU, its norm and its residual."""
    shift, scale, gate = modulation
    (hidden,) = norm_project(x, norm, scale, shift, ff.net[0].proj)
    return add_gated(x, activate_project(ff.net[2], hidden, None, activation="gelu"), gate, clip)


def norm_heads(x: torch.Tensor, norm: Any, heads: int, rope: Rope | None = None, halves: int = 0) -> torch.Tensor:
    """A query or key on its own, as [batch, tokens, heads, head size]. Without `rope`, the norm is across heads."""
    if rope is None:
        return _normed(x, norm, None, None, UNQUANTIZED)[0].unflatten(-1, (heads, -1))
    return row_rope(x.unflatten(-1, (heads, -1)), norm.weight, *rope, norm.eps, halves)


def head_obstacle(query_norm: Any) -> str | None:
    if query_norm is None or query_norm.weight is None:
        return "attention has no query norm"
    return head_size_obstacle(query_norm.weight.shape[0])


def head_size_obstacle(size: int) -> str | None:
    return f"the head size {size} is not a power of two" if size & (size - 1) else None


def _table(table: torch.Tensor) -> torch.Tensor:
    table = torch.view_as_real(table).flatten(-2) if table.is_complex() else table
    return table if table.ndim == 3 else table[None]


def roped_streams(streams: Sequence[Stream]) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The query, key and value of the joined streams, normed by head and with RoPE applied."""
    first = streams[0]
    query, key, *joined = norm_rope(
        first.query,
        [stream.query for stream in streams],
        [stream.key for stream in streams],
        [stream.value for stream in streams] if len(streams) > 1 else [],
        [stream.query_norm.weight for stream in streams],
        [stream.key_norm.weight for stream in streams],
        [_table(stream.cos) for stream in streams],
        [_table(stream.sin) for stream in streams if stream.sin is not None],
        first.query_norm.eps,
        halves=False,
    )
    return query, key, joined[0] if joined else first.value.unflatten(-1, key.shape[2:])


def attend(attn: Any, streams: Sequence[Stream], mask: torch.Tensor | None) -> torch.Tensor:
    return attention(attn, *roped_streams(streams), mask)


class Modulated(NamedTuple):
    """One stream's input to the attention half of a double block."""

    x: torch.Tensor
    norm: nn.Module
    modulation: Sequence[torch.Tensor]
    """Shift, scale and gate for attention, then the same for the feed-forward layer."""
    rope: tuple[torch.Tensor, torch.Tensor | None]


def joint_attention(attn: Any, text: Modulated, image: Modulated, mask: torch.Tensor | None) -> list[torch.Tensor]:
    """The attention half of a double block, residual included. Gives the text and the image stream."""
    streams = []
    for (x, norm, (shift, scale, *_), rope), layers, norms in (
        (text, (attn.add_q_proj, attn.add_k_proj, attn.add_v_proj), (attn.norm_added_q, attn.norm_added_k)),
        (image, (attn.to_q, attn.to_k, attn.to_v), (attn.norm_q, attn.norm_k)),
    ):
        query, key, value = norm_project(x, norm, scale, shift, *layers)
        streams.append(Stream(query, key, value, *norms, *rope))
    out, length = attend(attn, streams, mask), text.x.shape[1]
    return [
        add_gated(text.x, project(out[:, :length], attn.to_add_out)[0], text.modulation[2]),
        add_gated(image.x, project(out[:, length:], attn.to_out[0])[0], image.modulation[2]),
    ]
