"""Loads any pipeline onto this machine's device, with its adapters."""

from __future__ import annotations

import logging
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from diffusers import DiffusionPipeline

from ..common.errors import InputError
from ..hosts.models import check_loaded, is_modular, models_of
from ..hosts.refusals import refusals_as_mistakes
from ..placement import MaxMemory, best_device
from ..placement.limits import parse_limits
from ..planning.spec import Spec, as_config
from .calling import check_call
from .index import is_out_of_reach, saved_index, saved_pipeline
from .loading import own_loads
from .loras import Source, add_loras, check_experts, scaled_loras
from .modular import load_modular
from .placing import fit

logger = logging.getLogger(__name__)

OFFLOAD_MODES = ("model", "sequential")


def device_name(device: torch.device | None = None) -> str:
    device = device or best_device()
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type.upper()


def checked_device(name: str | torch.device | None) -> torch.device:
    best = best_device()
    if name is None:
        return best
    count = 0 if best.type == "cpu" else torch.accelerator.device_count()
    known = dict.fromkeys(["cpu", best.type, *(f"{best.type}:{index}" for index in range(count))])
    if (text := str(name).strip().lower()) not in known:
        raise InputError(f"This machine has no device {str(name)!r}; choose from {', '.join(known)}.")
    return torch.device(text)


def _limits_on(device: torch.device, max_memory: MaxMemory | None) -> MaxMemory | None:
    """Automatic placement takes the GPU that its limits name."""
    if device.index is None or parse_limits(max_memory)[0]:
        return max_memory
    return {device.index: sys.maxsize, **(max_memory or {})}


def put_on(
    pipe: DiffusionPipeline,
    device: torch.device,
    max_memory: MaxMemory | None = None,
    offload_folder: Source | None = None,
) -> None:
    """Place a pipeline that is on the CPU."""
    if device.type != "cpu":
        fit(pipe, _limits_on(device, max_memory), offload_folder)


def check_offload(offload: str | None) -> None:
    if offload is not None and offload not in OFFLOAD_MODES:
        raise InputError(f"Unknown offload mode {offload!r}; choose {' or '.join(OFFLOAD_MODES)}.")


def check_sources(*sources: str | os.PathLike[str] | None) -> None:
    """diffusers would take a mistyped path for a repository, and blame the network."""
    for source in (os.fspath(source) for source in sources if source is not None):
        is_path = Path(source).is_absolute() or source.startswith((".", "~")) or source.endswith(".safetensors")
        if is_path and not Path(source).exists():
            raise FileNotFoundError(f"There is no file or folder {source}.")


@refusals_as_mistakes()
def checked_pipeline(model: Source, call: Mapping[str, Any], local_files_only: bool = False) -> Any:
    """What `saved_pipeline` gives, once it is known to take the call. None for a class of the repository's own."""
    check_sources(model)
    if (pipeline := saved_pipeline(model, local_files_only)) is DiffusionPipeline:
        return None
    check_call(pipeline, call)
    return pipeline


@refusals_as_mistakes()
def load_pipeline(
    model: str | os.PathLike[str],
    spec: Spec | None = None,
    *,
    lora: Source | Sequence[Source] | None = None,
    lora_scale: float | Sequence[float] = 1.0,
    dtype: torch.dtype = torch.bfloat16,
    local_files_only: bool = False,
    device: torch.device | None = None,
    max_memory: MaxMemory | None = None,
    offload_folder: Source | None = None,
    call: Mapping[str, Any] | None = None,
) -> DiffusionPipeline:
    """The pipeline in `dtype` except for what `spec` quantizes: placed automatically on `device`, or on the CPU.

    Given the arguments of its `call`, a modular pipeline loads only the components that those need.
    """
    loras = scaled_loras(lora, lora_scale)
    check_sources(model, *(each.source for each in loras))
    if any(each.expert for each in loras):
        check_experts(loras, saved_index(model).denoisers())
    options: dict[str, Any] = {} if spec is None else {"quantization_config": as_config(spec)}
    if device is not None and device.type == best_device().type:
        options |= {
            "device_map": "auto",
            "max_memory": _limits_on(device, max_memory),
            "offload_folder": offload_folder,
        }
    options |= {"dtype": dtype, "local_files_only": local_files_only or is_out_of_reach(model)}
    if is_modular(pipe := saved_pipeline(model, options["local_files_only"])):
        pipe = load_modular(pipe, os.fspath(model), call, options)
    else:
        with own_loads():
            pipe = DiffusionPipeline.from_pretrained(os.fspath(model), **options)
    for name, each in models_of(pipe).items():  # Another library's config leaves the reading to diffusers.
        check_loaded(each, name)
    add_loras(pipe, loras, local_files_only)
    return pipe


def offloaded(pipe: DiffusionPipeline, offload: str | None, device: torch.device) -> DiffusionPipeline:
    check_offload(offload)
    if offload is None:
        return pipe
    if device.type == "cpu":
        logger.warning("There is no GPU to offload from; everything stays on the CPU.")
    elif is_modular(pipe):
        raise InputError("A modular pipeline has no offload modes. Without one, it is placed automatically.")
    elif offload == "model":
        pipe.enable_model_cpu_offload(device=device)
    else:
        pipe.enable_sequential_cpu_offload(device=device)
    return pipe
