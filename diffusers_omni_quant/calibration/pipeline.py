"""`calibrate`: runs a pipeline, calibrates each of its denoisers, and puts the results in their place."""

from __future__ import annotations

import contextlib
import functools
import os
import tempfile
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from tqdm.auto import tqdm

from ..common.errors import InputError
from ..common.interrupts import uninterrupted
from ..common.sizes import parse_size, size_text
from ..hosts.converting import check_convertible, convert, job_of
from ..hosts.diffusers.models import blueprint_of
from ..hosts.models import config_of, is_modular, is_pipeline, models_of
from ..hosts.quantizer import Job
from ..pipeline.calling import accepted_by, check_call
from ..pipeline.index import Index, loaded_index, saved_index
from ..pipeline.opening import checked_pipeline, load_pipeline
from ..pipeline.placing import fit
from ..pipeline.plan import Component, PipelinePlan
from ..pipeline.running import SEED_LIMIT, call_pipeline
from ..placement import MaxMemory, best_device, changing, leave_room, limits_for, settings_of
from ..planning.configs import BaseConfig, GGUFConfig
from ..planning.spec import pipeline_config
from .calls import Calls
from .model import Calibration, Reader
from .moments import Workspace
from .prompts import PROMPTS

Subjects = dict[str, tuple[Calibration, Reader]]


def calibrate(
    model: Any,
    prompts: str | Sequence[str] | None = None,
    *,
    quant_type: str | None = None,
    size: int | str | None = None,
    seed: int = 0,
    dtype: torch.dtype = torch.bfloat16,
    max_memory: MaxMemory | None = None,
    offload_folder: str | os.PathLike[str] | None = None,
    **call: Any,
) -> Any:
    """Give a pipeline with its transformers in GGUF, rounded from their own activations, and placed automatically.

    Args:
        model: A pipeline's folder or Hub repository, or a loaded pipeline, which is changed in place.
        prompts: Prompts like those that it will get. The default is a small, varied set.
        quant_type: A type or recipe, such as "Q4_K_M".
        size: In place of a type, the most that each transformer may take, such as "12GiB".
        seed: Seeds the noise. On one machine, the same arguments give the same bytes.
        dtype: To load a folder or repository in.
        max_memory: The limits, as for `fit`. The default is those that it was placed with, or the free memory.
        offload_folder: For weights that fit neither limit.
        **call: Passed to the pipeline's call, such as `height` or `image`.
    """
    prompts = list(PROMPTS if prompts is None else [prompts] if isinstance(prompts, str) else prompts)
    if not prompts or not all(isinstance(prompt, str) for prompt in prompts):
        raise InputError("calibrate() takes one or more prompts as text, or None for its own.")
    if (quant_type is None) == (size is None):
        raise InputError("calibrate() takes either quant_type, such as 'Q4_K_M', or size, such as '12GiB'.")
    target = quant_type, None if size is None else parse_size(size)
    request = prompts, target, seed, repr(call)
    if isinstance(model, str | os.PathLike):
        checked_pipeline(model, call)
        index = saved_index(model, dtype)
    elif is_pipeline(model):
        check_call(model, call)
        index = loaded_index(model)
    else:
        raise TypeError(f"calibrate() takes a pipeline, its folder or its repository, not {type(model).__name__}.")
    if not (subjects := _subjects(index, request, *target)):
        return model

    pipe = model
    if not is_pipeline(model):
        # At half the size and nearly twice the speed, such a model has activations within a few percent of BF16's.
        stand_ins = dict.fromkeys(subjects, GGUFConfig(quant_type="Q8_0", compute="int8"))
        memory: dict[str, Any] = {"max_memory": max_memory, "offload_folder": offload_folder or tempfile.gettempdir()}
        pipe = load_pipeline(model, stand_ins, dtype=dtype, device=best_device(), **memory)
    elif max_memory is not None or offload_folder is not None:
        fit(pipe, max_memory, offload_folder)
    with _workspace(pipe, [calibration for calibration, _ in subjects.values()]) as workspace:
        calls = _sample(pipe, subjects, prompts, seed, call)
        results = {name: each.run(calls[name], read, workspace) for name, (each, read) in subjects.items()}
        with uninterrupted():  # Only now, so that a failure leaves the pipeline as it was.
            for name, (calibration, _) in subjects.items():
                job = Job(request, calibration.config.with_plan(calibration.plan))
                with changing(denoiser := calls[name].model, replaces=True):
                    convert(blueprint_of(denoiser), job, results.pop(name))
    return pipe


def _subjects(index: Index, request: Any, quant_type: str | None, size: int | None) -> Subjects:
    """The denoisers, less those that the same call has calibrated already."""

    def is_done(model: Any) -> bool:
        return (job := job_of(model)) is not None and job.request == request and job.config == config_of(model)

    def check(name: str, model: Any, config: BaseConfig) -> None:
        check_convertible(name, model)
        if getattr(model, "is_cache_enabled", False):
            raise InputError(f"{name} has a step cache, which would skip its blocks. Call disable_cache() first.")

    if not (names := index.denoisers()):
        raise InputError(f"The pipeline has no transformer or UNet to calibrate, only {', '.join(index.sources)}.")
    left = [name for name in names if not is_done(index.sources[name])]
    plan = PipelinePlan(index, pipeline_config(dict.fromkeys(names, "Q8_0")), left, check=check)
    return {
        name: (Calibration(each.blueprint, quant_type, size), _reader(each)) for name, each in plan.quantized.items()
    }


def _reader(component: Component) -> Reader:
    if component.load is None:
        return component.blueprint.model.get_parameter
    if not component.load.quantizes:
        raise InputError(f"{component.blueprint.name} is already quantized. Calibrate the unquantized checkpoint.")
    tensors = functools.cache(component.load.tensors)
    return lambda name: tensors()[name].read()


@contextlib.contextmanager
def _workspace(pipe: Any, calibrations: Sequence[Calibration]) -> Iterator[Workspace]:
    """Meanwhile the pipeline has half of the GPU, and the moments have the other. Then it is placed anew."""
    models = models_of(pipe)
    settings = settings_of(models)
    max_memory = None if settings is None else settings.max_memory
    limits, needed = limits_for(models, max_memory), max(each.least_workspace for each in calibrations)
    half = limits.gpu // 2
    if limits.card is not None and needed <= half:
        workspace = Workspace(limits.card.device, half - half // 8)  # The rest is for a layer's inputs in float32.
        gpu, set_aside = half, 0
    else:
        workspace, gpu, set_aside = Workspace(torch.device("cpu"), limits.cpu // 4), limits.gpu, needed
        if limits.card is not None:
            warnings.warn(f"Rounding on the CPU, which is slow: a GPU needs {size_text(2 * needed)}.", stacklevel=4)
    # The results and one batch of moments wait in CPU memory, so the weights cannot have all of it.
    set_aside += min(workspace.size, max(each.moments_size for each in calibrations))
    set_aside += sum(each.result_size for each in calibrations)
    index = 0 if limits.card is None else limits.card.device.index or 0
    try:
        fit(pipe, {index: gpu, "cpu": min(limits.cpu, max(limits_for(models, None).cpu - set_aside, 0))})
        leave_room(models, limits.gpu - gpu)
        yield workspace
    finally:
        with uninterrupted():
            fit(pipe, max_memory)


def _sample(
    pipe: Any, names: Collection[str], prompts: Sequence[str], seed: int, call: Mapping[str, Any]
) -> dict[str, Calls]:
    calls = {name: Calls(models_of(pipe)[name], seed) for name in names}
    undecoded = {"output_type": "latent"} if not is_modular(pipe) and "output_type" in accepted_by(pipe) else {}
    with contextlib.ExitStack() as recordings:
        for each in calls.values():
            recordings.enter_context(each.recording())
        for index, prompt in enumerate(tqdm(prompts, "Running prompts", leave=False, disable=None)):
            call_pipeline(pipe, prompt, (seed + index) % SEED_LIMIT, undecoded | dict(call))
    if idle := [name for name, each in calls.items() if not each]:
        raise InputError(f"These calls never ran {idle[0]}, so it cannot be calibrated. Give them more steps.")
    return calls
