"""`quantize`: carries out a plan on models that are already loaded."""

from __future__ import annotations

from typing import Any, TypeVar

from torch import nn

from ..common.errors import InputError
from ..hosts.converting import convert, stand_in
from ..hosts.models import is_pipeline, models_of
from ..hosts.quantizer import Job
from ..layers import PackedWeight
from ..placement import converting, is_placed, settings_of
from ..planning.spec import PipelineSpec, as_config, component_config, is_ours
from .index import loaded_index
from .plan import PipelinePlan
from .vaes import fuse_vaes

Target = TypeVar("Target")


def quantize(pipeline_or_model: Target, spec: Any) -> Target:
    """Quantize what is already loaded, in place and a layer at a time, and return it. A mistake changes nothing.

    After an interrupt the model still runs, and the same call finishes the job.

    Args:
        spec: Whatever `pipeline_config` takes or gives. For a single model: a config, a method or a method's dict.
    """
    plan = plan_in_place(pipeline_or_model, spec)
    jobs = {name: Job(plan.requests[name], each.config) for name, each in plan.quantized.items()}
    blueprints = {name: each.blueprint for name, each in plan.quantized.items()}
    placed = [name for name in jobs if is_placed(plan.loaded[name])]
    with converting({plan.loaded[name]: stand_in(blueprints[name], jobs[name]) for name in placed}):
        for name, job in jobs.items():
            convert(blueprints[name], job)
    plan.explain_dense(plan.loaded)
    fuse_vaes(pipeline_or_model, plan.settings)
    return pipeline_or_model


def plan_in_place(target: Any, spec: Any) -> PipelinePlan:
    if is_pipeline(target):
        settings = as_config(spec)
    elif isinstance(target, nn.Module):
        settings = (config := component_config(spec)) and PipelineSpec({"model": config}, None)
    else:
        raise TypeError(f"quantize() takes a pipeline or a model, not {type(target).__name__}.")
    if not is_ours(settings):
        raise InputError(f"{spec!r} holds no setting of this package. Another library's applies as a pipeline loads.")
    plan = PipelinePlan(loaded_index(target), settings, placement=settings_of(models_of(target)))
    for name, component in plan.quantized.items():
        assert component.config.plan is not None
        for path in (path for path, planned in component.config.plan.layers.items() if planned.format):
            layer = component.blueprint.layers[path]
            if not isinstance(layer, PackedWeight) and not layer.weight.isfinite().all():
                raise InputError(f"Cannot quantize {path}.weight of {name}: it has values that are not finite.")
    return plan
