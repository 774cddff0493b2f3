"""FLUX.1's LoRA loader pads an adapter that is narrower than its layer, to a width that it reads in `state_dict()`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..common.private import private
from ..layers.base import dense_state_dicts
from .wrapping import wrap

_FEATURE = "FLUX.1 adapters that are narrower than a quantized layer"


def _pad_adapter(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with dense_state_dicts():
        return original(*args, **kwargs)


def install() -> None:
    wrap(
        private("diffusers.loaders", "FluxLoraLoaderMixin", _FEATURE),
        "_maybe_expand_lora_state_dict",
        _pad_adapter,
        _FEATURE,
    )
