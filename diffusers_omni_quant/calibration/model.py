"""Calibrates one model, given a sample of its calls. The model itself is only run, never changed."""

from __future__ import annotations

import statistics
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from tqdm.auto import tqdm

from ..common.cpu_memory import to_host
from ..common.errors import InputError
from ..planning.blueprint import Blueprint
from ..planning.configs import GGUFConfig
from ..planning.plan import LayerPlan
from ..planning.planner import plan_online
from ..weights.checkpoints.stored import Stored, in_memory
from .calls import Calls
from .moments import Moments, Workspace, moments_of
from .rounding import calibrated
from .sensitivity import Probe, plain_errors
from .sizing import Budget

Reader = Callable[[str], torch.Tensor]  # Gives a tensor of the unquantized model.


class Calibration:
    """Making one reads no weight, and raises every mistake that a type or a size can show."""

    def __init__(self, blueprint: Blueprint, quant_type: str | None, size: int | None) -> None:
        self.config = GGUFConfig(quant_type=quant_type or "Q8_0")
        self.plan, self._model = plan_online(self.config, blueprint, {}), blueprint.name
        self._shapes = {n: blueprint.shapes[f"{n}.weight"] for n, layer in self.plan.layers.items() if layer.format}
        self._budget = None if size is None else Budget(blueprint, list(self._shapes), size)
        self.moments_size = sum(4 * columns**2 for _, columns in self._shapes.values())
        self.result_size = size or self.plan.packed_bytes(self._shapes)

    @property
    def least_workspace(self) -> int:
        """Rounding holds up to four matrices of moments, and four copies of the weight."""
        return max(16 * columns * (columns + rows) for rows, columns in self._shapes.values())

    def run(self, calls: Calls, read: Reader, workspace: Workspace) -> dict[str, Stored]:
        """Complete the plan, and give each packed layer's weight."""

        def layers(stage: str) -> Iterator[tuple[str, torch.Tensor, Moments]]:
            widths = {name: columns for name, (_, columns) in self._shapes.items()}
            progress = tqdm(moments_of(calls, widths, workspace), stage, len(widths), leave=False, disable=None)
            for name, moments in progress:
                weight = read(f"{name}.weight").detach().to(workspace.device)
                if not weight.isfinite().all():
                    raise InputError(f"Cannot quantize {name}.weight of {self._model}: it is not finite.")
                yield name, weight, moments

        if self._budget is not None:
            self._plan_within(self._budget, Probe(calls), layers)
        weights = {}
        for name, weight, moments in layers("Rounding layers"):
            layer = self.plan.layers[name]
            assert layer.format is not None
            packed, note = calibrated(weight, layer.format, moments)
            weights[name] = Stored(layer.format, self._shapes[name], in_memory(to_host(packed)).read_rows)
            self.plan.layers[name] = replace(layer, note="; ".join(filter(None, (layer.note, note or "calibrated"))))
        return weights

    def _plan_within(
        self, budget: Budget, probe: Probe, layers: Callable[[str], Iterator[tuple[str, torch.Tensor, Moments]]]
    ) -> None:
        measured, errors = {}, {}
        for name, weight, moments in layers("Measuring layers"):
            measured[name] = probe.sensitivity(name, weight, moments)
            errors[name] = plain_errors(weight, budget.types[name])
        # A layer that these calls never reach may matter to others, so it counts as a typical one.
        typical = statistics.median([each for each in measured.values() if each] or [1.0])
        costs = {
            name: {kind: error * (typical if factor is None else factor) for kind, error in errors[name].items()}
            for name, factor in measured.items()
        }
        types = budget.best_types(costs)
        total = sum(costs[name][kind] for name, kind in types.items()) or 1.0
        for name, kind in types.items():
            self.plan.layers[name] = LayerPlan(kind, self.config.product_for(kind, self._shapes[name]))
        self.plan.error_shares = {name: float(f"{costs[name][kind] / total:.3g}") for name, kind in types.items()}
        self.config = GGUFConfig(quant_type=Counter(types.values()).most_common(1)[0][0])
