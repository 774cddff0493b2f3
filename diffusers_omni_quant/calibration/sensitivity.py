"""Measures how far each layer's rounding error moves the model's output."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import nn

from .. import ggml
from ..common.private import tree_leaves
from .calls import Calls
from .moments import Moments
from .rounding import calibrated, weight_errors

_PROBE_TYPE = "Q4_0"  # It fits every width that any type fits.
# One layer's true error would drown in that of the arithmetic, whose rounding changes wherever any value does.
_GAIN = 4.0
_ENOUGH_OUTPUTS = 2**21  # Four calls of FLUX.2 at 1024x1024.
_SAMPLED_WEIGHTS = 2**18


def _flat(output: object) -> torch.Tensor:
    tensors = (leaf for leaf in tree_leaves(output) if isinstance(leaf, torch.Tensor) and leaf.is_floating_point())
    return torch.cat([tensor.flatten().float() for tensor in tensors])


class Probe:
    def __init__(self, calls: Calls) -> None:
        self._calls = calls
        self._expected: list[torch.Tensor] = []
        while len(self._expected) < len(calls) and sum(map(len, self._expected)) < _ENOUGH_OUTPUTS:
            self._expected.append(_flat(calls.replay(len(self._expected))))

    def _effect(self, layer: nn.Module, errors: torch.Tensor) -> float | None:
        """The output's mean relative squared error if the layer's weight is off by `errors`. None if it never ran."""
        ran = False

        def disturb(layer: nn.Module, args: tuple[torch.Tensor, ...], out: torch.Tensor) -> torch.Tensor:
            nonlocal ran
            ran = True
            return out + _GAIN * nn.functional.linear(args[0], errors.to(args[0]))

        with layer.register_forward_hook(disturb):
            gaps = [
                (_flat(self._calls.replay(index)) - expected).square().sum() / expected.square().sum()
                for index, expected in enumerate(self._expected)
            ]
        effect = float(torch.stack(gaps).mean()) / _GAIN**2
        return effect if ran and effect < float("inf") else None

    def sensitivity(self, name: str, weight: torch.Tensor, moments: Moments) -> float | None:
        """The layer's effect under calibrated rounding, for each unit of `plain_errors`."""
        errors = weight_errors(weight, calibrated(weight, _PROBE_TYPE, moments)[0], _PROBE_TYPE)
        effect = self._effect(self._calls.model.get_submodule(name), errors)
        return effect and effect / plain_errors(weight, [_PROBE_TYPE])[_PROBE_TYPE]


def plain_errors(weight: torch.Tensor, types: Iterable[str]) -> dict[str, float]:
    """The relative squared error of each type, on a sample of the rows. Calibration lowers all by about one factor."""
    rows, tiny = weight[:: max(1, weight.numel() // _SAMPLED_WEIGHTS)].float(), torch.finfo(torch.float32).tiny
    energy = float(rows.square().sum()) + tiny
    return {
        kind: float(weight_errors(rows, ggml.encode(rows, kind), kind).square().sum()) / energy + tiny for kind in types
    }
