"""Run one pipeline over the prompts and keep what a comparison needs once the pipeline is gone."""

from __future__ import annotations

import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from diffusers import DiffusionPipeline
from PIL.Image import Image

from ..common.errors import printable
from ..hosts.models import models_of
from ..pipeline.calling import makes_video
from ..pipeline.opening import device_name, offloaded
from ..pipeline.running import draw, film
from ..reporting.report import why_attention_is_unused
from .memory import Peaks, stage_peaks


@dataclass
class Run:
    label: str
    device: str
    offload: str | None
    weight_bytes: dict[str, int]
    peak_bytes: Peaks
    warmup_seconds: float
    seconds: list[float]
    frames: list[list[Image]]  # For each prompt, a picture or the frames of a video.
    embeddings: list[torch.Tensor]  # Empty when the pipeline has no `encode_prompt`.

    def costs(self) -> dict[str, Any]:
        """Everything but the pictures and embeddings, as plain data."""
        return {key: value for key, value in vars(self).items() if key not in ("frames", "embeddings")}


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
    device: torch.device,
    offload: str | None = None,
) -> Run:
    components = models_of(pipe)
    weight_bytes = {
        name: sum(tensor.nbytes for tensor in chain(part.parameters(), part.buffers()))
        for name, part in components.items()
    }
    offloaded(pipe, offload, device)

    def timed(prompt: str, progress: str) -> tuple[list[Image], float]:
        pipe.set_progress_bar_config(desc=f"{printable(label[:30])}, {progress}", leave=False, disable=None)
        start = time.perf_counter()
        call = pipe, prompt, seed, settings  # Making a PIL image waits for the device.
        frames = film(*call)[0].frames if makes_video(pipe) else draw(*call)[:1]
        return [frame.convert("RGB") for frame in frames], time.perf_counter() - start

    _, warmup_seconds = timed(prompts[0], "warm-up")
    clips, seconds, embeddings = [], [], []
    with stage_peaks(components) as peaks:
        for number, prompt in enumerate(prompts, 1):
            with _encodings(pipe) as seen:
                frames, elapsed = timed(prompt, f"{number} of {len(prompts)}")
            clips.append(frames)
            seconds.append(elapsed)
            embeddings += [tensor.cpu().contiguous() for tensor in seen[:1]]
            seen.clear()
    if unused := why_attention_is_unused(pipe):
        warnings.warn(f"The figures say nothing of that attention, since {unused}", stacklevel=2)
        label += " (did not apply)"
    return Run(label, device_name(device), offload, weight_bytes, peaks, warmup_seconds, seconds, clips, embeddings)
