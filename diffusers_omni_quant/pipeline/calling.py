"""Checks a call's arguments against a pipeline's class, before any weight is read."""

from __future__ import annotations

import inspect
import os
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import diffusers
from PIL import Image, ImageOps

from ..common.errors import InputError
from ..planning.patterns import suggest
from .arguments import check_argument

_NEEDS = {
    "image": re.compile("Edit|Img2Img|Inpaint|Fill|ImageToVideo|Layered|Upscale"),
    "mask_image": re.compile("Inpaint|Fill"),
}
_SET_HERE = ("prompt", "generator")
LARGEST_SIDE = 8192
MOST_PIXELS = LARGEST_SIDE**2


def pipeline_class(model: str | os.PathLike[str], local_files_only: bool = False) -> Any:
    """None for a custom class, which is checked once it has loaded."""
    index = diffusers.DiffusionPipeline.load_config(os.fspath(model), local_files_only=local_files_only)
    return getattr(diffusers, str(index.get("_class_name")), None)


def accepted_by(kind: type) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(kind.__call__, eval_str=True).parameters
    except (NameError, AttributeError, TypeError):  # An annotation that only a type checker can follow.
        return inspect.signature(kind.__call__).parameters


def makes_video(kind: type) -> bool:
    return "num_frames" in accepted_by(kind)


def check_call(kind: type, settings: Mapping[str, Any]) -> None:
    name, accepted = kind.__name__, accepted_by(kind)
    if unknown := next((key for key in ("prompt", *settings) if key not in accepted), None):
        raise InputError(f"{name} takes no {unknown!r} argument. {suggest(unknown, list(accepted)[1:])}")
    if reserved := next((key for key in settings if key in _SET_HERE), None):
        raise InputError(f"{reserved!r} is set by the command itself.")
    for key, value in settings.items():
        check_argument(accepted[key], value)
        if key in ("height", "width") and isinstance(value, int) and not 0 < value <= LARGEST_SIDE:
            raise InputError(f"A picture's {key} is from 1 to {LARGEST_SIDE} pixels, not {value}.")
    for key, expression in _NEEDS.items():
        if key in accepted and key not in settings and expression.search(name):
            raise InputError(f"{name} needs an input: give --{key.removesuffix('_image')}.")
    if name.startswith("QwenImage") and "true_cfg_scale" in accepted and "guidance_scale" in settings:
        raise InputError(f"{name} ignores guidance_scale. Guide it with --true-cfg-scale and --negative-prompt ' '.")
    if "true_cfg_scale" in accepted and accepted.get("negative_prompt") and accepted["negative_prompt"].default is None:
        is_guided = (settings.get("true_cfg_scale", accepted["true_cfg_scale"].default) or 0) > 1
        if is_guided and "true_cfg_scale" in settings and "negative_prompt" not in settings:
            raise InputError(f"{name} ignores true_cfg_scale without a negative prompt. Add one, even ' '.")
        if not is_guided and "negative_prompt" in settings and name.startswith(("Flux", "QwenImage")):
            raise InputError(f"{name} ignores a negative prompt unless true_cfg_scale is above 1.")


def _open_picture(path: Path) -> Image.Image:
    """A small file can stand for more pixels than there is memory, so its size is checked before it is decoded."""
    too_large = InputError(f"{path} has more pixels than {LARGEST_SIDE}x{LARGEST_SIDE}. Scale it down.")
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            file = Image.open(path)
    except Image.DecompressionBombError:
        raise too_large from None
    if file.width * file.height > MOST_PIXELS:
        file.close()
        raise too_large
    return file


def read_picture(path: Path, is_mask: bool = False) -> Image.Image:
    """Upright, and as it looks: on white where it is transparent, or for a mask on black."""
    with _open_picture(path) as file:
        picture = ImageOps.exif_transpose(file)
        if picture.mode.startswith("I"):  # Pillow would clip 16 bits to 8, not scale them.
            picture = picture.point(lambda value: value / 257)
        picture = picture.convert("RGBA")
    flat = Image.alpha_composite(Image.new("RGBA", picture.size, "black" if is_mask else "white"), picture)
    return flat.convert("L" if is_mask else "RGB")
