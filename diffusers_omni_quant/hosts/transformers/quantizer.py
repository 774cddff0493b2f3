"""The quantizer that transformers calls while it loads a model."""

from __future__ import annotations

import re
from typing import Any

import torch
from transformers.quantizers import HfQuantizer

from ...layers import packed_layers
from ...layers.linear import LOW_RANK_KEYS
from ...loading.applying import Supplier
from ...loading.saved import check_finite
from ...planning.configs import BaseConfig
from ...planning.patterns import matches_any
from ..building import current_request
from ..quantizer import SharedQuantizer
from .models import FLOAT32_LISTS, blueprint_of
from .names import tie_dense, tie_packed


class _Deferred:
    """transformers reads a state dict's value with `[...]` when its turn comes, as it would a safetensors slice."""

    def __init__(self, supply: Supplier) -> None:
        self.supply = supply

    def __getitem__(self, index: Any) -> torch.Tensor:
        return self.supply()[index]


def _expect_extra_keys(model: Any) -> None:
    """A saved model's fused adapters and empty `weight` entries are no parameters, and would be reported."""
    adapters = rf"(^|\.)({'|'.join(LOW_RANK_KEYS)})_\d+$"
    markers = (rf"^{re.escape(name)}\.weight$" for name in packed_layers(model))
    model._keys_to_ignore_on_load_unexpected = {*(model._keys_to_ignore_on_load_unexpected or ()), adapters, *markers}


class OmniTransformersQuantizer(SharedQuantizer, HfQuantizer):
    def __init__(self, quantization_config: BaseConfig, **kwargs: Any) -> None:
        HfQuantizer.__init__(self, quantization_config, **kwargs)
        self.require_plan_if_saved()
        self._float32_lists: dict[str, Any] = {}

    def is_serializable(self, *args: Any, **kwargs: Any) -> bool:
        return True

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: Any = None, **kwargs: Any) -> None:
        # transformers builds the model, and calls this, with meta as the default device.
        with torch.device("cpu"):
            entries = self.convert(model, blueprint_of, checkpoint_files)
        tie_packed(model, entries)
        if self.pre_quantized:
            _expect_extra_keys(model)
        else:
            current_request().state_dict.update({name: _Deferred(supply) for name, supply in entries.items()})
        self._narrow_float32_lists(model)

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
        for name, layer in packed_layers(model).items() if self.pre_quantized else ():
            if not layer.qweight.is_meta:  # transformers has read a saved model's files itself.
                check_finite(layer, layer.payload(), name)
        self.finish(model)

    def _dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        self.make_dense(model)
        tie_dense(model)
        return model

    def dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        model = super().dequantize(model)
        return model if dtype is None else model.to(dtype)
