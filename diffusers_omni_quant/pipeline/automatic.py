"""What "auto" stands for: the most accurate settings with a fast product that the machine holds.

The choice follows the machine's total memory and never what is free, so a seed gives one picture at every start.
"""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
from torch import nn

from ..common.sizes import size_text
from ..hosts.diffusers.models import family_of
from ..kernels.int8_gemm import has_slow_int8
from ..loading.opening import Weights
from ..placement import Limits, footprint_of
from ..planning.absences import trimmed
from ..planning.blueprint import Blueprint
from ..planning.configs import AutoConfig, BaseConfig, FP8Config, GGUFConfig, INT8Config
from ..planning.matching import inside
from ..planning.planner import NothingToQuantizeError, plan_online

_BLOCK_TYPES = ("Q6_K", "Q5_K", "Q4_K")  # Below these, pictures lose more than streaming from the disk costs.
_RING_SHARE = 0.1  # Of the GPU, for the blocks that pass through it.
_LARGE_DOWNLOAD = 2**31


class Choice(NamedTuple):
    configs: dict[str, BaseConfig]
    summary: str


def _rung(auto: AutoConfig, name: str, product: str, blueprint: Blueprint) -> BaseConfig:
    shared = {key: getattr(auto, key) for key in (*AutoConfig.arguments(), "weights")}
    if name not in _BLOCK_TYPES:
        return (FP8Config if product == "fp8" else INT8Config)(**shared)
    # As INT8 packs them. Left dense, they could make a smaller type the larger model.
    modulation = (
        "^" + re.sub(r"\.\d+\.", ".*.", layer) for layer in blueprint.layers if blueprint.is_modulation(layer)
    )
    shared["modules_to_convert"] = [*auto.modules_to_convert, *dict.fromkeys(modulation)]
    return GGUFConfig(quant_type=name, compute=product, **shared)


def _bytes(model: nn.Module) -> int:
    return sum(parameter.nbytes for parameter in model.parameters())


def _size_under(config: BaseConfig, blueprint: Blueprint, pipeline: str) -> int:
    absent = trimmed(blueprint, pipeline) if config.trim else {}
    try:
        plan = plan_online(config, blueprint, absent)
    except NothingToQuantizeError:
        return _bytes(blueprint.model)
    kept = {
        name: shape for name, shape in blueprint.shapes.items() if not (name in blueprint.ties or inside(name, absent))
    }
    packed = {
        name: kept.pop(key) for name, each in plan.layers.items() if each.format and (key := f"{name}.weight") in kept
    }
    return plan.packed_bytes(packed) + sum(map(math.prod, kept.values())) * blueprint.dtype.itemsize


def choose(
    autos: Mapping[str, tuple[AutoConfig, Blueprint]], others: Mapping[str, nn.Module], machine: Limits, pipeline: str
) -> Choice:
    """The components step down the ladder in turns, the largest first, until GPU and CPU memory hold them all."""
    models = {name: blueprint.model for name, (_, blueprint) in autos.items()} | dict(others)
    activations = max(footprint_of(name, model).activations for name, model in models.items())
    on_gpu = max(machine.gpu * (1 - _RING_SHARE) - activations, 0)
    room = on_gpu + machine.cpu - sum(map(_bytes, others.values()))
    product = "fp8" if machine.card is not None and has_slow_int8(machine.card.device) else "int8"
    ladder = (product.upper(), *_BLOCK_TYPES)
    steps = dict.fromkeys(autos, 0)
    configs = {name: _rung(auto, ladder[0], product, blueprint) for name, (auto, blueprint) in autos.items()}
    sizes = {name: _size_under(configs[name], autos[name][1], pipeline) for name in autos}
    while sum(sizes.values()) > room and min(steps.values()) < len(ladder) - 1:
        name = min(autos, key=lambda each: (steps[each], -sizes[each], each))
        steps[name] += 1
        configs[name] = _rung(autos[name][0], ladder[steps[name]], product, autos[name][1])
        sizes[name] = _size_under(configs[name], autos[name][1], pipeline)
    chosen = ", ".join(f"{name}: {ladder[steps[name]]} ({size_text(sizes[name])})" for name in autos)
    summary = f'"auto" chose {chosen}, for {size_text(machine.gpu)} of GPU and {size_text(machine.cpu)} of CPU memory.'
    if (excess := sum(sizes.values()) - room) > 0:
        streamed = ' and device_map="auto" streams that from the disk' if machine.gpu else ""
        summary += f" It goes no lower, so {size_text(excess)} do not fit{streamed}."
    return Choice(configs, summary)


def best_dtype(classes: Iterable[type]) -> torch.dtype:
    """For a pipeline of such models."""
    lacks_bfloat16 = torch.cuda.is_available() and not torch.cuda.is_bf16_supported(including_emulation=False)
    overflows = any(family_of(kind).overflows_float16 for kind in classes)
    return torch.float16 if lacks_bfloat16 and not overflows else torch.bfloat16


def download_note(weights: Mapping[str, Weights]) -> str:
    """For components that are about to be quantized at load."""
    sizes = {name: size for name, each in weights.items() if (size := each.download_size())}
    if sum(sizes.values()) < _LARGE_DOWNLOAD:
        return ""
    files = {name: file for name in sizes if (file := weights[name].substitute())}
    spared = f" Published files would spare most of that: pipeline_config({json.dumps(files)})." if files else ""
    return f" It downloads {size_text(sum(sizes.values()))} to quantize.{spared}"
