"""Attention in a fused block: ours in 8 bits where that is asked for and covers the call, or else the stock one."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from ..common.private import private
from ..kernels import fp8_gemm, int8_gemm
from ..kernels.attention import HEAD_SIZES, HOPPER_FORM, int8_attention, regroup, sparse_attention
from ..kernels.runtime import failure
from .sparsity import UNKNOWN_TOKENS, Sparsity, progress

_DISPATCH = "diffusers.models.attention_dispatch"
dispatch_attention_fn = private(_DISPATCH, "dispatch_attention_fn", "fused diffusers blocks")
_BACKENDS = private(_DISPATCH, "_AttentionBackendRegistry", "8-bit attention")
_EXCHANGING = private(_DISPATCH, "_templated_context_parallel_attention", "8-bit attention on several GPUs")

FEWEST_TOKENS = 4096  # Below this, rounding the keys and values is likely to cost more than it saves.
_ATTRIBUTE = "_int8_attention"


class Pairwise(NamedTuple):
    """The mask whose entry for a query and a key is the product of theirs in this [batch, tokens] one."""

    tokens: torch.Tensor


Mask = torch.Tensor | Pairwise | None


@dataclass
class _Request:
    """On an attention module. The obstacles are those of its last call, to 8 bits and to sparsity."""

    sparsity: Sparsity | None
    is_first: bool
    obstacle: str | None = None
    sparse_obstacle: str | None = None

    def why_dense(self) -> str | None:
        assert self.sparsity is not None
        if not self.sparsity.knows_model:
            return UNKNOWN_TOKENS
        return "it is the first block" if self.is_first else None


def ask_for_int8(block: nn.Module, sparsity: Sparsity | None = None, is_first: bool = False) -> None:
    for module in block.modules():
        if hasattr(module, "processor"):
            vars(module)[_ATTRIBUTE] = _Request(sparsity, is_first)


def forget_requests(model: nn.Module) -> None:
    for module in model.modules():
        if (request := vars(module).pop(_ATTRIBUTE, None)) is not None and request.sparsity is not None:
            request.sparsity.handle.remove()


def _note(request: _Request, device: torch.device) -> tuple[str, str]:
    """What comes before the modules' names, and after."""
    if obstacle := _device_obstacle(device) or request.obstacle:
        return "the stock attention", f": {obstacle}"
    form = f", in its portable form: {failed}" if (failed := failure(HOPPER_FORM)) else ""
    if request.sparsity is None:
        return "8-bit attention", form
    if reason := request.why_dense() or request.sparse_obstacle:
        return "dense 8-bit attention", f": {reason}{form}"
    slow = f", regrouped by torch: {failed}" if device.type == "cuda" and (failed := regroup.obstacle(device)) else ""
    density = f"{request.sparsity.density:g}"
    return "sparse attention", f", of density {density} after the first fifth of the steps{form}{slow}"


def attention_note(block: nn.Module, device: torch.device) -> str:
    """What a fused block's attention modules run, if they were asked for 8 bits."""
    groups: dict[tuple[str, str], list[str]] = {}
    for name, module in block.named_modules():
        if _ATTRIBUTE in vars(module):
            groups.setdefault(_note(vars(module)[_ATTRIBUTE], device), []).append(name)
    return "; ".join(f"{kind} in {', '.join(names)}{rest}" for (kind, rest), names in groups.items())


@torch.compiler.assume_constant_result
def _device_obstacle(device: torch.device) -> str | None:
    return int8_gemm.int8_obstacle(device) or kernel_obstacle(device)


def kernel_obstacle(device: torch.device) -> str | None:
    return int8_attention.obstacle(device)


def _processes(parallel: Any) -> int:
    context = None if parallel is None else parallel.context_parallel_config
    return 1 if context is None else context.ulysses_degree * context.ring_degree


def int8_obstacle(
    query: torch.Tensor, key: torch.Tensor, mask: Mask, backend: Any = None, parallel: Any = None
) -> str | None:
    if _BACKENDS is None or backend is not None or private(_BACKENDS, "_active_backend", "8-bit attention") != "native":
        return "a backend was chosen"
    processes = _processes(parallel)
    if processes > 1 and (_EXCHANGING is None or parallel.context_parallel_config.ring_degree > 1):
        return "context parallelism by a ring is on"
    if torch.is_grad_enabled():
        return "gradients are enabled"
    if query.shape[3] not in HEAD_SIZES:
        return "the head size is not 64 or 128"
    if min(query.shape[1], key.shape[1]) * processes < FEWEST_TOKENS:
        return f"there are under {FEWEST_TOKENS} queries or keys"
    if isinstance(mask, Pairwise):
        is_by_key = processes == 1
    else:
        is_by_key = mask is None or (mask.shape[1:-1] == (1, 1) and mask.shape[-1] >= key.shape[1])
    return _device_obstacle(query.device) if is_by_key else "the mask differs between queries"


def value_dtype(device: torch.device) -> torch.dtype:
    return torch.float16 if fp8_gemm.fp8_obstacle(device) else torch.float8_e4m3fn


def _in_8_bits(
    request: _Request, processes: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: Mask
) -> torch.Tensor:
    by_key: torch.Tensor | None
    if isinstance(mask, Pairwise):  # With booleans, the queries that are masked are seen by none, and do not matter.
        by_key, factors = mask.tokens, None if mask.tokens.dtype == torch.bool else mask.tokens
    else:
        by_key, factors = None if mask is None else mask[:, 0, 0], None
    arguments, sparsity = (query, key, value, by_key, value_dtype(query.device), factors), request.sparsity
    if sparsity is not None:
        obstacle = request.why_dense() or sparsity.obstacle(query.shape[1], key.shape[1])
        request.sparse_obstacle = obstacle
        if obstacle is None and not progress.is_early:
            return sparse_attention(*arguments, sparsity.video(query, processes), sparsity.density)
    return int8_attention(*arguments)


def _after_exchange(request: _Request, processes: int, _: Any, *arguments: Any, **__: Any) -> torch.Tensor:
    """As diffusers calls a backend: with all the tokens of this process's share of the heads."""
    return _in_8_bits(request, processes, *arguments[:4])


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
    attn: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: Mask, **options: Any
) -> torch.Tensor:
    """From [batch, tokens, heads, head size] to [batch, tokens, width]. `options` overrule the processor's."""
    processor, request, exchanging = attn.processor, attn.__dict__.get(_ATTRIBUTE), None
    backend = private(processor, "_attention_backend", "attention backends in fused blocks")
    parallel = private(processor, "_parallel_config", "context parallelism in fused blocks")
    options = {"backend": backend, "parallel_config": parallel, **options}
    if request is not None:
        parallel = options["parallel_config"]
        obstacle = request.obstacle = int8_obstacle(query, key, mask, backend, parallel)
        if obstacle is None and _processes(parallel) == 1:
            return _in_8_bits(request, 1, query, key, value, mask).flatten(2)
        if obstacle is None:
            exchanging = functools.partial(_after_exchange, request, _processes(parallel))
    if (group := query.shape[2] // key.shape[2]) > 1:  # Neither an exchange nor torch's masks take grouped keys.
        key, value = key.repeat_interleave(group, 2), value.repeat_interleave(group, 2)
    if exchanging is not None:
        out = _EXCHANGING(query, key, value, mask, forward_op=exchanging, backward_op=None, _parallel_config=parallel)
        return out.flatten(2)
    if isinstance(mask, Pairwise):
        mask = mask.tokens[:, None, None, :] * mask.tokens[:, None, :, None]
    if torch.is_grad_enabled():
        key = _OwnStrides.apply(key)
    return dispatch_attention_fn(query, key, value, mask, **options).flatten(2).to(query.dtype)
