"""`quantize`: gives a model that is already loaded the layers, and the quantizer, that a load would have given it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeVar

import diffusers
import torch
from torch import nn
from transformers import PreTrainedModel

from ..common.errors import InputError
from ..hosts.diffusers import models as diffusers_models
from ..hosts.diffusers.quantizer import OmniDiffusersQuantizer
from ..hosts.models import config_of, is_pipeline, models_of, offload_groups
from ..hosts.transformers import models as transformers_models
from ..hosts.transformers.quantizer import OmniTransformersQuantizer
from ..layers import packed_layers
from ..loading.applying import apply_plan, suppliers
from ..placement.card import take_limits
from ..placement.fitting import place, placement_of, unplace
from ..planning.absences import trimmed
from ..planning.blueprint import Blueprint
from ..planning.configs import AutoConfig, BaseConfig
from ..planning.plan import Plan
from ..planning.planner import NothingToQuantizeError, check_config, plan_online
from ..planning.spec import as_config, component_config
from ..weights.checkpoints.stored import Stored, in_memory
from .automatic import choose
from .components import assign, explain_dense, is_ours, named_and_default, share_out_patterns

Target = TypeVar("Target")


def quantize(pipeline_or_model: Target, spec: Any) -> Target:
    """Quantize what is already loaded, in place and a layer at a time, and return it. A mistake changes nothing.

    Args:
        spec: Whatever `pipeline_config` takes or gives. For a single model: a config, a method or a method's dict.
    """
    models = models_of(pipeline_or_model) if _is_target(pipeline_or_model) else None
    if models is None:
        raise TypeError(f"quantize() takes a pipeline or a model, not {type(pipeline_or_model).__name__}.")
    settings = as_config(spec) if is_pipeline(pipeline_or_model) else None
    if settings is None and (config := component_config(spec)) is not None:
        configs = dict.fromkeys(models, config)
    elif is_ours(settings):
        configs = assign(settings, {name: type(model) for name, model in models.items()})
    else:
        raise InputError(f"{spec!r} holds no setting of this package.")
    if with_file := next((name for name, config in configs.items() if config.source is not None), None):
        raise InputError(f"{with_file} is given a file. Name that in from_pretrained.")
    blueprints = {name: dense_blueprint(name, models[name]) for name in configs}
    configs = share_out_patterns(configs, blueprints)
    if autos := {
        name: (config, blueprints[name]) for name, config in configs.items() if isinstance(config, AutoConfig)
    }:
        held = [parameter for model in models.values() for parameter in model.parameters()]
        configs |= choose(autos, {n: m for n, m in models.items() if n not in autos}, take_limits(None, held))
    plans, skipped = _plans(configs, blueprints, type(pipeline_or_model).__name__, settings)

    placement = placement_of(models[name] for name in plans)
    placed_models = {} if placement is None else dict(placement.turns.models)
    for name, plan in plans.items():
        unplace(models[name])
        convert(blueprints[name], configs[name].with_plan(plan))
    if placement is not None:
        place(placed_models, placement.max_memory, placement.turns.homes.folder)
    if settings is not None:
        explain_dense(settings, models, skipped)
    return pipeline_or_model


def _is_target(candidate: Any) -> bool:
    return isinstance(candidate, nn.Module) or is_pipeline(candidate)


def dense_blueprint(name: str, model: Any) -> Blueprint:
    """Raises for a model whose layers cannot be replaced."""
    obstacles = {
        "is no diffusers or transformers model": not isinstance(model, diffusers.ModelMixin | PreTrainedModel),
        "is already quantized, and is not quantized twice": config_of(model) is not None,
        "has adapters. Quantize first, or fuse and unload them": any(hasattr(m, "base_layer") for m in model.modules()),
        "has fused projections. Quantize first": any(getattr(m, "fused_projections", False) for m in model.modules()),
        "is offloaded layer by layer. Quantize first": offload_groups(model)
        or any(p.is_meta for p in model.parameters()),
    }
    if cause := next((cause for cause, holds in obstacles.items() if holds), None):
        raise InputError(f"{name} {cause}.")
    if not isinstance(model, PreTrainedModel):
        return diffusers_models.blueprint_of(model)
    blueprint = transformers_models.blueprint_of(model)
    blueprint.dtype = model.dtype
    blueprint.ties = {a: b for a, b in blueprint.ties.items() if model.get_parameter(a) is model.get_parameter(b)}
    return blueprint


def _plans(
    configs: Mapping[str, BaseConfig], blueprints: Mapping[str, Blueprint], pipeline: str, settings: Any
) -> tuple[dict[str, Plan], dict[str, str]]:
    plans, skipped = {}, {}
    for name, config in configs.items():
        blueprint = blueprints[name]
        check_config(config, blueprint)
        try:
            plans[name] = plan = plan_online(config, blueprint, trimmed(blueprint, pipeline) if config.trim else {})
        except NothingToQuantizeError as error:
            skipped[name] = error.reasons
            if len(skipped) == len(configs) or name in named_and_default(settings)[0]:
                raise
            continue
        for layer in (layer for layer, planned in plan.layers.items() if planned.format):
            if not blueprint.layers[layer].weight.isfinite().all():
                raise InputError(f"Cannot quantize {layer}.weight of {name}: it has values that are not finite.")
    return plans, skipped


@torch.no_grad()
def convert(blueprint: Blueprint, config: BaseConfig, packed: Mapping[str, Stored] | None = None) -> None:
    """Carry out the config's plan. With `packed`, layers get those weights, on the host, in place of their own."""
    model: Any = blueprint.model
    assert config.plan is not None
    apply_plan(blueprint, config.plan)
    layers = packed_layers(model)
    for name, layer in layers.items():
        if f"{name}.weight" in blueprint.ties and blueprint.ties[f"{name}.weight"].removesuffix(".weight") in layers:
            continue
        dense = blueprint.layers.pop(name).weight  # The last reference, so each weight is freed in its turn.
        stored, device = (in_memory(dense), dense.device) if packed is None else (packed[name], torch.device("cpu"))
        payload = suppliers({name: layer}, {f"{name}.weight": stored}, {}, blueprint.name)
        layer.qweight = nn.Parameter(payload[f"{name}.qweight"]().to(device), requires_grad=False)
        if layer.scale is not None:
            layer.scale = payload[f"{name}.scale"]().to(device)
    for alias, source in blueprint.ties.items():
        first, second = (layers.get(each.removesuffix(".weight")) for each in (source, alias))
        if first is not None and second is not None:
            second.qweight, second.scale = first.qweight, None if first.scale is None else first.scale.clone()
    kind = OmniTransformersQuantizer if isinstance(model, PreTrainedModel) else OmniDiffusersQuantizer
    quantizer = model.hf_quantizer = kind(config, pre_quantized=False)
    model.quantization_method = config.quant_method
    quantizer.adopt(blueprint)
