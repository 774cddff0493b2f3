"""The wrappers that only a quantized or placed model needs, which therefore wait for the first one.

Each wrapper passes a call that involves none of our configs or layers through untouched.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import Any

import diffusers
import transformers

from ..common.errors import InputError
from . import calls, compiling, flux_lora, lora, saving
from .models import quantized_models
from .wrapping import wrap


def _compile_repeated_blocks(original: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> None:
    original(model, *args, **kwargs)
    if quantized_models(model):
        compiling.allow_a_graph_per_kind(model)


def _enable_parallelism(original: Callable[..., Any], model: Any, /, *, config: Any, **kwargs: Any) -> Any:
    # diffusers 0.40 does not check, and would fail partway through sharding.
    splits_weights = isinstance(config, diffusers.TensorParallelConfig) or getattr(
        config, "tensor_parallel_config", None
    )
    if splits_weights and quantized_models(model):
        raise InputError(
            f"{type(model).__name__} is quantized, and diffusers' tensor parallelism cannot split packed weights. "
            "Use ContextParallelConfig for speed, or FSDP2's fully_shard for memory."
        )
    return original(model, config=config, **kwargs)


@functools.cache
def install() -> None:
    wrap(diffusers.ModelMixin, "compile_repeated_blocks", _compile_repeated_blocks)
    wrap(diffusers.ModelMixin, "enable_parallelism", _enable_parallelism)
    saving.install()
    lora.install()
    flux_lora.install()
    for owner in (diffusers.ModelMixin, transformers.PreTrainedModel):
        wrap(owner, "num_parameters", calls.num_parameters)
        wrap(owner, "_apply", calls.without_graphs)
    for name in (name for name in dir(diffusers) if re.search("ControlNet.*(Model|Adapter)|UNetMotionModel", name)):
        for method in vars(getattr(diffusers, name)).keys() & {"from_transformer", "from_unet", "from_unet2d"}:
            wrap(getattr(diffusers, name), method, calls.from_model)
