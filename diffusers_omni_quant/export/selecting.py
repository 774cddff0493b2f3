"""The transformers of a pipeline's plan that are exported, and the states in which one cannot be."""

from __future__ import annotations

import functools
import os
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from ..common.errors import InputError, printable
from ..hosts.diffusers.models import family_of
from ..hosts.models import config_of, is_pipeline, models_of
from ..hosts.savable import check_savable, fused_copies
from ..layers import Absent, packed_layers
from ..loading.opening import hub_arguments
from ..pipeline.assigning import assign, named_and_default
from ..pipeline.index import Index, Saved, loaded_index, model_or_pipeline_index
from ..pipeline.plan import Component, PipelinePlan
from ..planning.configs import BaseConfig
from ..planning.plan import Plan
from ..planning.spec import Spec, as_config
from ..weights.checkpoints.stored import Stored, in_memory

Check = Callable[[BaseConfig], None]


class Transformer(NamedTuple):
    model: Any
    config: BaseConfig | None
    """None for one that is quantized already, whose plan is then empty."""
    plan: Plan
    tensors: Callable[[], dict[str, Stored]]
    """Under their dense names. The call downloads them."""
    companions: Mapping[str, Callable[[], dict[str, Stored]]]
    """The tensors of the other components that its file holds, by the module under which they lie there."""


def open_transformers(source: Any, spec: Spec | BaseConfig | None, check: Check) -> dict[str, Transformer]:
    """By component name. `check` refuses a config that the file cannot hold. No dense weight is read."""
    settings = as_config(spec)
    if is_pipeline(source):
        index = loaded_index(source)
    elif isinstance(source, str | os.PathLike):
        index = model_or_pipeline_index(source)
    else:
        (model,) = models_of(source).values() if isinstance(source, nn.Module) else [source]
        index = Index("", {"transformer": type(model)}, {"transformer": model})
    if not (names := index.denoisers()):
        label = source if isinstance(source, str | os.PathLike) else type(source).__name__
        raise InputError(f"Only a diffusers transformer can be exported, and {label} neither is nor has one.")
    if settings is None:
        return {name: _as_it_is(name, index) for name in names}
    names = _covered(settings, index, check)
    files = [name for name, config in named_and_default(settings)[0].items() if getattr(config, "source", None)]
    wanted = [*names, *(other for name in names for other in _held_with(name, index) if other in files)]
    plan, found = PipelinePlan(index, settings, wanted, check=_check_exportable), {}
    for name in names:
        if name in plan.skipped:
            raise InputError(f"This config quantizes no layer of {name}: {plan.skipped[name]}.")
        model, config, load = (component := plan.quantized[name]).blueprint.model, component.config, component.load
        if load is not None and not load.quantizes:
            raise InputError(f"{load.weights.checkpoint.name} is already quantized, and is not quantized twice.")
        assert config.plan is not None
        tensors = load.tensors if load else functools.partial(_tensors_of, model)
        found[name] = Transformer(model, config, config.plan, tensors, _companions(name, index, plan.quantized))
    return found


def _held_with(name: str, index: Index) -> dict[str, str]:
    parts = family_of(index.classes[name]).components
    return {other: module for other, module in parts.items() if other in index.sources}


def _companions(name: str, index: Index, planned: Mapping[str, Component]) -> dict[str, Any]:
    """A fine-tune may have changed them, so a file without them would be another model."""
    companions = {}
    for other, module in _held_with(name, index).items():
        if isinstance(source := index.sources[other], nn.Module):
            check_savable(source, other)
        load = planned[other].load if other in planned and not planned[other].was_saved else None
        companions[module] = load.tensors if load else functools.partial(_dense_tensors, source)
    return companions


def _dense_tensors(source: Any) -> dict[str, Stored]:
    """In bfloat16 where that holds their values."""
    if isinstance(source, Saved):
        model = source.model_class.from_pretrained(source.location, **source.options | {"dtype": torch.float32})
    else:
        model = source
    layers = packed_layers(model)
    state = {key: t for key, t in model.state_dict().items() if key.rpartition(".")[0] not in layers}
    for name, layer in layers.items():
        state[f"{name}.weight"] = layer.dense_weight()
        state |= {} if getattr(layer, "bias", None) is None else {f"{name}.bias": layer.bias}
    narrow = {key: t.bfloat16() for key, t in state.items() if t.dtype == torch.float32}
    state |= {key: t for key, t in narrow.items() if torch.equal(t.float(), state[key])}
    return {key: in_memory(tensor) for key, tensor in state.items()}


def _covered(settings: Any, index: Index, check: Check) -> list[str]:
    configs, (named, _), names = assign(settings, index.classes), named_and_default(settings), index.denoisers()
    if configs.keys().isdisjoint(names):
        raise InputError(f"A file holds a transformer, and these settings quantize none. Name {' and '.join(names)}.")
    for name in names:
        if name in configs:
            check(configs[name])
        elif name not in named:
            raise InputError(f"The settings do not cover {name}. Give it a setting, or None to leave it out.")
    held = {other for name in names for other in _held_with(name, index)}
    for name in (name for name, config in named.items() if config is not None and name not in names):
        if name not in held:
            message = f"A file holds a transformer, so the setting for {name} has no effect."
            warnings.warn(printable(message), stacklevel=2)
        elif getattr(named[name], "source", None) is None:
            warnings.warn(f"The file holds {name} unquantized, so the setting for it has no effect.", stacklevel=2)
    return [name for name in names if name in configs]


def _as_it_is(name: str, index: Index) -> Transformer:
    if isinstance(source := index.sources[name], Saved):
        if "quantization_config" not in source.model_class.load_config(
            source.location, **hub_arguments(source.options)
        ):
            raise _not_quantized(source.location)
        source = source.model_class.from_pretrained(source.location, **source.options)
    _check_exportable(name, source, None)
    return Transformer(source, None, Plan(), functools.partial(_tensors_of, source), _companions(name, index, {}))


def _not_quantized(label: Any) -> InputError:
    return InputError(f"{label} is not quantized. Give a quant_type, such as 'Q4_K_M'.")


def _check_exportable(label: str, model: Any, config: BaseConfig | None) -> None:
    if any(hasattr(module, "base_layer") or getattr(module, "low_rank", None) for module in model.modules()):
        raise InputError(
            f"{label} has adapters, which the file cannot hold. To keep their effect, call fuse_lora(), "
            "unload_lora_weights() and, on a quantized model, dequantize(); then export with a quant_type."
        )
    if any(isinstance(module, Absent) for module in model.modules()):
        raise InputError(f"{label} was loaded without some of its parts, and the file needs them all.")
    if not isinstance(config_of(model), BaseConfig | None):
        raise InputError(f"{label} was quantized by another library. Export the unquantized checkpoint.")
    check_savable(model, label)
    if config_of(model) is None and config is None:
        raise _not_quantized(label)
    if config_of(model) is not None and config is not None:
        raise InputError(
            f"{label} is already quantized, and is not quantized twice. Export the unquantized model, or leave out "
            "quant_type to write GGUF blocks as they are."
        )


def _tensors_of(model: Any) -> dict[str, Stored]:
    copies = fused_copies(model)
    tensors = {key: in_memory(t) for key, t in model.state_dict().items() if key.rpartition(".")[0] not in copies}
    for name, layer in packed_layers(model).items():
        tensors.pop(f"{name}.scale", None)
        tensors[f"{name}.weight"] = Stored(layer.format, layer.weight_shape, tensors.pop(f"{name}.qweight").read_rows)
    return tensors
