"""Attention in a fused block: ours in 8 bits where that is asked for and covers the call, or else the stock one."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from ..common.private import private
from ..kernels import fp8_gemm, int8_gemm
from ..kernels.attention import HEAD_SIZES, HOPPER_FORM, int8_attention
from ..kernels.runtime import failure

_DISPATCH = "diffusers.models.attention_dispatch"
dispatch_attention_fn = private(_DISPATCH, "dispatch_attention_fn", "fused diffusers blocks")
_BACKENDS = private(_DISPATCH, "_AttentionBackendRegistry", "8-bit attention")

FEWEST_TOKENS = 4096  # Below this, rounding the keys and values is likely to cost more than it saves.
_ATTRIBUTE = "_int8_attention"  # On an attention module: why its last call was the stock one, or "".


def ask_for_int8(block: nn.Module) -> None:
    for module in block.modules():
        if hasattr(module, "processor"):
            vars(module)[_ATTRIBUTE] = ""


def attention_note(block: nn.Module, device: torch.device) -> str:
    """What a fused block's attention modules run, if they were asked for 8 bits."""
    asked = {name: vars(module)[_ATTRIBUTE] for name, module in block.named_modules() if _ATTRIBUTE in vars(module)}
    groups: dict[str, list[str]] = {}
    for name, last in asked.items():
        groups.setdefault(_device_obstacle(device) or last, []).append(name)
    form = f", in its portable form: {failed}" if (failed := failure(HOPPER_FORM)) else ""
    return "; ".join(
        f"the stock attention in {', '.join(names)}: {obstacle}"
        if obstacle
        else f"8-bit attention in {', '.join(names)}{form}"
        for obstacle, names in groups.items()
    )


@torch.compiler.assume_constant_result
def _device_obstacle(device: torch.device) -> str | None:
    return int8_gemm.int8_obstacle(device) or kernel_obstacle(device)


def kernel_obstacle(device: torch.device) -> str | None:
    return int8_attention.obstacle(device)


def _obstacle(processor: Any, query: torch.Tensor, key: torch.Tensor, mask: torch.Tensor | None) -> str | None:
    if _BACKENDS is None or processor._attention_backend is not None or _BACKENDS._active_backend != "native":
        return "a backend was chosen"
    if processor._parallel_config is not None:
        return "context parallelism is on"
    if torch.is_grad_enabled():
        return "gradients are enabled"
    if query.shape[3] not in HEAD_SIZES:
        return "the head size is not 64 or 128"
    if min(query.shape[1], key.shape[1]) < FEWEST_TOKENS:
        return f"there are under {FEWEST_TOKENS} queries or keys"
    if mask is not None and (mask.dtype != torch.bool or mask.shape[1:] != (1, 1, key.shape[1])):
        return "the mask is more than a padding of the keys"
    return _device_obstacle(query.device)


class _OwnStrides(torch.autograd.Function):
    """Gives keys a stride between samples that no stock block has.

    torch caches cuDNN's backward by the strides of the query, key and value, and forgets those of the output's
    gradient. Ours differ from a stock FLUX block's there, so whichever ran second would read the wrong memory.
    """

    @staticmethod
    def forward(ctx: Any, key: torch.Tensor) -> torch.Tensor:
        key = key.contiguous()
        strides = key[0].numel() + 64, *key.stride()[1:]
        if len(key) == 1:
            return key.as_strided(key.shape, strides)
        return key.new_empty_strided(key.shape, strides).copy_(key)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> torch.Tensor:
        return gradient


def attention(
    attn: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor | None, **options: Any
) -> torch.Tensor:
    """From [batch, tokens, heads, head size] to [batch, tokens, width]. `options` overrule the processor's."""
    processor = attn.processor
    if _ATTRIBUTE in attn.__dict__:
        obstacle = _obstacle(processor, query, key, mask)
        if not torch.compiler.is_compiling():
            attn.__dict__[_ATTRIBUTE] = obstacle or ""
        if obstacle is None:
            dtype = torch.float16 if fp8_gemm.fp8_obstacle(query.device) else torch.float8_e4m3fn
            return int8_attention(query, key, value, None if mask is None else mask[:, 0, 0], dtype).flatten(2)
    if (group := query.shape[2] // key.shape[2]) > 1:  # With a mask, torch's fast kernels take no grouped keys.
        key, value = key.repeat_interleave(group, 2), value.repeat_interleave(group, 2)
    options = {"backend": processor._attention_backend, "parallel_config": processor._parallel_config, **options}
    if torch.is_grad_enabled():
        key = _OwnStrides.apply(key)
    return dispatch_attention_fn(query, key, value, mask, **options).flatten(2).to(query.dtype)
