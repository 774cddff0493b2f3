"""`fit`, `device_map="auto"`, and the hosts' methods that have to know of a placement."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
from accelerate.hooks import remove_hook_from_module
from torch import nn

from ..common.errors import InputError
from ..hosts.models import is_pipeline, models_of, offload_groups
from ..placement.card import MaxMemory, parse_limits
from ..placement.fitting import device_of, place, placed, placement_of, unplace
from ..placement.homes import Homes

Pipeline = TypeVar("Pipeline")

_is_sharing: ContextVar[bool] = ContextVar("is_sharing", default=False)


def fit(pipeline: Pipeline, max_memory: MaxMemory | None = None) -> Pipeline:
    """Place a loaded pipeline within the limits, in place, and return it.

    Args:
        max_memory: As in accelerate: `{0: "8GiB", "cpu": "24GiB"}`. A limit that is left out is the free memory.
    """
    if not is_pipeline(pipeline):
        raise TypeError(f"fit() takes a pipeline, not {type(pipeline).__name__}.")
    parse_limits(max_memory)
    finish(pipeline, max_memory)
    return pipeline


def remove_offload_hooks(pipeline: Any) -> None:
    """Undo accelerate's offloading or device map, and the pipeline's record of it."""
    for model in models_of(pipeline).values():
        if any(hasattr(module, "_hf_hook") for module in model.modules()):
            remove_hook_from_module(model, recurse=True)
    vars(pipeline).update(
        {key: empty for key, empty in (("_all_hooks", []), ("hf_device_map", None)) if key in vars(pipeline)}
    )


def finish(
    pipeline: Any,
    max_memory: MaxMemory | None,
    folder: str | os.PathLike[str] | None = None,
    homes: Homes | None = None,
) -> None:
    from ..hosts.patches import install_for_placement  # It imports this module.

    models = models_of(pipeline)
    for name, model in models.items():
        if offload_groups(model):
            raise InputError(
                f"{name} is under diffusers' group offload, which cannot be undone. Load it again without."
            )
    remove_offload_hooks(pipeline)
    install_for_placement()
    place(models, max_memory, folder, homes)


def device(original: Callable[[Any], torch.device], model: Any) -> torch.device:
    return device_of(model) or original(model)


def undoing_first(original: Callable[..., Any], owner: Any, /, *args: Any, **kwargs: Any) -> Any:
    """For the methods that take a model's placement into their own hands."""
    for model in models_of(owner).values():
        unplace(model)
    return original(owner, *args, **kwargs)


def apply(
    original: Callable[..., Any], model: nn.Module, function: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    """Every move and cast passes here. `from_pipe` casts even to the dtype that a model has."""
    if placed(model) is not None and _is_sharing.get():
        dtypes = {parameter.dtype for parameter in model.parameters() if parameter.is_floating_point()}
        if all(function(torch.empty(0, dtype=dtype)).dtype == dtype for dtype in dtypes):
            return model
    unplace(model)
    return original(model, function, *args, **kwargs)


def from_pipe(original: Callable[..., Any], cls: type, pipeline: Any, /, **kwargs: Any) -> Any:
    state = placement_of(models_of(pipeline).values())
    if state is None:
        return original(cls, pipeline, **kwargs)
    token = _is_sharing.set(True)
    try:
        made = original(cls, pipeline, **kwargs)
    finally:
        _is_sharing.reset(token)
    if not all(map(placed, models_of(made).values())):  # It has cast them, or added a model. Both keep working.
        others = {f"{name} of the first pipeline": model for name, model in models_of(pipeline).items()}
        place(models_of(made) | others, state.max_memory, state.turns.homes.folder)
    return made


def changing_weights(original: Callable[..., Any], owner: Any, /, *args: Any, **kwargs: Any) -> Any:
    """For the methods that write into weights."""
    models: Mapping[str, Any] = models_of(owner) if isinstance(owner, nn.Module) or is_pipeline(owner) else {}
    for state in filter(None, map(placed, models.values())):
        state.turns.keep_one_copy()
    return original(owner, *args, **kwargs)
