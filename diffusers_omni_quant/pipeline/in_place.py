"""`quantize`: gives a model that is already loaded the layers, and the quantizer, that a load would have given it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeVar

from torch import nn

from ..common.errors import InputError
from ..hosts.converting import convert, dense_blueprint, job_of, stand_in
from ..hosts.models import is_pipeline, models_of
from ..hosts.quantizer import Job
from ..placement import converting, is_placed, take_limits
from ..planning.absences import trimmed
from ..planning.blueprint import Blueprint
from ..planning.configs import AutoConfig, BaseConfig
from ..planning.plan import Plan
from ..planning.planner import NothingToQuantizeError, check_config, plan_online
from ..planning.spec import as_config, component_config
from .automatic import choose
from .components import assign, explain_dense, is_ours, named_and_default, share_out_patterns

Target = TypeVar("Target")


def quantize(pipeline_or_model: Target, spec: Any) -> Target:
    """Quantize what is already loaded, in place and a layer at a time, and return it. A mistake changes nothing.

    After an interrupt the model still runs, and the same call finishes the job.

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
    requests = configs
    blueprints = {name: dense_blueprint(name, models[name], requests[name]) for name in configs}
    begun = {name: job for name in configs if (job := job_of(models[name]))}
    configs = {name: each for name, each in share_out_patterns(configs, blueprints).items() if name not in begun}
    if autos := {
        name: (config, blueprints[name]) for name, config in configs.items() if isinstance(config, AutoConfig)
    }:
        held = [parameter for model in models.values() for parameter in model.parameters()]
        configs |= choose(autos, {n: m for n, m in models.items() if n not in autos}, take_limits(None, held))
    plans, skipped = _plans(configs, blueprints, type(pipeline_or_model).__name__, settings, len(requests))
    jobs = begun | {name: Job(requests[name], configs[name].with_plan(plan)) for name, plan in plans.items()}

    placed = [name for name in jobs if is_placed(models[name])]
    with converting({models[name]: stand_in(blueprints[name], jobs[name]) for name in placed}):
        for name, job in jobs.items():
            convert(blueprints[name], job)
    if settings is not None:
        explain_dense(settings, models, skipped)
    return pipeline_or_model


def _is_target(candidate: Any) -> bool:
    return isinstance(candidate, nn.Module) or is_pipeline(candidate)


def _plans(
    configs: Mapping[str, BaseConfig], blueprints: Mapping[str, Blueprint], pipeline: str, settings: Any, count: int
) -> tuple[dict[str, Plan], dict[str, str]]:
    plans, skipped = {}, {}
    for name, config in configs.items():
        blueprint = blueprints[name]
        check_config(config, blueprint)
        try:
            plans[name] = plan = plan_online(config, blueprint, trimmed(blueprint, pipeline) if config.trim else {})
        except NothingToQuantizeError as error:
            skipped[name] = error.reasons
            if len(skipped) == count or name in named_and_default(settings)[0]:
                raise
            continue
        for layer in (layer for layer, planned in plan.layers.items() if planned.format):
            if not blueprint.layers[layer].weight.isfinite().all():
                raise InputError(f"Cannot quantize {layer}.weight of {name}: it has values that are not finite.")
    return plans, skipped
