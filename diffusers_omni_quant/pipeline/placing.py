"""`fit`, `device_map="auto"`, and the methods of diffusers, transformers and peft that have to know of a placement."""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import diffusers
import torch
import transformers
from accelerate.hooks import remove_hook_from_module
from torch import nn

from .. import placement
from ..common.errors import InputError
from ..common.private import private
from ..hosts import patches, training
from ..hosts.deferring import is_deferring
from ..hosts.models import check_loaded, is_pipeline, models_of, offload_groups
from ..hosts.wrapping import wrap
from ..layers import packed_layers
from ..placement import MaxMemory, Placement, Settings

Target = TypeVar("Target")

_MOVING_METHODS = {"to", "cuda", "cpu", "_apply"}
_CALLS_AND_LOADERS = ("diffusers.pipelines.", "diffusers.loaders.", "accelerate.accelerator")


def fit(
    pipeline_or_model: Target,
    max_memory: MaxMemory | None = None,
    offload_folder: str | os.PathLike[str] | None = None,
) -> Target:
    """Place a loaded pipeline or model within the limits, in place, and return it. A refusal changes nothing.

    Args:
        max_memory: As in accelerate: `{0: "8GiB", "cpu": "24GiB"}`. A limit that is left out is the free memory.
        offload_folder: For weights that fit neither limit. The default is the one that it was placed with, if any.
    """
    if not (isinstance(pipeline_or_model, nn.Module) or is_pipeline(pipeline_or_model)):
        raise TypeError(f"fit() takes a pipeline or a model, not {type(pipeline_or_model).__name__}.")
    if offload_folder is None and (earlier := placement.settings_of(models_of(pipeline_or_model))):
        offload_folder = earlier.offload_folder
    finish(pipeline_or_model, Settings(max_memory, offload_folder))
    return pipeline_or_model


def remove_offload_hooks(pipeline: Any) -> None:
    """Undo accelerate's offloading or device map, and the pipeline's record of it."""
    for model in models_of(pipeline).values():
        if any(hasattr(module, "_hf_hook") for module in model.modules()):
            remove_hook_from_module(model, recurse=True)
    if is_pipeline(pipeline):
        emptied: dict[str, Any] = {"_all_hooks": [], "hf_device_map": None}
        vars(pipeline).update({key: empty for key, empty in emptied.items() if key in vars(pipeline)})


def finish(pipeline_or_model: Any, settings: Settings, planned: Placement | None = None) -> None:
    models = models_of(pipeline_or_model)
    for name, model in models.items():
        check_loaded(model, name)
        if offload_groups(model):
            raise InputError(
                f"{name} is under diffusers' group offload, which cannot be undone. Load it again without."
            )
    planned = planned or placement.check(models, settings)
    remove_offload_hooks(pipeline_or_model)
    install()
    placement.place(models, settings, planned)


def _device(original: Callable[[Any], torch.device], model: Any) -> torch.device:
    return placement.device_of(model) or original(model)


def _leaving_first(original: Callable[..., Any], owner: Any, /, *args: Any, **kwargs: Any) -> Any:
    """For the methods that take a model's placement into their own hands."""
    for model in models_of(owner).values():
        placement.unplace(model)
    return original(owner, *args, **kwargs)


def _destination(function: Callable[[torch.Tensor], torch.Tensor]) -> torch.device | None:
    """Where a conversion moves tensors, or None if it only casts them."""
    device = function(torch.empty(0, device="cpu")).device
    try:
        return None if device.type == "cpu" and function(torch.empty(1, device="meta")).is_meta else device
    except NotImplementedError:  # There is nothing to copy out of the meta device.
        return device


def _is_made_by_a_library() -> bool:
    """Whether a pipeline's call, a loader or `prepare`, and not the user, is moving a model. Only the frames tell."""
    frame = inspect.currentframe()
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if frame.f_code.co_name not in _MOVING_METHODS and not module.startswith(__name__.partition(".")[0]):
            return module.startswith(_CALLS_AND_LOADERS)
        frame = frame.f_back
    return False


def _apply(original: Callable[..., Any], model: nn.Module, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Every move and cast passes here. Only the user's own move takes a model out of its placement."""
    if not placement.is_placed(model):
        return original(model, function, *args, **kwargs)
    device = _destination(function)
    # Training scripts move the pipeline for their validation pictures to the GPU.
    if device is not None and not (_is_made_by_a_library() or placement.is_trained_on(model, device)):
        with placement.moved_by_user(model, device):
            return original(model, function, *args, **kwargs)
    cast = functools.cache(lambda dtype: function(torch.empty(0, dtype=dtype, device="cpu")).dtype)
    changed = [each for each in model.parameters() if cast(each.dtype) != each.dtype]
    growth = sum(each.numel() * cast(each.dtype).itemsize - each.nbytes for each in changed if not each.is_cpu)
    in_place = function if device is None else lambda tensor: tensor.to(cast(tensor.dtype))
    with placement.changing(model, room=max(growth, 0), replaces=2 * len(changed) > len(list(model.parameters()))):
        return original(model, in_place, *args, **kwargs)


def _from_pipe(original: Callable[..., Any], cls: type, pipeline: Any, /, **kwargs: Any) -> Any:
    made, settings = original(cls, pipeline, **kwargs), placement.settings_of(models_of(pipeline))
    shared = list(models_of(pipeline).values())
    if settings and any(model not in shared and not placement.is_placed(model) for model in models_of(made).values()):
        finish(made, settings)
    return made


def _changing(original: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any) -> Any:
    with placement.changing(module):
        return original(module, *args, **kwargs)


def _merging(original: Callable[..., Any], layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    is_light = packed_layers(layer) or (is_deferring() and hasattr(layer, "lora_A"))
    with placement.changing(layer) if is_light else placement.computing_on_gpu(layer):
        return original(layer, *args, **kwargs)


def _reading(original: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
    placement.check_files(model)
    return original(model, *args, **kwargs)


def _compile(original: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> None:
    original(model, *args, **kwargs)
    placement.restore_hooks(model)


def _with_subclasses(kind: Any) -> Iterator[type]:
    yield kind
    for subclass in kind.__subclasses__():
        yield from _with_subclasses(subclass)


@functools.cache
def install() -> None:
    """What only a placed model needs, and so can wait for the first one."""
    patches.install()
    training.install()
    for owner in (diffusers.ModelMixin, transformers.PreTrainedModel):
        wrap(owner, "device", _device)
        wrap(owner, "_apply", _apply)
        wrap(owner, "load_state_dict", _changing)
        wrap(owner, "state_dict", _reading)
        wrap(owner, "compile", _compile)
    for name in ("enable_model_cpu_offload", "enable_sequential_cpu_offload", "enable_group_offload"):
        wrap(diffusers.DiffusionPipeline, name, _leaving_first)
    feature = "handing a placed model over to group offload"
    wrap(private("diffusers.hooks", "group_offloading", feature), "_apply_group_offloading", _leaving_first, feature)
    wrap(diffusers.DiffusionPipeline, "from_pipe", _from_pipe)
    if diffusers.utils.is_peft_available():
        base = private("peft.tuners.tuners_utils", "BaseTunerLayer", "fusing adapters into placed models")
        for kind in set(_with_subclasses(base)) if base else ():
            for name in vars(kind).keys() & {"merge", "unmerge"}:
                wrap(kind, name, _merging)
