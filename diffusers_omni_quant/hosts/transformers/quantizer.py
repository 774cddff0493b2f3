"""The quantizer that transformers calls while it loads a model."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedModel
from transformers.quantizers import HfQuantizer

from ...common.private import private
from ...layers import packed_layers
from ...layers.linear import LOW_RANK_KEYS
from ...loading.progress import without_transformers_bars
from ...loading.saved import check_finite
from ...planning.configs import BaseConfig
from ...planning.patterns import matches_any
from ..arrival import Arrival
from ..building import current_request
from ..quantizer import SharedQuantizer
from ..wrapping import wrap
from .models import FLOAT32_LISTS, blueprint_of
from .names import tie_dense, tie_packed

_IGNORED_KEYS = "_keys_to_ignore_on_load_unexpected"


class _Deferred:
    """transformers reads a state dict's value with `[...]` when its turn comes, as it would a safetensors slice."""

    def __init__(self, arrival: Arrival, key: str) -> None:
        self.arrival, self.key = arrival, key

    def __getitem__(self, index: Any) -> torch.Tensor | _Placed:
        tensor = self.arrival.take(self.key)
        return _Placed(tensor) if self.arrival.is_placed else tensor[index]


class _Placed(NamedTuple):
    """All that transformers does with that value is to cast it and move it. This one stays where it is."""

    tensor: torch.Tensor

    def to(self, device: Any = None, dtype: torch.dtype | None = None) -> torch.Tensor:
        return self.tensor.to(dtype=dtype)


def _expect_extra_keys(model: Any) -> None:
    """A saved model's fused adapters and empty `weight` entries are no parameters, and would be reported."""
    adapters = rf"(^|\.)({'|'.join(LOW_RANK_KEYS)})_\d+$"
    markers = (rf"^{re.escape(name)}\.weight$" for name in packed_layers(model))
    ignored = private(model, _IGNORED_KEYS, "quiet loads of saved text encoders") or ()
    setattr(model, _IGNORED_KEYS, {*ignored, adapters, *markers})


def _reading(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    quantizer = getattr(args[3], "hf_quantizer", None) if len(args) > 3 else None
    if not isinstance(quantizer, OmniTransformersQuantizer):
        return original(*args, **kwargs)
    return quantizer.read(functools.partial(original, **kwargs), *args)


@functools.cache
def _wrap_reading() -> None:
    """No hook of a quantizer lies around the reading of the weights."""
    wrap(PreTrainedModel, "_load_pretrained_model", _reading, "quick loads of saved text encoders")


class OmniTransformersQuantizer(SharedQuantizer, HfQuantizer):
    def __init__(self, quantization_config: BaseConfig, **kwargs: Any) -> None:
        HfQuantizer.__init__(self, quantization_config, **kwargs)
        self._float32_lists: dict[str, Any] = {}

    def is_serializable(self, *args: Any, **kwargs: Any) -> bool:
        return True

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: Any = None, **kwargs: Any) -> None:
        # transformers builds the model, and calls this, with meta as the default device.
        with torch.device("cpu"):
            arrival = self.convert(model, blueprint_of, checkpoint_files)
        tie_packed(model, arrival.keys)
        deferred = {key: _Deferred(arrival, key) for key in arrival.keys}
        if self.pre_quantized:
            _expect_extra_keys(model)
            self._saved_entries = deferred
        else:
            current_request().state_dict.update(deferred)
        _wrap_reading()
        self._narrow_float32_lists(model)

    def read(self, original: Callable[..., Any], model: Any, state_dict: Any, files: Any, *others: Any) -> Any:
        """A saved model that stays on the CPU is left to transformers, which maps its files and so reads nothing."""
        if self._arrival is None:  # An adapter's load.
            return original(model, state_dict, files, *others)
        was_saved = self.pre_quantized
        if was_saved:
            if self._arrival.stays_on_cpu and self._has_saved_products:
                return original(model, state_dict, files, *others)
            state_dict, files = self.__dict__.pop("_saved_entries"), None
        with contextlib.ExitStack() as stack, without_transformers_bars():
            stack.callback(self._arrival.close)
            stack.callback(setattr, self, "pre_quantized", was_saved)
            self.pre_quantized = False  # For a saved model it would ask from several threads.
            result = original(model, state_dict, files, *others)
            self._arrival.check()
        return result

    def adopt(self, blueprint: Any) -> None:
        blueprint.model.config.quantization_config = self.quantization_config
        tie_packed(blueprint.model, ())
        super().adopt(blueprint)

    def _narrow_float32_lists(self, model: Any) -> None:
        """transformers would cast everything below a module on these lists to float32, packed bytes too."""
        floats = [name for name, parameter in model.named_parameters() if parameter.is_floating_point()]
        for attribute in FLOAT32_LISTS:
            if patterns := getattr(model, attribute, None):
                self._float32_lists[attribute] = patterns
                setattr(model, attribute, {name for name in floats if matches_any(patterns, name)})

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> None:
        for attribute, patterns in self._float32_lists.items():
            setattr(model, attribute, patterns)
        is_unchecked = self.__dict__.pop("_saved_entries", None)  # transformers has read the files itself.
        for name, layer in packed_layers(model).items() if is_unchecked else ():
            if not layer.qweight.is_meta:
                check_finite(layer, layer.payload(), name)
        self.finish(model)

    def _dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        self.make_dense(model)
        tie_dense(model)
        return model

    def dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        model = super().dequantize(model)
        return model if dtype is None else model.to(dtype)
