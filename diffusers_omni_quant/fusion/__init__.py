"""Faster forwards for blocks: one file per family, built from `kernels`, and `torch.compile` for all others."""

from __future__ import annotations

from diffusers import ModelMixin
from torch import nn

from ..layers import PackedWeight
from . import decoder, flux1, flux2, flux3, krea2, ltx2, minimax_h3, qwen_image, qwen_image21, wan, z_image
from .attention import ask_for_int8, forget_requests
from .blocks import repeated_blocks, worth_compiling
from .compiled import CompiledForward, StockForward
from .forward import ATTRIBUTE, BlockForward
from .guard import FusedForward
from .sparsity import Sparsity
from .vae import fuse_unet, fuse_vae

_FAMILIES = (decoder, flux1, flux2, flux3, krea2, ltx2, minimax_h3, qwen_image, qwen_image21, wan, z_image)
FUSIONS = {fusion.block: fusion for family in _FAMILIES for fusion in family.FUSIONS}


def fuse_blocks(model: nn.Module, attention: str | None = None, density: float = 1.0) -> None:
    unfuse_blocks(model)
    fuse_vae(model)
    for block in model.modules():
        if type(block).__name__ in FUSIONS and any(isinstance(module, PackedWeight) for module in block.modules()):
            FusedForward(block, FUSIONS[type(block).__name__]).install()
    has_fused_blocks = bool(block_forwards(model))
    if attention is not None and has_fused_blocks and isinstance(model, ModelMixin):
        sparsity = Sparsity(model, density) if attention == "sparse" else None
        for index, fused in enumerate(fused_blocks(model).values()):
            ask_for_int8(fused.owner.module, sparsity, is_first=index == 0)
    for blocks in repeated_blocks(model):
        # An encoder runs once for a request, and would take hundreds of requests to earn back a compile.
        to_compile = worth_compiling(blocks, model) if isinstance(model, ModelMixin) else []
        for block in blocks:
            if block in to_compile and not block_forwards(block):
                CompiledForward(block, attention is not None).install()
            elif not has_fused_blocks:
                StockForward(block).install()
    for forward in block_forwards(model).values():
        forward.may_replay &= attention != "sparse"  # Its kernels depend on the step.
    fuse_unet(model)


def block_forwards(model: nn.Module) -> dict[str, BlockForward]:
    return {name: vars(block)[ATTRIBUTE] for name, block in model.named_modules() if ATTRIBUTE in vars(block)}


def fused_blocks(model: nn.Module) -> dict[str, FusedForward]:
    return {name: forward for name, forward in block_forwards(model).items() if isinstance(forward, FusedForward)}


def serves_attention(model: nn.Module) -> bool:
    """Whether any block can take another attention than its own."""
    return any(type(forward) in (FusedForward, CompiledForward) for forward in block_forwards(model).values())


def unfuse_blocks(model: nn.Module) -> None:
    for forward in block_forwards(model).values():
        forward.remove()
    forget_requests(model)


def drop_graphs(model: nn.Module) -> None:
    """A graph of weights that have moved is never replayed, but would hold its memory."""
    for forward in block_forwards(model).values():
        forward.replays.clear()
