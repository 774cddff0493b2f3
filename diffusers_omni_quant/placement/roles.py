"""What a model does in its pipeline, which decides how often it runs and what its calls need."""

from __future__ import annotations

from enum import Enum

from torch import nn


class Role(Enum):
    """In the order of their claims on spare GPU memory."""

    DENOISER = 0
    HELPER = 1
    """Runs in every step beside a denoiser, as a ControlNet does."""
    VAE = 2
    ENCODER = 3
    """Runs once for a call."""


def is_denoiser(name: str, model_class: type) -> bool:
    homes = ("diffusers.models.transformers.", "diffusers.models.unets.")
    is_one = any(base.__module__.startswith(homes) for base in model_class.__mro__)
    return is_one or name.startswith(("transformer", "unet")) or name.endswith("transformer")


def role_of(name: str, model: nn.Module) -> Role:
    if is_denoiser(name, type(model)):
        return Role.DENOISER
    if "ControlNet" in type(model).__name__:
        return Role.HELPER
    return Role.VAE if callable(getattr(model, "decode", None)) else Role.ENCODER
