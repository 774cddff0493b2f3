"""Run one pipeline over the prompts and keep what a comparison needs once the pipeline is gone."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from diffusers import DiffusionPipeline
from PIL.Image import Image

from ..errors import printable
from ..hosts.models import models_of
from .memory import Peaks, stage_peaks
from .pipelines import device_name, draw, offloaded


@dataclass
class Run:
    label: str
    device: str
    offload: str | None
    weight_bytes: dict[str, int]
    peak_bytes: Peaks
    warmup_seconds: float
    seconds: list[float]
    images: list[Image]
    embeddings: list[torch.Tensor]  # Empty when the pipeline has no `encode_prompt`.

    def costs(self) -> dict[str, Any]:
        """Everything but the pictures and embeddings, as plain data."""
        return {key: value for key, value in vars(self).items() if key not in ("images", "embeddings")}


@contextmanager
def _encodings(pipe: DiffusionPipeline) -> Iterator[list[torch.Tensor]]:
    """Collect the embeddings that the pipeline computes for itself, whatever arguments it passes to get them."""
    seen: list[torch.Tensor] = []
    encode = getattr(pipe, "encode_prompt", None)
    if encode is None:
        yield seen
        return

    def recording(*args: Any, **kwargs: Any) -> Any:
        first = result = encode(*args, **kwargs)
        while isinstance(first, tuple | list):  # Masks, ids and negative embeddings come after the prompt's.
            first = first[0]
        seen.append(first)
        return result

    pipe.encode_prompt = recording
    try:
        yield seen
    finally:
        del pipe.encode_prompt


def record(
    pipe: DiffusionPipeline,
    label: str,
    prompts: Sequence[str],
    seed: int,
    settings: Mapping[str, Any],
    offload: str | None = None,
) -> Run:
    components = models_of(pipe)
    weight_bytes = {
        name: sum(tensor.nbytes for tensor in chain(part.parameters(), part.buffers()))
        for name, part in components.items()
    }
    offloaded(pipe, offload)

    def timed(prompt: str, progress: str) -> tuple[Image, float]:
        pipe.set_progress_bar_config(desc=f"{printable(label[:30])}, {progress}", leave=False, disable=None)
        start = time.perf_counter()
        image = draw(pipe, prompt, seed, settings)  # Making a PIL image waits for the device.
        return image.convert("RGB"), time.perf_counter() - start

    _, warmup_seconds = timed(prompts[0], "warm-up")
    images, seconds, embeddings = [], [], []
    with stage_peaks(components) as peaks:
        for number, prompt in enumerate(prompts, 1):
            with _encodings(pipe) as seen:
                image, elapsed = timed(prompt, f"{number} of {len(prompts)}")
            images.append(image)
            seconds.append(elapsed)
            embeddings += [tensor.cpu().contiguous() for tensor in seen[:1]]
            seen.clear()
    return Run(label, device_name(), offload, weight_bytes, peaks, warmup_seconds, seconds, images, embeddings)
