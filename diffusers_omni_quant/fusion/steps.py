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
from ..kernels.rows import UNQUANTIZED
from ..private import private
from ..products import Activations
from .projection import Projection

dispatch_attention_fn = private(
    "diffusers.models.attention_dispatch", "dispatch_attention_fn", "fused diffusers blocks"
)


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
    activations = Activations(x)
    return [Projection(layer, x.device)(activations) for layer in layers]


def norm_project(
    x: torch.Tensor, norm: Any, scale: torch.Tensor | None, shift: torch.Tensor | None, *layers: nn.Module
) -> Sequence[torch.Tensor]:
    """Each layer applied to `norm(x) * (1 + scale) + shift`. `norm` is a LayerNorm with no bias, or an RMSNorm."""
    projections = [Projection(layer, x.device) for layer in layers]
    code = projections[0].takes if all(each.takes == projections[0].takes for each in projections) else UNQUANTIZED
    values, scales = norm_modulate(x, norm.weight, scale, shift, norm.eps, isinstance(norm, nn.LayerNorm), *code)
    activations = Activations(values, scales, code, x.dtype)
    return [projection(activations) for projection in projections]


def activate_project(
    layer: nn.Module, gate: torch.Tensor, up: torch.Tensor | None, plain: torch.Tensor | None = None, gelu: bool = False
) -> torch.Tensor:
    """`layer(cat(plain, activation(gate) * up))`, where the activation is SiLU or GELU."""
    projection = Projection(layer, gate.device)
    values, scales = activate(gate, up, plain, gelu, *projection.takes)
    return projection(Activations(values, scales, projection.takes, gate.dtype))


def add_gated(x: torch.Tensor, update: torch.Tensor, gate: torch.Tensor | None, clip: bool = False) -> torch.Tensor:
    """`x + gate * update`. `clip` follows the stock blocks, which keep float16 finite."""
    return gated_residual(x, update, gate, None, 0.0, clip and x.dtype == torch.float16)


def head_obstacle(query_norm: Any) -> str | None:
    if dispatch_attention_fn is None:
        return "this diffusers has no attention dispatcher"
    if query_norm is None or query_norm.weight is None:
        return "attention has no query norm"
    return head_size_obstacle(query_norm.weight.shape[0])


def head_size_obstacle(size: int) -> str | None:
    return f"the head size {size} is not a power of two" if size & (size - 1) else None


def _table(table: torch.Tensor) -> torch.Tensor:
    table = torch.view_as_real(table).flatten(-2) if table.is_complex() else table
    return table if table.ndim == 3 else table[None]


def attend(attention: Any, streams: Sequence[Stream], mask: torch.Tensor | None) -> torch.Tensor:
    """Norm, rotate and join the streams, then attend through the user's backend. Gives [batch, tokens, width]."""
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
    value = joined[0] if joined else first.value.unflatten(-1, query.shape[2:])
    processor = attention.processor
    out = dispatch_attention_fn(
        query, key, value, mask, backend=processor._attention_backend, parallel_config=processor._parallel_config
    )
    return out.flatten(2, 3).to(query.dtype)


class Modulated(NamedTuple):
    """One stream's input to the attention half of a double block."""

    x: torch.Tensor
    norm: nn.Module
    modulation: Sequence[torch.Tensor]
    """Shift, scale and gate for attention, then the same for the feed-forward layer."""
    rotation: tuple[torch.Tensor, torch.Tensor | None]


def joint_attention(attn: Any, text: Modulated, image: Modulated, mask: torch.Tensor | None) -> list[torch.Tensor]:
    """The attention half of a double block, residual included. Gives the text and the image stream."""
    streams = []
    for (x, norm, (shift, scale, *_), rotation), layers, norms in (
        (text, (attn.add_q_proj, attn.add_k_proj, attn.add_v_proj), (attn.norm_added_q, attn.norm_added_k)),
        (image, (attn.to_q, attn.to_k, attn.to_v), (attn.norm_q, attn.norm_k)),
    ):
        query, key, value = norm_project(x, norm, scale, shift, *layers)
        streams.append(Stream(query, key, value, *norms, *rotation))
    out, length = attend(attn, streams, mask), text.x.shape[1]
    return [
        add_gated(text.x, project(out[:, :length], attn.to_add_out)[0], text.modulation[2]),
        add_gated(image.x, project(out[:, length:], attn.to_out[0])[0], image.modulation[2]),
    ]
