"""Which tokens of a model's call are the video, or picture, that it generates. Sparse attention skips no others.

Each function takes the model and its call's arguments, and gives a [batch or 1, tokens] mask for each stream that the
blocks join, in their order. None of them waits for the GPU.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

Streams = list[torch.Tensor]
_Z_IMAGE_MULTIPLE = 32  # It pads a picture's tokens and a prompt's to this.


def _first(count: int, total: int, like: torch.Tensor) -> torch.Tensor:
    return torch.arange(total, device=like.device)[None] < count


def _all(x: torch.Tensor) -> torch.Tensor:
    return _first(x.shape[1], x.shape[1], x)


def _none(x: torch.Tensor) -> torch.Tensor:
    return _first(0, x.shape[1], x)


def _noisiest(timestep: torch.Tensor, count: int) -> Streams:
    """Given frames and references have lower timesteps of their own."""
    if timestep.ndim == 2 and timestep.shape[1] == count:
        return [timestep == timestep.amax(1, keepdim=True)]
    return [_first(count, count, timestep)]


def _wan(model: Any, call: dict[str, Any]) -> Streams:
    sides = zip(call["hidden_states"].shape[2:], model.config.patch_size, strict=True)
    return _noisiest(call["timestep"], math.prod([side // patch for side, patch in sides]))


def _ltx2(model: Any, call: dict[str, Any]) -> Streams:
    return _noisiest(call["timestep"], call["hidden_states"].shape[1])


def _minimax_h3(model: Any, call: dict[str, Any]) -> Streams:
    """The generated rows are the last of the video's, and those before them have another timestep."""
    times = call["timestep_indices"]
    return [((call["token_tags"] == 0) & (times == times[call["video_indices"][-1:]]))[None]]


def _flux(model: Any, call: dict[str, Any]) -> Streams:
    """References follow the picture, and differ from it in their first coordinate."""
    places = call["img_ids"][..., 0]
    places = places if places.ndim == 2 else places[None]
    return [_none(call["encoder_hidden_states"]), places == places[:, :1]]


def _text_first(model: Any, call: dict[str, Any]) -> Streams:
    references = call.get("image_cond_hidden_states")
    streams = [_none(call["encoder_hidden_states"]), _all(call["hidden_states"])]
    return streams if references is None else [*streams, _none(references)]


def _qwen_image(model: Any, call: dict[str, Any]) -> Streams:
    shape, x = call["img_shapes"], call["hidden_states"]
    while not isinstance(shape[0], int):
        shape = shape[0]
    return [_none(call["encoder_hidden_states"]), _first(math.prod(shape), x.shape[1], x)]


def _qwen_image21(model: Any, call: dict[str, Any]) -> Streams:
    """The picture's queries attend on their own, to all that is before them and to themselves."""
    count = math.prod(call["img_shapes"][0][-1])
    return [_first(count, count, call["hidden_states"])]


def _z_image(model: Any, call: dict[str, Any]) -> Streams:
    pictures, patch = call["x"], call.get("patch_size", 2) ** 2 * call.get("f_patch_size", 1)
    if isinstance(pictures[0], list):  # Its omni form, whose samples each have a layout of their own.
        return []
    counts = [(x[0].numel() // patch, len(prompt)) for x, prompt in zip(pictures, call["cap_feats"], strict=True)]
    total = max(sum(count + -count % _Z_IMAGE_MULTIPLE for count in pair) for pair in counts)
    return [torch.cat([_first(count, total, pictures[0]) for count, _ in counts])]


# By the class of the model.
VIDEO_TOKENS: dict[str, Callable[[Any, dict[str, Any]], Streams]] = {
    "WanTransformer3DModel": _wan,
    "WanVACETransformer3DModel": _wan,
    "LTX2VideoTransformer3DModel": _ltx2,
    "MiniMaxH3Transformer3DModel": _minimax_h3,
    "FluxTransformer2DModel": _flux,
    "ChromaTransformer2DModel": _flux,
    "Flux2Transformer2DModel": _flux,
    "Flux3Transformer2DModel": _text_first,
    "Krea2Transformer2DModel": _text_first,
    "QwenImageTransformer2DModel": _qwen_image,
    "QwenImage21Transformer2DModel": _qwen_image21,
    "ZImageTransformer2DModel": _z_image,
}
