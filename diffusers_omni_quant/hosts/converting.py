"""Gives a model that is already loaded the layers, and the quantizer, that a load would have given it.

Each layer changes in one step, so the model runs wherever the work stops, and the same job goes on from there.
"""

from __future__ import annotations

import copy
import dataclasses
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import diffusers
import torch
from torch import nn
from transformers import PreTrainedModel

from ..common.errors import InputError
from ..common.forwards import class_forward, diffusers_hooks, replace_forward
from ..common.interrupts import uninterrupted
from ..layers import PackedWeight, QuantizedEmbedding, QuantizedLinear
from ..layers.base import dense_state_dicts
from ..loading.applying import apply_plan
from ..planning.blueprint import Blueprint
from ..planning.plan import LayerPlan, Plan
from ..weights.checkpoints.stored import Stored
from ..weights.payload import make_payload
from .diffusers import models as diffusers_models
from .diffusers.quantizer import OmniDiffusersQuantizer
from .models import check_loaded, config_of, offload_groups
from .quantizer import Job
from .transformers import models as transformers_models
from .transformers.quantizer import OmniTransformersQuantizer

_NOT_REACHED = LayerPlan(note="the call that was quantizing the model stopped. Make it again")


def job_of(model: Any) -> Job | None:
    return getattr(getattr(model, "hf_quantizer", None), "job", None)


def check_convertible(name: str, model: Any, request: Any = None) -> None:
    """Raises for a model whose layers cannot be replaced. It may be quantized only by this same `request`."""
    check_loaded(model, name)
    modules, job = list(model.modules()), job_of(model)
    is_another = config_of(model) is not None and (job is None or job.request != request)
    obstacles = {
        "is given a file. Name that in from_pretrained": getattr(request, "source", None),
        "is no diffusers or transformers model": not isinstance(model, diffusers.ModelMixin | PreTrainedModel),
        "is partly quantized, by a call that stopped. Make that call again, or call its dequantize()": is_another
        and job is not None
        and job.config != config_of(model),
        "is already quantized, and is not quantized twice": is_another,
        "has adapters. Quantize first, or fuse and unload them": any(hasattr(m, "base_layer") for m in modules),
        "has fused projections. Quantize first": any(getattr(m, "fused_projections", False) for m in modules),
        "has layerwise casting, which has rounded its weights already. Load it again without": any(
            "layerwise_casting" in diffusers_hooks(m) for m in modules
        ),
        "is offloaded layer by layer. Quantize first": offload_groups(model)
        or any(p.is_meta for p in model.parameters()),
    }
    if cause := next((cause for cause, holds in obstacles.items() if holds), None):
        raise InputError(f"{name} {cause}.")


def loaded_blueprint(model: Any) -> Blueprint:
    with dense_state_dicts():
        if not isinstance(model, PreTrainedModel):
            return diffusers_models.blueprint_of(model)
        blueprint = transformers_models.blueprint_of(model)
    blueprint.dtype, held = model.dtype, dict(model.named_parameters(remove_duplicate=False))
    blueprint.ties = {a: b for a, b in blueprint.ties.items() if a in held and held[a] is held.get(b)}
    return blueprint


def stand_in(blueprint: Blueprint, job: Job) -> nn.Module:
    """The model as the job will leave it, with no weights."""
    assert job.config.plan is not None
    empty = {id(each): each.to("meta") for each in blueprint.model.buffers()}
    empty |= {id(each): nn.Parameter(each.data.to("meta"), False) for each in blueprint.model.parameters()}
    apply_plan(twin := copy.deepcopy(blueprint, empty), job.config.plan)
    with twin.tied() as model:
        return copy.deepcopy(model)


@torch.no_grad()
def convert(blueprint: Blueprint, job: Job, packed: Mapping[str, Stored] | None = None) -> None:
    """Carry out what is left of the job. With `packed`, layers get those weights, on the CPU, in place of their own."""
    plan = job.config.plan
    assert plan is not None
    left = {
        name: planned
        for name, planned in plan.layers.items()
        if planned.format and (packed is not None or not isinstance(blueprint.layers[name], PackedWeight))
    }
    if not left:
        return
    count = len(left)
    apply_plan(blueprint, Plan())  # For the layers that a load keeps in float32.
    try:
        for names in _sharing_a_weight(blueprint, list(left)):
            made = _packed_layers(blueprint, {name: left[name] for name in names}, packed)
            with uninterrupted():
                for name in names:
                    _become(blueprint.layers[name], made[name])
                    del left[name]
    finally:
        if len(left) < count:
            with uninterrupted():
                _adopt(
                    blueprint, job, dataclasses.replace(plan, layers=plan.layers | dict.fromkeys(left, _NOT_REACHED))
                )


def _sharing_a_weight(blueprint: Blueprint, names: list[str]) -> list[list[str]]:
    groups = defaultdict(list)
    for name in names:
        groups[blueprint.ties.get(f"{name}.weight", f"{name}.weight")].append(name)
    return list(groups.values())


def _packed_layers(
    blueprint: Blueprint, plans: Mapping[str, LayerPlan], packed: Mapping[str, Stored] | None
) -> dict[str, PackedWeight]:
    """New layers for those that share one weight, apart from the model."""
    made: dict[str, PackedWeight] = {}
    for name, planned in plans.items():
        assert planned.format is not None
        if isinstance(dense := blueprint.layers[name], nn.Embedding):
            made[name] = QuantizedEmbedding(dense, planned.format)
        else:
            made[name] = QuantizedLinear(dense, planned.format, planned.product)
    first = next(iter(plans))
    weight = blueprint.layers[first].weight if packed is None else packed[first]
    qweight, scale = make_payload(weight, made[first].format, made[first].code)
    qweight = nn.Parameter(qweight, requires_grad=False)
    for layer in made.values():
        layer.qweight = qweight
        if layer.scale is not None and scale is not None:
            layer.scale = scale.view(torch.int32).clone()
    return made


def _become(layer: nn.Module, packed: PackedWeight) -> None:
    """In place, so that the layer's hooks, and references to it, stay valid."""
    before, of_any_module = class_forward(layer), vars(nn.Module()).keys() - {"_parameters", "_buffers"}
    vars(layer).pop("origin", None)
    vars(layer).update({key: value for key, value in vars(packed).items() if key not in of_any_module})
    layer.__class__ = type(packed)
    replace_forward(layer, before, class_forward(layer))


def _adopt(blueprint: Blueprint, job: Job, done: Plan) -> None:
    model: Any = blueprint.model
    apply_plan(blueprint, Plan(absent=done.absent))
    kind = OmniTransformersQuantizer if isinstance(model, PreTrainedModel) else OmniDiffusersQuantizer
    quantizer = model.hf_quantizer = kind(job.config.with_plan(done), pre_quantized=False)
    quantizer.job, model.quantization_method = job, job.config.quant_method
    quantizer.adopt(blueprint)
