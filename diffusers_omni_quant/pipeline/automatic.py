"""What "auto" stands for: the most accurate settings with a fast product that the machine holds."""

from __future__ import annotations

import logging
import math
from collections.abc import Mapping

from torch import nn

from ..common.sizes import size_text
from ..kernels.int8_gemm import has_slow_int8
from ..placement import Limits, footprint_of
from ..planning.blueprint import Blueprint
from ..planning.configs import AutoConfig, BaseConfig, FP8Config, GGUFConfig, INT8Config
from ..planning.planner import NothingToQuantizeError, plan_online

logger = logging.getLogger(__name__)

_BLOCK_TYPES = ("Q6_K", "Q5_K", "Q4_K", "Q3_K", "Q2_K")
_RING_SHARE = 0.1  # Of the GPU, for the blocks that pass through it.


def _rung(auto: AutoConfig, name: str, product: str, blueprint: Blueprint) -> BaseConfig:
    shared = {
        key: getattr(auto, key)
        for key in ("modules_to_not_convert", "modules_to_convert", "fused", "trim", "attention", "cache")
    }
    if name not in _BLOCK_TYPES:
        return (FP8Config if product == "fp8" else INT8Config)(**shared)
    # As INT8 packs them. Left dense, they could make a smaller type the larger model.
    modulation = [f"^{layer}" for layer in blueprint.layers if blueprint.is_modulation(layer)]
    shared["modules_to_convert"] = [*auto.modules_to_convert, *modulation]
    return GGUFConfig(quant_type=name, compute=product, **shared)


def _bytes(model: nn.Module) -> int:
    return sum(parameter.nbytes for parameter in model.parameters())


def _size_under(config: BaseConfig, blueprint: Blueprint) -> int:
    try:
        plan = plan_online(config, blueprint, {})
    except NothingToQuantizeError:
        return _bytes(blueprint.model)
    shapes = {name: blueprint.shapes[f"{name}.weight"] for name, layer in plan.layers.items() if layer.format}
    dense = sum(map(math.prod, shapes.values())) * blueprint.dtype.itemsize
    return _bytes(blueprint.model) + plan.packed_bytes(shapes) - dense


def choose(
    autos: Mapping[str, tuple[AutoConfig, Blueprint]], others: Mapping[str, nn.Module], limits: Limits
) -> dict[str, BaseConfig]:
    """The components step down the ladder in turns, the largest first, until the GPU and the host hold them all."""
    models = {name: blueprint.model for name, (_, blueprint) in autos.items()} | dict(others)
    activations = max(footprint_of(name, model).activations for name, model in models.items())
    on_gpu = max(limits.gpu * (1 - _RING_SHARE) - activations, 0)
    room = on_gpu + limits.host - sum(map(_bytes, others.values()))
    product = "fp8" if limits.card is not None and has_slow_int8(limits.card.device) else "int8"
    ladder = (product.upper(), *_BLOCK_TYPES)
    steps = dict.fromkeys(autos, 0)
    configs = {name: _rung(auto, ladder[0], product, blueprint) for name, (auto, blueprint) in autos.items()}
    sizes = {name: _size_under(configs[name], autos[name][1]) for name in autos}
    while sum(sizes.values()) > room and min(steps.values()) < len(ladder) - 1:
        name = min(autos, key=lambda each: (steps[each], -sizes[each]))
        steps[name] += 1
        configs[name] = _rung(autos[name][0], ladder[steps[name]], product, autos[name][1])
        sizes[name] = _size_under(configs[name], autos[name][1])
    chosen = ", ".join(f"{name}: {ladder[steps[name]]} ({size_text(sizes[name])})" for name in autos)
    memory = f"{size_text(limits.gpu)} of GPU and {size_text(limits.host)} of host memory"
    logger.warning('"auto" chose %s, for %s.', chosen, memory)
    return configs
