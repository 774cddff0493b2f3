"""Asks any pipeline for a picture or a video."""

from __future__ import annotations

import contextlib
import itertools
import logging
import operator
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from diffusers import DiffusionPipeline
from PIL.Image import Image

from ..common.errors import InputError
from ..hosts.models import is_modular
from ..hosts.refusals import refusals_as_mistakes
from .calling import check_call, guider_of, makes_video, name_of
from .modular import needed_by

logger = logging.getLogger(__name__)

SEED_LIMIT = 2**63
# Each family keeps it somewhere else.
_SAMPLE_RATES = (
    *("vocoder.config.output_sampling_rate", "audio_sample_rate", "audio_sampling_rate"),
    "sound_tokenizer.config.sampling_rate",
)


@refusals_as_mistakes(in_call=True)
def call_pipeline(pipe: DiffusionPipeline, prompt: str, seed: int, settings: Mapping[str, Any]) -> Any:
    """The noise is made on the CPU, so that a seed means the same on every device."""
    arguments = {"prompt": prompt, "generator": torch.Generator().manual_seed(seed), **settings}
    return _call_modular(pipe, arguments) if is_modular(pipe) else pipe(**arguments)


def _call_modular(pipe: Any, arguments: dict[str, Any]) -> Any:
    guider = guider_of(pipe) if "guidance_scale" in arguments else None
    try:
        if guider is not None:
            pipe.guider = guider.new(guidance_scale=arguments.pop("guidance_scale"))
        return pipe(**arguments)
    except (AttributeError, TypeError) as error:  # Only now, since a step may list a component that it does without.
        if absent := [name for name in needed_by(pipe, arguments) if getattr(pipe, name) is None]:
            raise InputError(f"This call needs {' and '.join(absent)}, which the pipeline does not have.") from error
        raise
    finally:
        if guider is not None:
            pipe.guider = guider


def check_draws(pipeline: Any) -> None:
    if makes_video(pipeline):
        raise InputError(f"{name_of(pipeline)} makes video, and only pipelines that make pictures can be used here.")


def draw(pipe: DiffusionPipeline, prompt: str, seed: int, settings: Mapping[str, Any]) -> list[Image]:
    """All that the call makes. Qwen-Image-Layered gives a list of layers for each picture."""
    check_draws(pipe)
    check_call(pipe, settings)
    images = getattr(call_pipeline(pipe, prompt, seed, settings), "images", None)
    made = (
        [each for item in images for each in (item if isinstance(item, list) else [item])]
        if isinstance(images, list)
        else []
    )
    if not made or not isinstance(made[0], Image):
        raise InputError(f"{type(pipe).__name__} did not return pictures; only pipelines that do can be used here.")
    return made


class Film(NamedTuple):
    frames: list[Image]
    sound: torch.Tensor | None
    sample_rate: int | None


def _sample_rate(pipe: DiffusionPipeline) -> int | None:
    for path in _SAMPLE_RATES:
        with contextlib.suppress(AttributeError):
            return int(operator.attrgetter(path)(pipe))
    logger.warning("%s made sound at a rate that it does not state, so that is left out.", type(pipe).__name__)
    return None


def film(pipe: DiffusionPipeline, prompt: str, seed: int, settings: Mapping[str, Any]) -> list[Film]:
    check_call(pipe, settings)
    output = call_pipeline(pipe, prompt, seed, {**settings, "output_type": "pil"})
    videos = output.videos if is_modular(pipe) else output[0]
    videos = [videos] if isinstance(videos[0], Image) else videos
    sounds = [getattr(output, "sound", None)] if getattr(output, "audio", None) is None else output.audio
    rate = None if sounds[0] is None else _sample_rate(pipe)
    tracks = () if rate is None else (torch.as_tensor(sound).float().cpu() for sound in sounds)
    return [
        Film(list(frames), track, rate)
        for frames, track in zip(videos, itertools.chain(tracks, itertools.repeat(None)), strict=False)
    ]
