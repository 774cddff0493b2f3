"""A VAE's convolutions and norms on channels-last tensors, as [batch, frames, height, width, channels].

The weights stay as they are, strides included, so saving, moving and training see the stock VAE. Reordering a kernel
for each call takes little beside the convolution itself.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional

from ...kernels.groups import group_affine
from ...kernels.pixels import transform_pixels


def channels_last(x: torch.Tensor) -> torch.Tensor:
    """From diffusers' [batch, channels, frames, height, width], or a picture's four axes."""
    return (x if x.ndim == 5 else x[:, :, None]).permute(0, 2, 3, 4, 1).contiguous()


def channels_first(x: torch.Tensor, ndim: int = 5) -> torch.Tensor:
    """The way back, as a view."""
    return x.permute(0, 4, 1, 2, 3) if ndim == 5 else x.squeeze(1).permute(0, 3, 1, 2)


class Norm(NamedTuple):
    """A norm, as `transform_pixels` takes it."""

    bias: torch.Tensor | None = None
    scale: torch.Tensor | None = None
    shift: torch.Tensor | None = None
    eps: float | None = None


def norm_obstacle(norm: Any) -> str | None:
    if isinstance(norm, nn.GroupNorm):
        return None if norm.weight is not None and norm.bias is not None else "a GroupNorm has no weights"
    is_by_pixel = norm.channel_first if hasattr(norm, "gamma") else getattr(norm, "channel_dim", None) == 1
    return None if is_by_pixel else f"{type(norm).__name__} is not across the channels"


def norm_of(norm: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> Norm:
    """How `norm` treats `x + bias`."""
    if isinstance(norm, nn.GroupNorm):
        return Norm(None, *group_affine(x, bias, norm.weight, norm.bias, norm.num_groups, norm.eps))
    if not hasattr(norm, "gamma"):
        return Norm(bias, eps=norm.eps)
    shift = norm.bias.flatten() if isinstance(norm.bias, torch.Tensor) else None
    return Norm(bias, norm.gamma.flatten(), shift, 1e-24 / x.shape[4])  # `normalize` holds a length above 1e-12.


class Convolution(NamedTuple):
    """One of torch's convolutions, and how the module around it pads."""

    layer: Any
    sides: Any
    """Rows and columns, unless torch was given a word such as "same"."""
    mode: str = "zeros"
    before: int = 0
    after: int = 0
    repeats: bool = False

    @classmethod
    def of(cls, module: Any, causal: bool = True) -> Convolution:
        if not isinstance(module, nn.Conv2d | nn.Conv3d):  # LTX-2's.
            inner, frames = module.conv, module.kernel_size[0] - 1
            before, after = (frames, 0) if causal else (frames // 2, frames // 2)
            return cls(inner, inner.padding[1:], inner.padding_mode, before, after, repeats=True)
        if "spatial_padding" in vars(module):  # MiniMax-H3's.
            own = vars(module)
            return cls(module, (own["spatial_padding"],) * 2, own["spatial_padding_mode"], own["temporal_padding"])
        if "_padding" in vars(module):  # Wan's and Qwen-Image's.
            columns, _, rows, _, *frames = vars(module)["_padding"]
            return cls(module, (rows, columns), "zeros", *frames)
        frames = module.padding[:-2] * 2
        return cls(module, module.padding[-2:], module.padding_mode, *frames)

    def obstacle(self) -> str | None:
        """Seamless textures are made by changing the padding, or by replacing `_conv_forward`."""
        if self.mode not in ("zeros", "constant", "reflect") or isinstance(self.sides, str):
            return "a convolution's padding is neither zeros nor a mirror"
        return "hooks on inner modules" if "_conv_forward" in vars(self.layer) else None

    def _takes_one_slice(self, frames: int) -> bool:
        """Whether all but the last slice of a 3-D kernel would meet zeros."""
        is_causal = self.layer.weight.ndim == 5 and self.before == self.layer.kernel_size[0] - 1 and not self.after
        return frames == 1 and is_causal and not self.repeats and self.layer.dilation[0] == 1

    def operand(self, x: torch.Tensor, norm: Norm | None = None, history: torch.Tensor | None = None) -> torch.Tensor:
        """`x`, after `norm` and SiLU if that is given, with the padding that cuDNN cannot add."""
        is_alone = history is None and self._takes_one_slice(x.shape[1])
        padding = [0 if is_alone else self.before, self.after, *(self.sides if self.mode == "reflect" else (0, 0))]
        if norm is None and not any(padding):
            return x
        bias, scale, shift, eps = norm or Norm()
        history = channels_last(history.to(x)) if history is not None and self.before else None
        return transform_pixels(x, bias, None, scale, shift, eps, norm is not None, 1, padding, self.repeats, history)

    def __call__(self, operand: torch.Tensor) -> torch.Tensor:
        """Without the bias, which torch would add in a pass of its own."""
        layer, weight, sides = self.layer, self.layer.weight, (0, 0) if self.mode == "reflect" else self.sides
        if weight.ndim == 4 or self._takes_one_slice(operand.shape[1]):
            weight = (weight if weight.ndim == 4 else weight[:, :, -1]).contiguous(memory_format=torch.channels_last)
            x, stride, dilation = channels_first(operand, 4), layer.stride[-2:], layer.dilation[-2:]
            return channels_last(functional.conv2d(x, weight, None, stride, sides, dilation, layer.groups))
        x, weight = channels_first(operand), weight.contiguous(memory_format=torch.channels_last_3d)
        return channels_last(
            functional.conv3d(x, weight, None, layer.stride, (0, *sides), layer.dilation, layer.groups)
        )

    def with_bias(self, out: torch.Tensor) -> torch.Tensor:
        return out if self.layer.bias is None else transform_pixels(out, self.layer.bias)
