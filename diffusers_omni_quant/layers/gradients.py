"""Quantized layers under autograd. They keep the packed weight and the rounded input, and no decoded copy of either."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..formats import FORMATS, Payload
from ..kernels.activate import rotate_tokens
from ..kernels.gradients import carrier, first_order
from ..kernels.rows import RowCode
from ..products import Activations, LowRank, Update
from ..products.backward import as_update, decoded, input_gradient
from ..products.low_rank import joined


def scaled(values: torch.Tensor, factors: torch.Tensor | None) -> torch.Tensor:
    return values if factors is None else (values * factors).to(values.dtype)


def _weight_of(layer: Any) -> Payload:
    """Detached, so that it stays where it is when offloading moves the layer."""
    qweight, scale = layer.payload()
    return Payload(qweight.detach(), scale)


class PlainInputProduct(torch.autograd.Function):
    """For a layer that takes its input unrounded."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, bias: torch.Tensor | None, layer: Any) -> torch.Tensor:
        ctx.format, ctx.code = FORMATS[layer.format], None if layer.product_obstacle(x.device) else layer.code
        ctx.save_for_backward(*_weight_of(layer), layer.input_scale())
        # Autograd forbids changing a view that a Function returns, and callers do add in place.
        return layer.multiply(Activations(x), layer.code_on(x.device)).detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, torch.Tensor | None, None]:
        (for_input, for_bias, _), (qweight, scale, factors), code = ctx.needs_input_grad, ctx.saved_tensors, ctx.code
        weight, of_input = Payload(qweight, scale), None
        if for_input and (code is None or code.dtype is None or torch.is_grad_enabled() or not gradient.numel()):
            of_input = scaled(gradient @ ctx.format.decode(weight, gradient.dtype), factors)
        elif for_input:
            of_input = scaled(rotate_tokens(input_gradient(gradient, ctx.format, weight, code), code.rotation), factors)
        return of_input, gradient.sum((0, 1)) if for_bias else None, None


class _Products(torch.autograd.Function):
    """All but the products themselves: its outputs are carriers. Its inputs end with each layer's bias, down and up."""

    @staticmethod
    def forward(
        ctx: Any, call: tuple[Activations, Sequence[Any], RowCode, list[Update | None]], *inputs: Any
    ) -> tuple[torch.Tensor, ...]:
        x, layers, ctx.code, updates = call
        ctx.formats = [FORMATS[layer.format] for layer in layers]
        saved: list[Any] = list(x.in_code(ctx.code)) if any(ctx.needs_input_grad[3::3]) else [None, None]
        for layer, down, update in zip(layers, inputs[2::3], updates, strict=True):
            saved += *_weight_of(layer), down, *(update or (None, None))
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        (batch, tokens, _), device = x.values.shape, x.values.device
        return tuple(carrier((batch, tokens, layer.out_features), x.dtype, device) for layer in layers)

    @first_order
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[Any, ...]:
        (codes, scales, *saved), (_, for_input, *needs) = ctx.saved_tensors, ctx.needs_input_grad
        found: list[torch.Tensor | None] = [None] * len(needs)
        live = [(at, gradient) for at, gradient in enumerate(gradients) if gradient is not None]
        of_hidden, downs = [], {}
        for at, gradient in live:
            (down, hidden, up), rows = saved[5 * at + 2 : 5 * at + 5], gradient.flatten(0, 1)
            if needs[3 * at]:
                found[3 * at] = rows.sum(0)
            if needs[3 * at + 2]:
                found[3 * at + 2] = rows.t() @ hidden.flatten(0, 1)
            if down is not None:
                of_hidden.append(gradient @ up)
                downs[3 * at + 1] = down
        # The down projections read one input, so from here on they count as one.
        total = update = None
        if downs:
            of_all, down = joined(of_hidden, 2), joined(list(downs.values()), 0)
            update = as_update(of_all, down, ctx.code) if for_input else None
        if downs and codes is not None:
            of_down = (of_all.flatten(0, 1).t() @ decoded(codes, scales, ctx.code, of_all.dtype)).to(down.dtype)
            for at, part in zip(downs, of_down.split_with_sizes(list(map(len, downs.values()))), strict=True):
                found[at] = part
        for at, gradient in live if for_input else ():
            part = input_gradient(gradient, ctx.formats[at], Payload(*saved[5 * at : 5 * at + 2]), ctx.code, update)
            total, update = part if total is None else total.add_(part), None
        return None, total, *found


class _Results(torch.autograd.Function):
    """Gives carriers their values. It saves nothing, so a recomputation that needs no more stops before it."""

    @staticmethod
    def forward(ctx: Any, compute: Callable[[], list[torch.Tensor]], *carriers: torch.Tensor) -> tuple[Any, ...]:
        ctx.set_materialize_grads(False)
        return tuple(result.detach() for result in compute())

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[Any, ...]:
        return None, *gradients


def _as_one(terms: Sequence[LowRank], device: torch.device) -> list[LowRank]:
    """At most one term, with no scaling. Autograd finds the way back to each adapter."""
    if not terms:
        return []
    downs, ups = [down.to(device) for down, _, _ in terms], []
    for _, up, scaling in terms:
        is_one = not isinstance(scaling, torch.Tensor) and scaling == 1
        ups.append((up if is_one else up * scaling).to(device))
    return [LowRank(joined(downs, 0), joined(ups, 1))]


def multiply_with_gradients(
    x: Activations, layers: Sequence[Any], code: RowCode, terms: Sequence[Sequence[LowRank]]
) -> list[torch.Tensor]:
    """The outputs of layers that take `x` in one 8-bit `code`, each with its adapters."""
    x.in_code(code)
    terms = [_as_one(each, x.values.device) for each in terms]
    with torch.no_grad():
        updates = layers[0].updates(x, code, terms) if any(terms) else [None] * len(layers)
    inputs: list[torch.Tensor | None] = []
    for layer, each in zip(layers, terms, strict=True):
        inputs += layer._parameters["bias"], *(each[0][:2] if each else (None, None))

    def compute() -> list[torch.Tensor]:
        return [layer.multiply(x, code, update) for layer, update in zip(layers, updates, strict=True)]

    return list(_Results.apply(compute, *_Products.apply((x, layers, code, updates), x.carrier, *inputs)))
