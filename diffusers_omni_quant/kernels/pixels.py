"""All that a VAE does between two convolutions, in one pass: bias, residual, norm, SiLU, upsampling and padding.

Tensors are [batch, frames, height, width, channels], and contiguous. `scale` and `shift` are [channels], or have a row
for each frame of each sample. With `eps`, each pixel first passes an RMSNorm. `zoom` is 1 or 2.

`padding` is the frames before, the frames after, and the rows and columns that are mirrored on each side. New frames
repeat the nearest one if `repeats`. Otherwise they are zeros, but for the last few before, which `history` gives.
"""

from __future__ import annotations

import torch
from torch.nn import functional

from .launcher import Launcher
from .runtime import Operation, jit, tl

_VALUES = 4096  # In a program of four warps.


def _reference(
    x: torch.Tensor,
    bias: torch.Tensor | None = None,
    residual: torch.Tensor | None = None,
    scale: torch.Tensor | None = None,
    shift: torch.Tensor | None = None,
    eps: float | None = None,
    silu: bool = False,
    zoom: int = 1,
    padding: list[int] | None = None,
    repeats: bool = False,
    history: torch.Tensor | None = None,
) -> torch.Tensor:
    def by_frame(table: torch.Tensor) -> torch.Tensor:
        return table if table.ndim == 1 else table.view(*x.shape[:2], 1, 1, -1)

    values = sum((term.float() for term in (bias, residual) if term is not None), x.float())
    if eps is not None:
        values = values * torch.rsqrt(values.square().mean(-1, keepdim=True) + eps)
    values = values if scale is None else values * by_frame(scale)
    values = values if shift is None else values + by_frame(shift)
    values = (functional.silu(values) if silu else values).to(x.dtype)
    values = values.repeat_interleave(zoom, 2).repeat_interleave(zoom, 3)
    before, after, rows, columns = padding or (0, 0, 0, 0)
    if history is not None:
        values, before = torch.cat([history, values], 1), before - history.shape[1]
    values = functional.pad(values.movedim(-1, 1), (columns, columns, rows, rows, 0, 0), "reflect")
    values = functional.pad(values, (0, 0, 0, 0, before, after), "replicate" if repeats else "constant")
    return values.movedim(1, -1).contiguous()


@jit
def _mirrored(index: tl.tensor, size: tl.tensor) -> tl.tensor:
    return size - 1 - tl.abs(size - 1 - tl.abs(index))


@jit
def _by_channel(table: tl.tensor, channels: tl.tensor, CHANNELS: tl.constexpr) -> tl.tensor:
    return tl.load(table + channels, mask=channels < CHANNELS, other=0.0).to(tl.float32)


_SIZES = ["frames", "height", "width", "before", "after", "rows", "columns", "known", "zoom", "by_frame"]
# Each mix of constants would be a kernel of its own, and a VAE's first call would wait seconds for them all.
_SWITCHES = ["repeats", "has_bias", "has_residual", "has_scale", "has_shift", "silu"]


@jit(do_not_specialize=_SIZES + _SWITCHES)
def pixels_kernel(
    out: tl.tensor, x: tl.tensor, bias: tl.tensor, residual: tl.tensor, scale: tl.tensor, shift: tl.tensor,
    history: tl.tensor, frames: tl.tensor, height: tl.tensor, width: tl.tensor,
    before: tl.tensor, after: tl.tensor, rows: tl.tensor, columns: tl.tensor, known: tl.tensor, zoom: tl.tensor,
    by_frame: tl.tensor, repeats: tl.tensor, has_bias: tl.tensor, has_residual: tl.tensor, has_scale: tl.tensor,
    has_shift: tl.tensor, silu: tl.tensor, eps: tl.tensor,
    CHANNELS: tl.constexpr, BLOCK: tl.constexpr, PIXELS: tl.constexpr,
) -> None:  # fmt: skip
    out_frames, out_height, out_width = before + frames + after, height * zoom + 2 * rows, width * zoom + 2 * columns
    runs = tl.cdiv(out_width, PIXELS)
    line = tl.program_id(0) // runs
    sample, frame = (line // out_height // out_frames).to(tl.int64), line // out_height % out_frames - before
    column, channels = tl.program_id(0) % runs * PIXELS + tl.arange(0, PIXELS)[:, None], tl.arange(0, BLOCK)[None, :]
    inside = (column < out_width) & (channels < CHANNELS)
    out += line.to(tl.int64) * out_width * CHANNELS + (column * CHANNELS + channels)
    row = _mirrored(line % out_height - rows, height * zoom) >> (zoom - 1)
    places = (_mirrored(column - columns, width * zoom) >> (zoom - 1)) * CHANNELS + channels
    if repeats != 0:
        frame = tl.minimum(tl.maximum(frame, 0), frames - 1)
    if (frame < 0) | (frame >= frames):
        earlier = history + ((sample * known + known + frame) * height + row) * width * CHANNELS + places
        filled = tl.where((frame < 0) & (frame >= -known), out_width, 0)
        tl.store(out, tl.load(earlier, mask=inside & (column < filled), other=0.0), mask=inside)
    else:
        source = sample * frames + frame
        start = (source * height + row) * width * CHANNELS
        values = tl.load(x + start + places, mask=inside, other=0.0).to(tl.float32)
        if has_bias != 0:
            values += _by_channel(bias, channels, CHANNELS)
        if has_residual != 0:
            values += tl.load(residual + start + places, mask=inside, other=0.0).to(tl.float32)
        if eps >= 0:
            values *= tl.rsqrt(tl.sum(values * values, 1) / CHANNELS + eps)[:, None]
        if has_scale != 0:
            values *= _by_channel(scale + source * (by_frame * CHANNELS), channels, CHANNELS)
        if has_shift != 0:
            values += _by_channel(shift + source * (by_frame * CHANNELS), channels, CHANNELS)
        if silu != 0:
            values *= tl.sigmoid(values)
        tl.store(out, values.to(out.dtype.element_ty), mask=inside)


_launcher = Launcher(pixels_kernel)


def tiling(channels: int) -> tuple[int, int]:
    """The channels and the pixels that a program takes."""
    block = 1 << (channels - 1).bit_length()
    return block, max(min(_VALUES // block, 256), 1)


def _launch(
    x: torch.Tensor,
    bias: torch.Tensor | None = None,
    residual: torch.Tensor | None = None,
    scale: torch.Tensor | None = None,
    shift: torch.Tensor | None = None,
    eps: float | None = None,
    silu: bool = False,
    zoom: int = 1,
    padding: list[int] | None = None,
    repeats: bool = False,
    history: torch.Tensor | None = None,
) -> torch.Tensor:
    batch, frames, height, width, channels = x.shape
    before, after, rows, columns = padding or (0, 0, 0, 0)
    known = 0 if history is None else history.shape[1]
    if (
        rows >= height * zoom
        or columns >= width * zoom
        or any(table is not None and table.shape[-1] != channels for table in (bias, scale, shift))
        or (residual is not None and residual.shape != x.shape)
        or (history is not None and history.shape != (batch, known, height, width, channels))
    ):
        raise ValueError(f"The weights, the padding or the other frames do not fit a tensor of shape {tuple(x.shape)}.")
    shape = batch, before + frames + after, height * zoom + 2 * rows, width * zoom + 2 * columns, channels
    out, (block, pixels), terms = x.new_empty(shape), tiling(channels), (bias, residual, scale, shift)
    _launcher(
        (batch * shape[1] * shape[2] * -(-shape[3] // pixels), 1, 1), 4,
        out, x, *(x if each is None else each for each in (*terms, history)),
        frames, height, width, before, after, rows, columns, known, zoom, int(scale is not None and scale.ndim > 1),
        int(repeats), *(int(each is not None) for each in terms), int(silu), -1.0 if eps is None else float(eps),
        channels, block, pixels,
    )  # fmt: skip
    return out


transform_pixels = Operation("transform_pixels", _reference, _launch)
