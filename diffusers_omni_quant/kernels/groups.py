"""The GroupNorm of `x + bias`, as a scale and a shift of `x` for each frame and channel.

`x` is [batch, frames, height, width, channels], and contiguous. Each frame is normalized on its own. `bias` is
[channels], or has a row for each frame of each sample.
"""

from __future__ import annotations

import torch

from .launcher import Launcher
from .pixels import tiling
from .runtime import Operation, jit, tl

PARTS = 512  # Of a frame, at most. A program sums each.


def _reference(
    x: torch.Tensor, bias: torch.Tensor | None, weight: torch.Tensor, offset: torch.Tensor, groups: int, eps: float
) -> tuple[torch.Tensor, torch.Tensor]:
    added = (torch.zeros_like(weight) if bias is None else bias).float().view(-1, len(weight))
    values = (x.float().flatten(0, 1).flatten(1, 2) + added[:, None]).unflatten(-1, (groups, -1))
    variance, mean = (each.repeat_interleave(values.shape[3], 1) for each in torch.var_mean(values, (1, 3), False))
    scale = weight * torch.rsqrt(variance + eps)
    return scale, offset + (added - mean) * scale


@jit(do_not_specialize=["pixels", "span"])
def sums_kernel(
    sums: tl.tensor, x: tl.tensor, pixels: tl.tensor, span: tl.tensor,
    CHANNELS: tl.constexpr, BLOCK: tl.constexpr, PIXELS: tl.constexpr, PARTS: tl.constexpr,
) -> None:  # fmt: skip
    frame, part, channels = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, BLOCK)
    x += frame * pixels * CHANNELS + channels[None, :]
    # Sums are of differences from the first pixel, or a large mean would leave no digits for the variance.
    first = tl.load(x, mask=channels[None, :] < CHANNELS, other=0.0).to(tl.float32)
    total, squares = tl.zeros((PIXELS, BLOCK), tl.float32), tl.zeros((PIXELS, BLOCK), tl.float32)
    for start in range(0, span, PIXELS):
        pixel = part * span + start + tl.arange(0, PIXELS)[:, None]
        inside = (pixel < pixels) & (channels[None, :] < CHANNELS)
        values = tl.load(x + pixel.to(tl.int64) * CHANNELS, mask=inside, other=0.0).to(tl.float32)
        values = tl.where(inside, values - first, 0.0)
        total += values
        squares += values * values
    sums += (frame * PARTS + part) * (2 * CHANNELS) + channels
    tl.store(sums, tl.sum(total, 0), mask=channels < CHANNELS)
    tl.store(sums + CHANNELS, tl.sum(squares, 0), mask=channels < CHANNELS)


@jit(do_not_specialize=["pixels", "parts", "bias_rows", "eps", "width", "size"])
def affine_kernel(
    scale: tl.tensor, shift: tl.tensor, sums: tl.tensor, x: tl.tensor,
    bias: tl.tensor, weight: tl.tensor, offset: tl.tensor, pixels: tl.tensor, parts: tl.tensor,
    bias_rows: tl.tensor, eps: tl.tensor, width: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr, PARTS: tl.constexpr,
) -> None:  # fmt: skip
    frame, inside = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK) < size
    channels, part = tl.program_id(1) * size + tl.arange(0, BLOCK), tl.arange(0, PARTS)[:, None]
    sums += (frame * PARTS + part) * (2 * width) + channels[None, :]
    filled = (part < parts) & inside[None, :]
    means = tl.sum(tl.load(sums, mask=filled, other=0.0), 0) / pixels
    variances = tl.maximum(tl.sum(tl.load(sums + width, mask=filled, other=0.0), 0) / pixels - means * means, 0.0)
    bias += frame % tl.maximum(bias_rows, 1) * width
    added = tl.load(bias + channels, mask=inside, other=0.0).to(tl.float32)
    added = tl.where(bias_rows > 0, added, 0.0)
    means += tl.load(x + frame * pixels * width + channels, mask=inside, other=0.0).to(tl.float32) + added
    mean = tl.sum(means) / size
    variance = tl.sum(tl.where(inside, variances + (means - mean) * (means - mean), 0.0)) / size
    factor = tl.load(weight + channels, mask=inside, other=0.0).to(tl.float32) * tl.rsqrt(variance + eps)
    moved = tl.load(offset + channels, mask=inside, other=0.0).to(tl.float32) + (added - mean) * factor
    tl.store(scale + frame * width + channels, factor, mask=inside)
    tl.store(shift + frame * width + channels, moved, mask=inside)


_sum, _finish = Launcher(sums_kernel), Launcher(affine_kernel)


def _launch(
    x: torch.Tensor, bias: torch.Tensor | None, weight: torch.Tensor, offset: torch.Tensor, groups: int, eps: float
) -> tuple[torch.Tensor, torch.Tensor]:
    frames, pixels, channels = x.shape[0] * x.shape[1], x.shape[2] * x.shape[3], x.shape[4]
    if channels != len(weight) or (bias is not None and bias.numel() not in (channels, frames * channels)):
        raise ValueError(f"The norm's weights or the bias do not fit a tensor of shape {tuple(x.shape)}.")
    (block, step), size = tiling(channels), channels // groups
    span = max(-(-pixels // (PARTS * step)), 4) * step
    parts = -(-pixels // span)
    sums = x.new_empty(frames, PARTS, 2, channels, dtype=torch.float32)
    scale, shift = (sums.new_empty(frames, channels) for _ in range(2))
    _sum((frames, parts, 1), 8, sums, x, pixels, span, channels, block, step, PARTS)
    _finish(
        (frames, groups, 1), 8,
        scale, shift, sums, x, weight if bias is None else bias, weight, offset, pixels, parts,
        0 if bias is None else bias.numel() // channels, float(eps), channels, size, tiling(max(size, 16))[0], PARTS,
    )  # fmt: skip
    return scale, shift


group_affine = Operation("group_affine", _reference, _launch)
