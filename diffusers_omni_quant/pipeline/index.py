"""A pipeline's models and where each comes from: by its `model_index.json`, its modular index, or as it is loaded."""

from __future__ import annotations

import contextlib
import importlib
import os
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import diffusers
import torch
from torch import nn
from transformers import PreTrainedModel

from ..common.errors import InputError
from ..common.private import private
from ..hosts.models import is_modular, models_of
from ..loading.opening import hub_arguments, hub_options
from ..placement import is_denoiser
from ..weights.sources import HubOptions, store_at
from ..weights.sources.stores import Repository

_PASSED_ON = ("use_safetensors", "low_cpu_mem_usage", "offload_folder")


@dataclass(frozen=True)
class Saved:
    """A model that is not loaded yet, with the arguments of its own `from_pretrained`."""

    model_class: Any
    location: Any
    options: dict[str, Any]
    loader: Callable[..., Any] | None = None
    """What stands for `from_pretrained` in a modular pipeline."""


@dataclass
class Index:
    pipeline: str
    """The name of its class."""
    classes: dict[str, type]
    sources: dict[str, Saved | nn.Module]
    """Of the models that there are. A modular index may leave some out."""
    ready_made: Collection[str] = field(default_factory=tuple)
    """The components that the user has passed to a load."""

    def denoisers(self) -> list[str]:
        """In the order of their names, so that Wan 2.2's first expert comes first."""
        own = (name for name in self.sources if issubclass(self.classes.get(name, object), diffusers.ModelMixin))
        return sorted(name for name in own if is_denoiser(name, self.classes[name]))


def _is_model(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, diffusers.ModelMixin | PreTrainedModel)


def loaded_index(pipeline_or_model: Any) -> Index:
    models = models_of(pipeline_or_model)
    return Index(type(pipeline_or_model).__name__, {name: type(model) for name, model in models.items()}, models)


def standard_index(pipeline: str, entries: Mapping[str, Any], location: Any, kwargs: Mapping[str, Any]) -> Index:
    """`entries` are those of `model_index.json`, and `kwargs` the arguments of the pipeline's `from_pretrained`."""
    classes = _model_classes(entries)
    variants = _variants(location, classes, kwargs)
    shared = {**hub_arguments(kwargs), **{key: kwargs[key] for key in _PASSED_ON if key in kwargs}}
    sources: dict[str, Saved | nn.Module] = {}
    for name in classes.keys() - kwargs.keys():
        own = {"subfolder": name, "dtype": _dtype_of(name, kwargs), "variant": variants.get(name)}
        sources[name] = Saved(classes[name], os.fspath(location), shared | own)
    sources = {name: sources[name] for name in classes if name in sources}
    passed = {name: part for name, part in kwargs.items() if name in entries and isinstance(part, nn.Module)}
    return Index(pipeline, classes, sources | passed, kwargs.keys())


def modular_index(pipeline: Any, kwargs: Mapping[str, Any], again: Collection[str] = ()) -> Index:
    """`kwargs` are the arguments of its `load_components`. Of the models that it holds, `again` are loaded anew."""
    held = {name: model for name, model in models_of(pipeline).items() if name not in again}
    specs = {name: spec for name, spec in component_specs(pipeline).items() if _is_model(spec.type_hint)}
    sources: dict[str, Saved | nn.Module] = dict(held)
    for name, spec in specs.items():
        given = {k: v.get(name, v.get("default")) if isinstance(v, Mapping) else v for k, v in kwargs.items()}
        options = {key: getattr(spec, key) for key in spec.loading_fields()}
        options |= {key: value for key, value in given.items() if value is not None}
        options["dtype"] = options.pop("torch_dtype", None) or options.get("dtype")
        if (location := options.pop("pretrained_model_name_or_path")) and name not in held:
            sources[name] = Saved(spec.type_hint, location, options, spec.load)
    classes = {name: spec.type_hint for name, spec in specs.items()} | {name: type(each) for name, each in held.items()}
    return Index(type(pipeline).__name__, classes, sources)


def component_specs(pipeline: Any) -> dict[str, Any]:
    """A modular pipeline's own, in which a load records where a component came from."""
    copies = (pipeline.get_component_spec(name) for name in pipeline.pretrained_component_names)
    own = private(pipeline, "_component_specs", "recording where components came from") or {}
    return {spec.name: own.get(spec.name, spec) for spec in copies}


def is_out_of_reach(location: Any) -> bool:
    """For a repository that only the cache has now. diffusers would ask for each of its files, and wait for each."""
    store = store_at(location, None, HubOptions())
    return isinstance(store, Repository) and store.why_offline is not None


def saved_pipeline(location: Any, local_files_only: bool = False) -> Any:
    """What a folder or repository holds: a pipeline's class, or a modular pipeline with no weights yet.

    A class of the repository's own is known only once it has loaded, and `DiffusionPipeline` stands for it.
    """
    location = os.fspath(location)
    options = {"local_files_only": local_files_only or is_out_of_reach(location)}
    standard, modular, missing = diffusers.DiffusionPipeline, diffusers.ModularPipeline, None
    try:
        kind = getattr(diffusers, str(standard.load_config(location, **options).get("_class_name")), None)
    except OSError as error:
        kind, missing = None, error
    if isinstance(kind, type) and issubclass(kind, standard):
        return kind
    try:
        if kind is None:
            modular.load_config(location, **options)
    except OSError:
        if Path(location, modular.config_name).is_file():
            raise
        if missing is not None:
            raise missing from None
        return standard
    return modular.from_pretrained(location, **options)


def saved_index(location: Any, dtype: torch.dtype | None = None, local_files_only: bool = False) -> Index:
    hub = {"local_files_only": local_files_only or is_out_of_reach(location)}
    if is_modular(pipeline := saved_pipeline(location, **hub)):
        return modular_index(pipeline, hub | {"dtype": dtype})
    entries = pipeline.load_config(os.fspath(location), **hub)
    return standard_index(str(entries.get("_class_name")), entries, location, hub | {"dtype": dtype})


def model_or_pipeline_index(location: Any) -> Index:
    """One model's own folder stands for a pipeline of that transformer alone."""
    store = store_at(location, None, HubOptions())
    location = location if isinstance(store, Repository) else str(store)
    try:
        return saved_index(location)
    except OSError:
        if not store.has(diffusers.utils.CONFIG_NAME):
            raise
    classes = _model_classes(
        {"transformer": ["diffusers", diffusers.AutoModel.load_config(location).get("_class_name")]}
    )
    return Index("", classes, {name: Saved(kind, location, {}) for name, kind in classes.items()})


def _model_classes(entries: Mapping[str, Any]) -> dict[str, type]:
    classes = {}
    for name, entry in entries.items():
        # Other entries are settings, which may be lists too, as Krea 2's layer numbers are.
        is_component = isinstance(entry, list | tuple) and [type(each) for each in entry[:2]] == [str, str]
        if name.startswith("_") or not is_component:
            continue
        # The index is the repository's word, so it does not get to import anything else.
        known = entry[0] in ("diffusers", "transformers")
        library = importlib.import_module(entry[0]) if known else getattr(diffusers.pipelines, entry[0], None)
        with contextlib.suppress(ImportError):  # A processor may need a package that its models do not.
            if (found := getattr(library, entry[1], None)) and _is_model(found):
                classes[name] = found
    return classes


def _dtype_of(name: str, kwargs: Mapping[str, Any]) -> torch.dtype | None:
    dtype = kwargs.get("dtype") or kwargs.get("torch_dtype")
    return dtype.get(name, dtype.get("default", torch.float32)) if isinstance(dtype, Mapping) else dtype


def _variants(location: Any, models: Collection[str], kwargs: Mapping[str, Any]) -> dict[str, str]:
    """A pipeline's variant applies to the components that have one."""
    if (variant := kwargs.get("variant")) is None:
        return {}
    if Path(location).is_dir():
        files = [path.relative_to(location).as_posix() for path in Path(location).glob("*/*")]
    else:
        files = Repository(location, kwargs.get("revision"), hub_options(kwargs)).files
    holders = {name.partition("/")[0] for name in files if re.search(rf"\.{re.escape(variant)}[.-]", name)}
    if holders.isdisjoint(models):
        raise InputError(f"No model of {location} has files of the variant {variant!r}.")
    return {name: variant for name in models if name in holders}
