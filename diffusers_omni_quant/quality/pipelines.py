"""Load any pipeline onto this machine's device, and ask it for a picture or a video."""

from __future__ import annotations

import contextlib
import logging
import os
import traceback
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from diffusers import DiffusionPipeline
from PIL.Image import Image

from ..errors import InputError
from ..placement.card import best_device
from ..planning.spec import Spec, as_config
from .calling import check_call, makes_video

logger = logging.getLogger(__name__)

Source = str | os.PathLike[str]

OFFLOAD_MODES = ("model", "sequential")
SEED_LIMIT = 2**63


def device_name() -> str:
    device = best_device()
    return torch.cuda.get_device_name() if device.type == "cuda" else device.type.upper()


def check_offload(offload: str | None) -> None:
    if offload is not None and offload not in OFFLOAD_MODES:
        raise InputError(f"Unknown offload mode {offload!r}; choose {' or '.join(OFFLOAD_MODES)}.")


def check_sources(*sources: str | os.PathLike[str] | None) -> None:
    """diffusers would take a mistyped path for a repository, and blame the network."""
    for source in (os.fspath(source) for source in sources if source is not None):
        is_path = Path(source).is_absolute() or source.startswith((".", "~")) or source.endswith(".safetensors")
        if is_path and not Path(source).exists():
            raise FileNotFoundError(f"There is no file or folder {source}.")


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
    automatic: bool = False,
    offload_folder: str | None = None,
) -> DiffusionPipeline:
    """The pipeline in `dtype` except for what `spec` quantizes: placed automatically, or else on the CPU."""
    loras = scaled_loras(lora, lora_scale)
    check_sources(model, *(source for source, _ in loras))
    options = ({} if spec is None else {"quantization_config": as_config(spec)}) | (
        {"device_map": "auto", "offload_folder": offload_folder} if automatic else {}
    )
    pipe = DiffusionPipeline.from_pretrained(
        os.fspath(model), dtype=dtype, local_files_only=local_files_only, **options
    )
    names = [f"lora_{index}" for index in range(len(loras))]
    for name, (source, _) in zip(names, loras, strict=True):
        _load_lora(pipe, source, name, local_files_only)
    if loras:
        pipe.set_adapters(names, [scale for _, scale in loras])
    return pipe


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


def offloaded(pipe: DiffusionPipeline, offload: str | None) -> DiffusionPipeline:
    check_offload(offload)
    device = best_device()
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


def film(pipe: DiffusionPipeline, prompt: str, seed: int, settings: Mapping[str, Any]) -> list[Image]:
    check_call(type(pipe), settings)
    output = call_pipeline(pipe, prompt, seed, {**settings, "output_type": "pil"})
    if getattr(output, "audio", None) is not None:
        logger.warning("The pipeline also made sound, which is not saved.")
    return list(output[0][0])
