"""The input of a projection in one pass: `cat(plain, activation(gate) * up)`, quantized per token if asked."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from .gradients import first_order, of_rows, pull_back, with_carrier
from .launcher import Launcher
from .rotation import rotate, rotated
from .rows import RowCode, empty_rows, finish_rows, load_row, round_to, row_index, row_offset, store_scale, strided
from .runtime import Operation, jit, tl

_ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": functional.silu,
    "gelu": functools.partial(functional.gelu, approximate="tanh"),
    "sigmoid": torch.sigmoid,
    "identity": lambda values: values,
}
BACKWARD_CHUNK, BACKWARD_WARPS = 1024, 4


def _activate_reference(
    gate: torch.Tensor,
    up: torch.Tensor | None,
    plain: torch.Tensor | None,
    activation: str,
    dtype: torch.dtype | None,
    rotation: int,
) -> tuple[torch.Tensor, torch.Tensor]:
    values = _ACTIVATIONS[activation](gate.float())
    if up is not None:
        values = values * up
    if plain is not None:
        values = torch.cat([plain.float(), values], -1)
    return finish_rows(values, gate.dtype, RowCode(dtype, rotation))


def _quantize_reference(x: torch.Tensor, dtype: torch.dtype | None, rotation: int) -> tuple[torch.Tensor, torch.Tensor]:
    # Given float32 rows, Inductor would store them so between finding their peaks and rounding them.
    return finish_rows(x.float() if rotation > 1 or dtype is None else x, x.dtype, RowCode(dtype, rotation))


@jit
def _activated(gate: tl.tensor, up: tl.tensor, inside: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    values = tl.load(gate, mask=inside, other=0.0).to(tl.float32)
    if KIND == "gelu":  # The tanh form of GELU, since tanh(z) = 2 sigmoid(2z) - 1.
        values *= tl.sigmoid(values * (1.5957691216 + 0.0713548163 * values * values))
    elif KIND == "silu":
        values *= tl.sigmoid(values)
    elif KIND == "sigmoid":
        values = tl.where(inside, tl.sigmoid(values), 0.0)
    if up is not None:
        values *= tl.load(up, mask=inside, other=0.0).to(tl.float32)
    return values


@jit
def activate_kernel(
    out: tl.tensor, scales: tl.tensor,
    plain: tl.tensor, plain_batch: tl.tensor, plain_token: tl.tensor,
    gate: tl.tensor, gate_batch: tl.tensor, gate_token: tl.tensor,
    up: tl.tensor, up_batch: tl.tensor, up_token: tl.tensor,
    PLAIN: tl.constexpr, WIDTH: tl.constexpr, KIND: tl.constexpr, ROTATION: tl.constexpr, CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    # The row waits in registers until its peak is known. As chunks, since one block of 18432 would round up to 32768.
    chunks: tl.constexpr = (WIDTH + CHUNK - 1) // CHUNK
    dtype: tl.constexpr = out.dtype.element_ty
    out += row_index() * WIDTH
    peaks = tl.zeros((CHUNK,), tl.float32)
    held = ()
    for chunk in tl.static_range(chunks):
        columns = chunk * CHUNK + tl.arange(0, CHUNK)
        if chunk * CHUNK < PLAIN:
            values = load_row(plain + row_offset(plain_batch, plain_token), columns, PLAIN)
        if PLAIN < WIDTH and (chunk + 1) * CHUNK > PLAIN:
            gated = _activated(
                gate + row_offset(gate_batch, gate_token) + (columns - PLAIN),
                None if up is None else up + row_offset(up_batch, up_token) + (columns - PLAIN),
                (columns >= PLAIN) & (columns < WIDTH),
                KIND,
            )
            values = values + gated if chunk * CHUNK < PLAIN else gated
        if dtype.primitive_bitwidth == 8:
            values = rotate(values, ROTATION)
            peaks = tl.maximum(peaks, tl.abs(values), tl.PropagateNan.ALL)
            held += ((values, columns),)  # type: ignore[assignment]
        else:
            tl.store(out + columns, values.to(dtype), mask=columns < WIDTH)
    if dtype.primitive_bitwidth == 8:
        factor = store_scale(scales, peaks, dtype)
        for chunk in tl.static_range(chunks):
            values, columns = held[chunk]
            tl.store(out + columns, round_to(values * factor, dtype), mask=columns < WIDTH)


_launcher = Launcher(activate_kernel)


def tiling(width: int, quantize: bool) -> tuple[int, int]:
    """Chunk size and warps: a thread reads 16 bytes at a time, and holds up to 96 values.

    That fits 128 registers, so two programs share a multiprocessor and one loads while the other stores.
    """
    warps = 4 if width <= 12288 else 8 if width <= 24576 or not quantize else 16
    return warps * 256, warps


def _launch(
    gate: torch.Tensor | None,
    up: torch.Tensor | None,
    plain: torch.Tensor | None,
    activation: str,
    dtype: torch.dtype | None,
    rotation: int,
) -> tuple[torch.Tensor, torch.Tensor]:
    first = plain if gate is None else gate
    assert first is not None
    batch, tokens, _ = first.shape
    plain_width = 0 if plain is None else plain.shape[2]
    width = plain_width + (0 if gate is None else gate.shape[2])
    out, scales = empty_rows(first, width, dtype)
    chunk, warps = tiling(width, dtype is not None)
    _launcher(
        (tokens, batch, 1), warps, out, scales,
        *strided(plain, (batch, tokens, plain_width)), *strided(gate, first.shape), *strided(up, first.shape),
        plain_width, width, activation, rotation, chunk,
    )  # fmt: skip
    return out, scales


def _launch_quantize(x: torch.Tensor, dtype: torch.dtype | None, rotation: int) -> tuple[torch.Tensor, torch.Tensor]:
    return _launch(None, None, x, "silu", dtype, rotation)


activate = Operation("activate", _activate_reference, _launch)
quantize_tokens = Operation("quantize_tokens", _quantize_reference, _launch_quantize)
# Following the reference's rotation for its shapes would take half of the time that a block takes to trace.
quantize_tokens.custom_op.register_fake(lambda x, dtype, rotation: empty_rows(x, x.shape[2], dtype))


def _backward_reference(
    gradient: torch.Tensor, gate: torch.Tensor | None, up: torch.Tensor | None, activation: str, rotation: int
) -> list[torch.Tensor]:
    """The gradients of those that there are: the plain part, the gate and `up`."""
    values = rotated(gradient.float(), rotation)
    plain_width = values.shape[2] - (0 if gate is None else gate.shape[2])
    found = [values[..., :plain_width].to(gradient.dtype, copy=True).contiguous()] if plain_width else []
    if gate is None:
        return found

    def forward(gate: torch.Tensor, up: torch.Tensor | None = None) -> torch.Tensor:
        return _activate_reference(gate, up, None, activation, None, 1)[0]

    return found + pull_back(forward, values[..., plain_width:], *([gate] if up is None else [gate, up]))


@jit
def activate_backward_kernel(
    gradient: tl.tensor, gradient_batch: tl.tensor, gradient_token: tl.tensor,
    plain_out: tl.tensor, gate_out: tl.tensor, up_out: tl.tensor,
    gate: tl.tensor, gate_batch: tl.tensor, gate_token: tl.tensor,
    up: tl.tensor, up_batch: tl.tensor, up_token: tl.tensor,
    PLAIN: tl.constexpr, WIDTH: tl.constexpr, KIND: tl.constexpr, ROTATION: tl.constexpr, CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    columns = tl.program_id(2) * CHUNK + tl.arange(0, CHUNK)
    inside, own = (columns >= PLAIN) & (columns < WIDTH), columns - PLAIN
    values = load_row(gradient + row_offset(gradient_batch, gradient_token), columns, WIDTH)
    if gate is not None:
        x = tl.load(gate + row_offset(gate_batch, gate_token) + own, mask=inside, other=0.0).to(tl.float32)
    if up is not None:
        ups = tl.load(up + row_offset(up_batch, up_token) + own, mask=inside, other=0.0).to(tl.float32)
    values = rotate(values, ROTATION)
    if PLAIN > 0:
        tl.store(plain_out + row_index() * PLAIN + columns, values.to(plain_out.dtype.element_ty), mask=columns < PLAIN)
    if gate is not None:
        opening = tl.sigmoid(x * (1.5957691216 + 0.0713548163 * x * x) if KIND == "gelu" else x)
        slope = opening * (1 - opening)
        if KIND == "gelu":
            slope *= 1.5957691216 + 0.2140644489 * x * x
        if KIND != "sigmoid":
            opening, slope = x * opening, opening + x * slope
        target = row_index() * (WIDTH - PLAIN) + own
        if up is not None:
            tl.store(up_out + target, (values * opening).to(up_out.dtype.element_ty), mask=inside)
            slope *= ups
        tl.store(gate_out + target, (values * slope).to(gate_out.dtype.element_ty), mask=inside)


_backward_launcher = Launcher(activate_backward_kernel)


def _launch_backward(
    gradient: torch.Tensor, gate: torch.Tensor | None, up: torch.Tensor | None, activation: str, rotation: int
) -> list[torch.Tensor]:
    batch, tokens, width = gradient.shape
    gated = batch, tokens, 0 if gate is None else gate.shape[2]
    plain_width = width - gated[2]
    found = [gradient.new_empty((batch, tokens, plain_width)) if plain_width else None]
    found += [None if each is None else each.new_empty(gated) for each in (gate, up)]
    _backward_launcher(
        (tokens, batch, -(-width // BACKWARD_CHUNK)), BACKWARD_WARPS, *strided(gradient, gradient.shape), *found,
        *strided(gate, gated), *strided(up, gated), plain_width, width, activation, rotation, BACKWARD_CHUNK,
    )  # fmt: skip
    return [each for each in found if each is not None]


activate_backward = Operation("activate_backward", _backward_reference, _launch_backward)


def rotate_tokens(x: torch.Tensor, rotation: int) -> torch.Tensor:
    """`rotated` in one pass, which also undoes it."""
    return x if rotation == 1 else activate_backward.run(x, None, None, "identity", rotation)[0]


class _Activate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[torch.Tensor, ...]:
        gate, up, plain, ctx.activation, dtype, rotation = arguments
        ctx.save_for_backward(gate, up)
        ctx.rotation, ctx.has_plain = rotation if dtype else 1, plain is not None
        return with_carrier(ctx, *activate.run(*arguments), gate.dtype)

    @first_order
    def backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        gate, up = ctx.saved_tensors
        found = activate_backward.run(of_rows(gradients), gate, up, ctx.activation, ctx.rotation)
        return found[ctx.has_plain], None if up is None else found[-1], found[0] if ctx.has_plain else None


class _QuantizeTokens(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, dtype: torch.dtype, rotation: int) -> tuple[torch.Tensor, ...]:
        ctx.rotation = rotation
        return with_carrier(ctx, *quantize_tokens.run(x, dtype, rotation), x.dtype)

    @first_order
    def backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        return (rotate_tokens(of_rows(gradients), ctx.rotation),)


activate.differentiably = _Activate.apply
quantize_with_carrier = _QuantizeTokens.apply  # Weights pass through `quantize_tokens` too, and want no graph.
