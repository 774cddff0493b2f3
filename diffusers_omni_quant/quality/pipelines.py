"""Load any text-to-image pipeline onto this machine's device, and ask it for a picture."""

from __future__ import annotations

import contextlib
import inspect
import logging
import os
import traceback
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from diffusers import DiffusionPipeline
from PIL.Image import Image

from ..errors import InputError
from ..placement.card import best_device
from ..planning.spec import Spec, as_config

logger = logging.getLogger(__name__)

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
    lora: str | os.PathLike[str] | None = None,
    lora_scale: float = 1.0,
    local_files_only: bool = False,
    automatic: bool = False,
) -> DiffusionPipeline:
    """The pipeline in BF16 except for what `spec` quantizes: placed automatically, or else on the CPU."""
    check_sources(model, lora)
    options = ({} if spec is None else {"quantization_config": as_config(spec)}) | (
        {"device_map": "auto"} if automatic else {}
    )
    pipe = DiffusionPipeline.from_pretrained(
        os.fspath(model), dtype=torch.bfloat16, local_files_only=local_files_only, **options
    )
    if lora is not None:
        if not hasattr(pipe, "load_lora_weights"):
            raise InputError(f"{type(pipe).__name__} takes no LoRA.")
        path = Path(lora)
        source, name = (path.parent, path.name) if path.is_file() else (lora, None)
        pipe.load_lora_weights(
            os.fspath(source), weight_name=name, adapter_name="lora", local_files_only=local_files_only
        )
        # diffusers only warns when no key of a LoRA fits the model.
        if not any(pipe.get_list_adapters().values()):
            raise InputError(f"No layer of {type(pipe).__name__} matches the LoRA {lora}.")
        pipe.set_adapters("lora", lora_scale)
    return pipe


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
def draw(pipe: DiffusionPipeline, prompt: str, seed: int, settings: Mapping[str, Any]) -> Image:
    """One picture. The noise is made on the CPU, so that a seed means the same on every device."""
    name, accepted = type(pipe).__name__, inspect.signature(pipe.__call__).parameters
    if unknown := [key for key in ("prompt", *settings) if key not in accepted]:
        raise InputError(f"{name} takes no {' or '.join(map(repr, unknown))} argument.")
    images = getattr(pipe(prompt=prompt, generator=torch.Generator().manual_seed(seed), **settings), "images", None)
    if images is None or not isinstance(images[0], Image):
        raise InputError(f"{name} did not return a picture; only text-to-image pipelines can be used here.")
    return images[0]
