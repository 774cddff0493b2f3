"""Finds the transformers to export, loaded or saved, and plans them as a load would."""

from __future__ import annotations

import functools
import os
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import diffusers
from torch import nn
from transformers import PreTrainedModel

from ..common.errors import InputError, printable
from ..common.strict_json import parse_json
from ..common.switching import recover
from ..hosts.diffusers import models as diffusers_models
from ..hosts.models import config_of, is_pipeline, models_of
from ..hosts.savable import check_savable, fused_copies
from ..hosts.transformers import models as transformers_models
from ..layers import Absent, packed_layers
from ..loading.load import Load
from ..pipeline.components import Place, assign, build, model_classes, named_and_default, share_out_patterns
from ..placement import is_denoiser
from ..planning.configs import BaseConfig
from ..planning.plan import Plan
from ..planning.planner import check_config, plan_online
from ..planning.spec import Spec, as_config
from ..weights import sources
from ..weights.checkpoints.stored import Stored, in_memory
from ..weights.sources.stores import Folder, Repository

Check = Callable[[BaseConfig], None]


class Transformer(NamedTuple):
    model: Any
    config: BaseConfig | None
    """None for one that is quantized already, whose plan is then empty."""
    plan: Plan
    tensors: Callable[[], dict[str, Stored]]
    """Under their dense names. The call downloads them."""


def open_transformers(source: Any, spec: Spec | BaseConfig | None, check: Check) -> dict[str, Transformer]:
    """By component name. `check` refuses a config that the file cannot hold. No dense weight is read."""
    settings = as_config(spec)
    if isinstance(source, str | os.PathLike):
        return _saved(source, settings, check)
    models = models_of(source) if isinstance(source, nn.Module) or is_pipeline(source) else {}
    return _loaded(models if is_pipeline(source) else {"transformer": models.get("model")}, source, settings, check)


def _transformers(classes: Mapping[str, type]) -> list[str]:
    names = (name for name, kind in classes.items() if issubclass(kind, diffusers.ModelMixin))
    return sorted(name for name in names if is_denoiser(name, classes[name]))


def _configs(settings: Any, classes: Mapping[str, type], check: Check) -> dict[str, BaseConfig]:
    """Of the transformers, and of the other components that a pattern may be meant for."""
    configs, (named, _), names = assign(settings, classes), named_and_default(settings), _transformers(classes)
    if configs.keys().isdisjoint(names):
        raise InputError(f"A file holds a transformer, and these settings quantize none. Name {' and '.join(names)}.")
    for name in names:
        if name in configs:
            check(configs[name])
        elif name not in named:
            raise InputError(f"The settings do not cover {name}. Give it a setting, or None to leave it out.")
    for name in (name for name, config in named.items() if config is not None and name not in names):
        warnings.warn(printable(f"A file holds a transformer, so the setting for {name} has no effect."), stacklevel=2)
    return {name: config for name, config in configs.items() if name in names or config.patterns}


def _check_type(label: Any, is_quantized: bool, is_to_be: bool) -> None:
    if is_quantized and is_to_be:
        raise InputError(
            f"{label} is already quantized, and is not quantized twice. Export the unquantized model, or leave out "
            "quant_type to write GGUF blocks as they are."
        )
    if not is_quantized and not is_to_be:
        raise InputError(f"{label} is not quantized. Give a quant_type, such as 'Q4_K_M'.")


def _saved(source: str | os.PathLike[str], settings: Any, check: Check) -> dict[str, Transformer]:
    store = sources.store_at(source, None, sources.HubOptions())
    location = source if isinstance(store, Repository) else str(store)
    if isinstance(store, Folder):
        recover(store.root)

    def read(path: str) -> dict[str, Any]:
        data = parse_json(store.fetch(path).read_bytes(), store.locate(path)) if store.has(path) else {}
        return data if isinstance(data, dict) else {}

    index = read("model_index.json")
    classes = model_classes(index or {"transformer": ["diffusers", read("config.json").get("_class_name")]})
    if not (names := _transformers(classes)):
        raise InputError(f"{source} is neither a diffusers transformer nor a pipeline that has one.")
    places = {name: Place(location, {"subfolder": name if index else ""}) for name in classes}
    configs = {} if settings is None else _configs(settings, classes, check)
    for name in (name for name in names if settings is None or name in configs):
        saved = read(f"{name}/config.json" if index else "config.json")
        _check_type(source, bool(saved.get("quantization_config")), settings is not None)
    if settings is None:
        models = {name: classes[name].from_pretrained(location, **places[name].kwargs) for name in names}  # type: ignore[attr-defined]
        return _loaded(models, source, None, check)
    built = {name: build(classes[name], places[name], config) for name, config in configs.items()}
    configs = share_out_patterns(configs, {name: blueprint for name, (blueprint, _) in built.items()})
    loads = {name: Load(configs[name], *built[name]) for name in names if name in configs}
    return {
        name: Transformer(load.blueprint.model, load.config, load.plan, load.tensors) for name, load in loads.items()
    }


def _loaded(models: Mapping[str, Any], source: Any, settings: Any, check: Check) -> dict[str, Transformer]:
    classes = {name: type(model) for name, model in models.items()}
    if not (names := _transformers(classes)):
        raise InputError(f"Only a diffusers transformer can be exported, not {type(source).__name__}.")
    configs = {} if settings is None else _configs(settings, classes, check)
    names = [name for name in names if settings is None or name in configs]
    for name in names:
        _check_exportable(models[name], name if is_pipeline(source) else classes[name].__name__, settings is not None)
    libraries = {
        name: transformers_models if issubclass(classes[name], PreTrainedModel) else diffusers_models
        for name in configs
    }
    blueprints = {name: library.blueprint_of(models[name]) for name, library in libraries.items()}
    configs, found = share_out_patterns(configs, blueprints), {}
    for name in names:
        if (config := configs.get(name)) is not None:
            check_config(config, blueprints[name])
        plan = Plan() if config is None else plan_online(config, blueprints[name], {})
        found[name] = Transformer(models[name], config, plan, functools.partial(_tensors_of, models[name]))
    return found


def _check_exportable(model: Any, label: str, is_to_be_quantized: bool) -> None:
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
    _check_type(label, config_of(model) is not None, is_to_be_quantized)


def _tensors_of(model: Any) -> dict[str, Stored]:
    copies = fused_copies(model)
    tensors = {key: in_memory(t) for key, t in model.state_dict().items() if key.rpartition(".")[0] not in copies}
    for name, layer in packed_layers(model).items():
        tensors.pop(f"{name}.scale", None)
        tensors[f"{name}.weight"] = Stored(layer.format, layer.weight_shape, tensors.pop(f"{name}.qweight").read_rows)
    return tensors
