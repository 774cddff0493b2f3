"""A saved model keeps its weights. A config that comes with it says how they run."""

from __future__ import annotations

import copy
import functools
from collections.abc import Mapping
from typing import Any

from ..common.errors import InputError
from .blueprint import Blueprint
from .configs import CONFIGS, AutoConfig, BaseConfig, FileConfig
from .planner import check_saved, with_products

_RUN_TIME = ("attention", "attention_density", "fused")
_PRODUCT_SETTINGS = ("compute", "activation_scheme")
_WEIGHT_SETTINGS = ("quant_type", "layer_types", "modules_to_not_convert", "modules_to_convert", "trim")


def saved_config(recorded: Any) -> BaseConfig | None:
    """From the `quantization_config` of a model's config, if this package wrote that."""
    if not isinstance(recorded, Mapping):
        return recorded if isinstance(recorded, BaseConfig) else None
    kind = CONFIGS.get(recorded.get("quant_method", ""))
    return None if kind is None else kind.from_dict(recorded)


def check_same_weights(recorded: Any, given: BaseConfig, location: Any) -> BaseConfig:
    """Returns the saved config. What `given` leaves at its default asks for nothing."""
    saved = saved_config(recorded)
    if saved is not None and isinstance(given, AutoConfig | FileConfig):
        return saved
    method = recorded.get("quant_method") if isinstance(recorded, Mapping) else recorded.quant_method
    if saved is None or saved.quant_method != given.quant_method:
        difference = f"({method}), and the config asks for {given.quant_method}"
    elif key := next((key for key in _WEIGHT_SETTINGS if _differs(key, saved, given)), None):
        difference = f"with {key}={getattr(saved, key)!r}, and the config asks for {getattr(given, key)!r}"
    else:
        return saved
    raise InputError(
        f"{location} is already quantized {difference}. Nothing is quantized twice: "
        "load it with no quantization config, or start from the unquantized checkpoint."
    )


def was_made_by(recorded: Any, given: BaseConfig) -> bool:
    """Whether a config that names a file made the saved model, which may have gained fused adapters since."""
    saved = saved_config(recorded)
    if saved is None or saved.source is None or saved.file_name() != given.file_name():
        return False
    is_same_method = isinstance(given, FileConfig) or saved.quant_method == given.quant_method
    return is_same_method and not any(_differs(key, saved, given) for key in _WEIGHT_SETTINGS)


def _differs(key: str, saved: BaseConfig, given: BaseConfig) -> bool:
    asked, held = getattr(given, key, None), getattr(saved, key, None)
    return bool(asked) and (set(asked) != set(held or ()) if isinstance(asked, list) else asked != held)


def as_it_runs(saved: BaseConfig, blueprint: Blueprint, given: BaseConfig | None = None) -> BaseConfig:
    """With the run-time settings of `given`, and with the products that those stand for on this machine."""
    if saved.plan is None:
        raise InputError(
            f"This {type(saved).__name__} has no plan, so it describes no saved model. "
            "Give it to from_pretrained as quantization_config, with the unquantized checkpoint."
        )
    check_saved(saved.plan, blueprint)
    if given is None and getattr(saved, "compute", None) != "auto":
        return saved
    config = copy.copy(saved)
    keys = _RUN_TIME if isinstance(given, AutoConfig) else (*_RUN_TIME, *_PRODUCT_SETTINGS)
    for key in filter(functools.partial(hasattr, given), keys):
        setattr(config, key, getattr(given, key))
    config.plan = with_products(saved.plan, config, blueprint)
    return config
