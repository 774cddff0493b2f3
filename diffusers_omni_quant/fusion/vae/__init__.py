"""Speeds up a VAE's encoder and decoder, and a UNet's convolutions, by rules on their modules. No weight changes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from ...kernels.groups import group_affine
from ...kernels.pixels import transform_pixels
from ..forward import ATTRIBUTE
from ..guard import FusedForward, Fusion
from . import minimax_h3
from .rules import RULES

# Another VAE's code may take a `view` that a channels-last tensor does not allow.
VAES = (
    "AutoencoderKL",
    "AutoencoderKLFlux2",
    "AutoencoderKLLTX2Video",
    "AutoencoderKLMiniMaxH3",
    "AutoencoderKLQwenImage",
    "AutoencoderKLQwenImage21",
    "AutoencoderKLWan",
)
_RULES = {rule.block: rule for rule in (*RULES, minimax_h3.FUSION)}


class VaeForward(FusedForward):
    has_backward = False

    def _attempt(self, x: torch.Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return "autocast is on" if torch.is_autocast_enabled(x.device.type) else super()._attempt(x, args, kwargs)


class PixelForward(VaeForward):
    """Its result is channels last, unless it leaves the encoder or the decoder."""

    axes = (4, 5)

    def __init__(self, block: nn.Module, fusion: Fusion, is_last: bool) -> None:
        super().__init__(block, fusion)
        self.is_last, self.may_replay = is_last, False

    def obstacle(self, device: torch.device) -> str | None:
        return super().obstacle(device) or kernel_obstacle(device)

    def _traced(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._stock(args, kwargs)  # Inductor chooses layouts itself.

    def _eager(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = super()._eager(args, kwargs)
        if isinstance(result, str):
            result = self._stock(args, kwargs)
        return result.contiguous() if self.is_last else result


def kernel_obstacle(device: torch.device) -> str | None:
    return transform_pixels.obstacle(device) or group_affine.obstacle(device)


def _matches(parent: nn.Module) -> Iterator[tuple[str, nn.Module, Fusion]]:
    """The outermost modules that have a rule."""
    for name, module in parent.named_children():
        kind = type(module)
        if kind.__name__ in _RULES and kind.__module__.startswith(("torch.", "diffusers.")):
            yield name, module, _RULES[kind.__name__]
        elif not hasattr(module, "processor"):  # Attention's norm takes tokens.
            yield from _matches(module)


def is_known_vae(model: nn.Module) -> bool:
    return type(model).__name__ in VAES and type(model).__module__.startswith("diffusers.")


def is_known_unet(model: nn.Module) -> bool:
    return type(model).__name__ == "UNet2DConditionModel" and type(model).__module__.startswith("diffusers.")


def _halves(vae: nn.Module) -> list[nn.Module]:
    return [half for name, half in vae.named_children() if is_known_vae(vae) and name in ("encoder", "decoder")]


def fuse_vae(vae: nn.Module) -> None:
    """A VAE of another class is left alone."""
    unfuse_vae(vae)
    for half in _halves(vae):
        for name, module, rule in _matches(half):
            is_transformer = rule is minimax_h3.FUSION
            (VaeForward(module, rule) if is_transformer else PixelForward(module, rule, name == "conv_out")).install()


def fuse_unet(unet: nn.Module) -> None:
    """Between its transformer blocks, Stable Diffusion's UNet is made of a VAE's modules."""
    if is_known_unet(unet):
        for name, module, rule in _matches(unet):
            forward = PixelForward(module, rule, name == "conv_out")
            forward.may_replay = rule.block == "ResnetBlock2D"  # The others are too short.
            forward.install()


def unfuse_vae(vae: nn.Module) -> None:
    for module in (module for half in _halves(vae) for module in half.modules() if ATTRIBUTE in vars(module)):
        vars(module)[ATTRIBUTE].remove()
