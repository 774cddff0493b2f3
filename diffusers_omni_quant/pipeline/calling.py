"""Checks a call's arguments before any weight is read. A pipeline is its class here, or a loaded or modular one."""

from __future__ import annotations

import inspect
import re
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from PIL import Image, ImageOps

from ..common.errors import InputError
from ..hosts.models import is_modular
from ..planning.patterns import suggest
from .arguments import check_argument

_NEEDS = {
    "image": re.compile("Edit|Img2Img|Inpaint|Fill|ImageToVideo|Layered|Upscale"),
    "mask_image": re.compile("Inpaint|Fill"),
}
_COUNT = re.compile(r"num_\w+_per_prompt|num_inference_steps|num_frames|max_sequence_length")
_SET_HERE = ("prompt", "generator")
LARGEST_SIDE = 8192
MOST_PIXELS = LARGEST_SIDE**2


def name_of(pipeline: Any) -> str:
    return (pipeline if isinstance(pipeline, type) else type(pipeline)).__name__


def accepted_by(pipeline: Any) -> Mapping[str, inspect.Parameter]:
    if is_modular(pipeline):
        return _modular_inputs(pipeline)
    call = (pipeline if isinstance(pipeline, type) else type(pipeline)).__call__
    try:
        return inspect.signature(call, eval_str=True).parameters
    except (NameError, AttributeError, TypeError):  # An annotation that only a type checker can follow.
        return inspect.signature(call).parameters


def _modular_inputs(pipeline: Any) -> dict[str, inspect.Parameter]:
    inputs = {each.name: (each.default, each.type_hint or Any) for each in pipeline.blocks.inputs if each.name}
    if guider := guider_of(pipeline):
        inputs["guidance_scale"] = guider.config.guidance_scale, float
    return {
        name: inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)
        for name, (default, annotation) in inputs.items()
    }


def guider_of(pipeline: Any) -> Any:
    """The component of a modular pipeline that holds the guidance scale, if its call takes none."""
    guider = getattr(pipeline, "guider", None) if is_modular(pipeline) else None
    has_scale = "guidance_scale" in getattr(guider, "config", ())
    return guider if has_scale and "guidance_scale" not in pipeline.default_call_parameters else None


def makes_video(pipeline: Any) -> bool:
    if is_modular(pipeline):
        return any(output.name == "videos" for output in pipeline.blocks.intermediate_outputs)
    return "num_frames" in accepted_by(pipeline)


def _check_out_layers(pipeline: Any, layers: Sequence[int]) -> None:
    """The transformer takes these layers' outputs side by side. Only loaded models tell how many."""
    encoder, transformer = (getattr(pipeline, name, None) for name in ("text_encoder", "transformer"))
    if encoder is None or transformer is None or "joint_attention_dim" not in transformer.config:
        return
    text = encoder.config.get_text_config()
    count, depth = transformer.config.joint_attention_dim // text.hidden_size, text.num_hidden_layers
    if len(layers) != count or not all(-depth - 1 <= layer <= depth for layer in layers):
        raise InputError(f"text_encoder_out_layers are {count} numbers up to {depth} for this model, not {layers}.")


def check_call(pipeline: Any, settings: Mapping[str, Any]) -> None:
    name, accepted = name_of(pipeline), accepted_by(pipeline)
    if unknown := next((key for key in ("prompt", *settings) if key not in accepted), None):
        raise InputError(f"{name} takes no {unknown!r} argument. {suggest(unknown, accepted.keys() - {'self'})}")
    if reserved := next((key for key in settings if key in _SET_HERE), None):
        raise InputError(f"{reserved!r} is set by the command itself.")
    for key, value in settings.items():
        check_argument(accepted[key], value)
        if _COUNT.fullmatch(key) and isinstance(value, int) and value < 1:
            raise InputError(f"{key} is at least 1, not {value}.")
        if key in ("height", "width") and isinstance(value, int) and not 0 < value <= LARGEST_SIDE:
            raise InputError(f"A picture's {key} is from 1 to {LARGEST_SIDE} pixels, not {value}.")
    if (layers := settings.get("text_encoder_out_layers")) is not None:
        _check_out_layers(pipeline, layers)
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


def open_picture(path: Path) -> Image.Image:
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
    with open_picture(path) as file:
        return flattened(upright(file), is_mask)


def upright(file: Image.Image) -> Image.Image:
    """In RGBA."""
    picture = ImageOps.exif_transpose(file)
    if picture.mode.startswith("I"):  # Pillow would clip 16 bits to 8, not scale them.
        picture = picture.point(lambda value: value / 257)
    return picture.convert("RGBA")


def flattened(picture: Image.Image, is_mask: bool = False) -> Image.Image:
    """As it looks: on white where it is transparent, or for a mask on black."""
    flat = Image.alpha_composite(Image.new("RGBA", picture.size, "black" if is_mask else "white"), picture)
    return flat.convert("L" if is_mask else "RGB")
