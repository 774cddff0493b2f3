"""Faster forwards for the blocks of some families, one file per family, built from `kernels`."""

from __future__ import annotations

from torch import nn

from ..common.forwards import class_forward, replace_forward
from ..layers import PackedWeight
from . import decoder, flux1, flux2, flux3, krea2, ltx2, minimax_h3, qwen_image, qwen_image21, wan, z_image
from .attention import ask_for_int8
from .guard import FusedForward

_FAMILIES = (decoder, flux1, flux2, flux3, krea2, ltx2, minimax_h3, qwen_image, qwen_image21, wan, z_image)
FUSIONS = {fusion.block: fusion for family in _FAMILIES for fusion in family.FUSIONS}

_ATTRIBUTE = "_fused_forward"  # Hooks wrap `forward` itself, and hide what it was.


def fuse_blocks(model: nn.Module, attention: str | None = None) -> None:
    """Hooks that a block has, such as a step cache's, go on to wrap its fused forward."""
    unfuse_blocks(model)
    for block in model.modules():
        if type(block).__name__ in FUSIONS and any(isinstance(module, PackedWeight) for module in block.modules()):
            fused = block.__dict__[_ATTRIBUTE] = FusedForward(block, FUSIONS[type(block).__name__])
            if not replace_forward(block, class_forward(block), fused):
                fused.fixed_obstacle = "the block's forward was replaced"
            if attention is not None:
                ask_for_int8(block)


def fused_blocks(model: nn.Module) -> dict[str, FusedForward]:
    return {name: block.__dict__[_ATTRIBUTE] for name, block in model.named_modules() if _ATTRIBUTE in block.__dict__}


def unfuse_blocks(model: nn.Module) -> None:
    for fused in fused_blocks(model).values():
        block = fused.owner.module
        fused.fixed_obstacle = "unfused"  # A wrapper of the user's may still hold it.
        replace_forward(block, fused, class_forward(block))
        del block.__dict__[_ATTRIBUTE]
