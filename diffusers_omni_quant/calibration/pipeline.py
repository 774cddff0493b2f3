"""`calibrate`: runs a pipeline, calibrates each of its denoisers, and puts the results in their place."""

from __future__ import annotations

import contextlib
import functools
import os
import tempfile
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import diffusers
import torch
from tqdm.auto import tqdm

from ..common.errors import InputError
from ..common.interrupts import uninterrupted
from ..common.sizes import parse_size, size_text
from ..hosts.converting import convert, dense_blueprint, job_of
from ..hosts.diffusers.models import blueprint_of
from ..hosts.diffusers.pipelines import component_places
from ..hosts.models import config_of, is_pipeline, models_of
from ..hosts.quantizer import Job
from ..loading.load import Load
from ..pipeline.calling import accepted_by, check_call
from ..pipeline.components import build, model_classes
from ..pipeline.opening import SEED_LIMIT, call_pipeline, checked_class, load_pipeline
from ..pipeline.placing import fit
from ..placement import best_device, changing, is_denoiser, leave_room, limits_for, settings_of
from ..planning.configs import GGUFConfig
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
        checked_class(model, call)
        subjects = _saved_subjects(model, dtype, *target)
    elif is_pipeline(model):
        check_call(type(model), call)
        if not (subjects := _loaded_subjects(model, request, *target)):
            return model
    else:
        raise TypeError(f"calibrate() takes a pipeline, its folder or its repository, not {type(model).__name__}.")

    pipe = model
    if not is_pipeline(model):
        # At half the size and nearly twice the speed, such a model has activations within a few percent of BF16's.
        stand_ins = dict.fromkeys(subjects, GGUFConfig(quant_type="Q8_0", compute="int8"))
        pipe = load_pipeline(model, stand_ins, dtype=dtype, device=best_device(), offload_folder=tempfile.gettempdir())
    with _workspace(pipe, [calibration for calibration, _ in subjects.values()]) as workspace:
        calls = _sample(pipe, subjects, prompts, seed, call)
        results = {name: each.run(calls[name], read, workspace) for name, (each, read) in subjects.items()}
        with uninterrupted():  # Only now, so that a failure leaves the pipeline as it was.
            for name, (calibration, _) in subjects.items():
                job = Job(request, calibration.config.with_plan(calibration.plan))
                with changing(denoiser := calls[name].model, replaces=True):
                    convert(blueprint_of(denoiser), job, results.pop(name))
    return pipe


def _denoisers(classes: Mapping[str, type]) -> list[str]:
    names = [
        name for name, kind in classes.items() if issubclass(kind, diffusers.ModelMixin) and is_denoiser(name, kind)
    ]
    if not names:
        raise InputError(f"The pipeline has no transformer or UNet to calibrate, only {', '.join(classes)}.")
    return names


def _saved_classes(location: Any) -> dict[str, type]:
    return model_classes(diffusers.DiffusionPipeline.load_config(os.fspath(location)))


def saved_denoisers(location: Any) -> list[str]:
    return _denoisers(_saved_classes(location))


def _saved_subjects(location: Any, dtype: torch.dtype, quant_type: str | None, size: int | None) -> Subjects:
    classes = _saved_classes(location)
    places, subjects = component_places(location, classes, {"dtype": dtype}), Subjects()
    for name in _denoisers(classes):
        blueprint, weights = build(classes[name], places[name], GGUFConfig(quant_type="Q8_0"))
        calibration = Calibration(blueprint, quant_type, size)
        subjects[name] = calibration, _reader(Load(calibration.config, blueprint, weights))
    return subjects


def _reader(load: Load) -> Reader:
    tensors = functools.cache(load.tensors)
    return lambda name: tensors()[name].read()


def _loaded_subjects(pipe: Any, request: Any, quant_type: str | None, size: int | None) -> Subjects:
    """Less those that the same call has calibrated already."""
    models, subjects = models_of(pipe), Subjects()
    for name in _denoisers({name: type(model) for name, model in models.items()}):
        if (job := job_of(models[name])) and job.request == request and job.config == config_of(models[name]):
            continue
        if getattr(models[name], "is_cache_enabled", False):
            raise InputError(f"{name} has a step cache, which would skip its blocks. Call disable_cache() first.")
        calibration = Calibration(dense_blueprint(name, models[name]), quant_type, size)
        subjects[name] = calibration, models[name].get_parameter
    return subjects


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
        workspace, gpu, set_aside = Workspace(torch.device("cpu"), limits.host // 4), limits.gpu, needed
        if limits.card is not None:
            warnings.warn(f"Rounding on the CPU, which is slow: a GPU needs {size_text(2 * needed)}.", stacklevel=4)
    # The results and one batch of moments wait in host memory, so the weights cannot have all of it.
    set_aside += min(workspace.size, max(each.moments_size for each in calibrations))
    set_aside += sum(each.result_size for each in calibrations)
    index = 0 if limits.card is None else limits.card.device.index or 0
    try:
        fit(pipe, {index: gpu, "cpu": min(limits.host, max(limits_for(models, None).host - set_aside, 0))})
        leave_room(models, limits.gpu - gpu)
        yield workspace
    finally:
        with uninterrupted():
            fit(pipe, max_memory)


def _sample(
    pipe: Any, names: Collection[str], prompts: Sequence[str], seed: int, call: Mapping[str, Any]
) -> dict[str, Calls]:
    calls = {name: Calls(models_of(pipe)[name], seed) for name in names}
    undecoded = {"output_type": "latent"} if "output_type" in accepted_by(type(pipe)) else {}
    with contextlib.ExitStack() as recordings:
        for each in calls.values():
            recordings.enter_context(each.recording())
        for index, prompt in enumerate(tqdm(prompts, "Running prompts", leave=False, disable=None)):
            call_pipeline(pipe, prompt, (seed + index) % SEED_LIMIT, undecoded | dict(call))
    if idle := [name for name, each in calls.items() if not each]:
        raise InputError(f"These calls never ran {idle[0]}, so it cannot be calibrated. Give them more steps.")
    return calls
