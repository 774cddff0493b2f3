"""Load any pipeline onto this machine's device, and ask it for a picture or a video."""

from __future__ import annotations

import contextlib
import logging
import operator
import os
import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from diffusers import DiffusionPipeline
from PIL.Image import Image

from ..common.errors import InputError
from ..placement import MaxMemory, best_device
from ..planning.spec import Spec, as_config
from .calling import check_call, makes_video, pipeline_class
from .placing import fit

logger = logging.getLogger(__name__)

Source = str | os.PathLike[str]

OFFLOAD_MODES = ("model", "sequential")
SEED_LIMIT = 2**63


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


def _limits_on(device: torch.device) -> MaxMemory | None:
    """Automatic placement takes the GPU that its limits name."""
    return None if device.index is None else {device.index: sys.maxsize}


def put_on(pipe: DiffusionPipeline, device: torch.device) -> None:
    """Place a pipeline that is on the CPU."""
    if device.type != "cpu":
        fit(pipe, _limits_on(device))


def check_offload(offload: str | None) -> None:
    if offload is not None and offload not in OFFLOAD_MODES:
        raise InputError(f"Unknown offload mode {offload!r}; choose {' or '.join(OFFLOAD_MODES)}.")


def check_sources(*sources: str | os.PathLike[str] | None) -> None:
    """diffusers would take a mistyped path for a repository, and blame the network."""
    for source in (os.fspath(source) for source in sources if source is not None):
        is_path = Path(source).is_absolute() or source.startswith((".", "~")) or source.endswith(".safetensors")
        if is_path and not Path(source).exists():
            raise FileNotFoundError(f"There is no file or folder {source}.")


def checked_class(model: Source, call: Mapping[str, Any], local_files_only: bool = False) -> Any:
    """A saved pipeline's class, if it is one of diffusers', once it is known to take the call."""
    check_sources(model)
    if (kind := pipeline_class(model, local_files_only)) is not None:
        check_call(kind, call)
    return kind


@contextlib.contextmanager
def _refusals_as_mistakes(only_from: str | None = None) -> Iterator[None]:
    """The hosts refuse a file or an argument with a plain ValueError. One that this package raises is a fault."""
    try:
        yield
    except ValueError as error:
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        is_ours = frames[-1].f_globals["__name__"].startswith("diffusers_omni_quant.")
        if is_ours or (only_from and only_from not in (frame.f_code.co_name for frame in frames)):
            raise
        raise InputError(str(error)) from error


@_refusals_as_mistakes()
def load_pipeline(
    model: str | os.PathLike[str],
    spec: Spec | None = None,
    *,
    lora: Source | Sequence[Source] | None = None,
    lora_scale: float | Sequence[float] = 1.0,
    dtype: torch.dtype = torch.bfloat16,
    local_files_only: bool = False,
    device: torch.device | None = None,
    offload_folder: str | None = None,
) -> DiffusionPipeline:
    """The pipeline in `dtype` except for what `spec` quantizes: placed automatically on `device`, or on the CPU."""
    check_sources(model, *(source for source, _ in scaled_loras(lora, lora_scale)))
    options: dict[str, Any] = {} if spec is None else {"quantization_config": as_config(spec)}
    if device is not None and device.type == best_device().type:
        options |= {"device_map": "auto", "max_memory": _limits_on(device), "offload_folder": offload_folder}
    pipe = DiffusionPipeline.from_pretrained(
        os.fspath(model), dtype=dtype, local_files_only=local_files_only, **options
    )
    add_loras(pipe, lora, lora_scale, local_files_only)
    return pipe


@_refusals_as_mistakes()
def add_loras(
    pipe: DiffusionPipeline,
    lora: Source | Sequence[Source] | None,
    lora_scale: float | Sequence[float],
    local_files_only: bool,
) -> None:
    loras = scaled_loras(lora, lora_scale)
    names = [f"lora_{index}" for index in range(len(loras))]
    for name, (source, _) in zip(names, loras, strict=True):
        _load_lora(pipe, source, name, local_files_only)
    if loras:
        pipe.set_adapters(names, [scale for _, scale in loras])


def scaled_loras(lora: Source | Sequence[Source] | None, scale: float | Sequence[float]) -> list[tuple[Source, float]]:
    sources = [] if lora is None else [lora] if isinstance(lora, str | os.PathLike) else list(lora)
    scales = list(scale) if isinstance(scale, Sequence) else [scale] * len(sources)
    if len(scales) != len(sources):
        raise InputError(f"There are {len(sources)} LoRAs and {len(scales)} scales. Give one scale for each, or none.")
    return list(zip(sources, scales, strict=True))


def _load_lora(pipe: DiffusionPipeline, lora: Source, adapter: str, local_files_only: bool) -> None:
    if not hasattr(pipe, "load_lora_weights"):
        raise InputError(f"{type(pipe).__name__} takes no LoRA.")
    path = Path(lora)
    source, name = (path.parent, path.name) if path.is_file() else (lora, None)
    options = {"weight_name": name, "adapter_name": adapter, "local_files_only": local_files_only}
    pipe.load_lora_weights(os.fspath(source), **options)
    if getattr(pipe, "transformer_2", None) is not None:
        pipe.load_lora_weights(os.fspath(source), load_into_transformer_2=True, **options)
    # diffusers only warns when no key of a LoRA fits the model.
    if not any(adapter in names for names in pipe.get_list_adapters().values()):
        raise InputError(f"No layer of {type(pipe).__name__} matches the LoRA {lora}.")


def offloaded(pipe: DiffusionPipeline, offload: str | None, device: torch.device) -> DiffusionPipeline:
    check_offload(offload)
    if offload is None:
        return pipe
    if device.type == "cpu":
        logger.warning("There is no GPU to offload from; everything stays on the CPU.")
    elif offload == "model":
        pipe.enable_model_cpu_offload(device=device)
    else:
        pipe.enable_sequential_cpu_offload(device=device)
    return pipe


@_refusals_as_mistakes(only_from="check_inputs")
def call_pipeline(pipe: DiffusionPipeline, prompt: str, seed: int, settings: Mapping[str, Any]) -> Any:
    """The noise is made on the CPU, so that a seed means the same on every device."""
    return pipe(prompt=prompt, generator=torch.Generator().manual_seed(seed), **settings)


def check_draws(kind: type) -> None:
    if makes_video(kind):
        raise InputError(f"{kind.__name__} makes video, and only pipelines that make pictures can be used here.")


def draw(pipe: DiffusionPipeline, prompt: str, seed: int, settings: Mapping[str, Any]) -> Image:
    check_draws(type(pipe))
    check_call(type(pipe), settings)
    images = getattr(call_pipeline(pipe, prompt, seed, settings), "images", None)
    if images is None or not isinstance(images[0], Image):
        raise InputError(f"{type(pipe).__name__} did not return one picture; only pipelines that do can be used here.")
    return images[0]


class Film(NamedTuple):
    frames: list[Image]
    sound: torch.Tensor | None
    sample_rate: int | None


def _sample_rate(pipe: DiffusionPipeline) -> int | None:
    """Each family keeps it somewhere else."""
    for path in ("vocoder.config.output_sampling_rate", "audio_sample_rate", "sound_tokenizer.config.sampling_rate"):
        with contextlib.suppress(AttributeError):
            return int(operator.attrgetter(path)(pipe))
    logger.warning("%s made sound at a rate that it does not state, so that is left out.", type(pipe).__name__)
    return None


def film(pipe: DiffusionPipeline, prompt: str, seed: int, settings: Mapping[str, Any]) -> Film:
    check_call(type(pipe), settings)
    output = call_pipeline(pipe, prompt, seed, {**settings, "output_type": "pil"})
    frames = list(output[0] if isinstance(output[0][0], Image) else output[0][0])
    sound = getattr(output, "sound", None) if getattr(output, "audio", None) is None else output.audio[0]
    if sound is None or (rate := _sample_rate(pipe)) is None:
        return Film(frames, None, None)
    return Film(frames, torch.as_tensor(sound).float().cpu(), rate)
