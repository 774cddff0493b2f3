"""Runs copies of a pipeline that the user has loaded. They share its weights, and leave it as it was."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

from torch import nn

from ..common.errors import InputError
from ..common.forwards import diffusers_hooks
from ..hosts.models import check_loaded, models_of, offload_groups
from ..pipeline.placing import remove_offload_hooks
from ..placement import is_placed, park


@contextlib.contextmanager
def parked(pipe: Any) -> Iterator[None]:
    """Meanwhile its weights are in CPU memory, so that each run has the GPU to itself."""
    models = {name: model for name, model in models_of(pipe).items() if not is_placed(model)}
    places = {name: {parameter.device for parameter in model.parameters()} for name, model in models.items()}
    for name, devices in places.items():
        check_loaded(models[name], name)
        if offload_groups(models[name]) or len(devices) > 1 or any(device.type == "meta" for device in devices):
            raise InputError(f"{name} is offloaded or split by layer, so it cannot be copied. Name its folder instead.")
    for name, model in models_of(pipe).items():
        # A copy's hooks would go on calling the layers of the original.
        if any(diffusers_hooks(module) or getattr(module, "_is_cached", False) for module in model.modules()):
            raise InputError(f"{name} has a step cache or layerwise casting, so it cannot be copied. Turn that off.")
    park(models_of(pipe))
    try:
        for model in models.values():
            model.to("cpu")
        yield
    finally:
        for name, devices in places.items():
            models[name].to(next(iter(devices), "cpu"))


def twin_of(pipe: Any) -> Any:
    """With parameters of its own over the same memory, it can be quantized, moved and hooked on its own."""
    parameters = (parameter for model in models_of(pipe).values() for parameter in model.parameters())
    twin = copy.deepcopy(pipe, {id(each): nn.Parameter(each.data, each.requires_grad) for each in parameters})
    remove_offload_hooks(twin)
    return twin
