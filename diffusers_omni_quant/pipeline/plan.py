"""What happens to each component of a pipeline. Loading, `quantize`, `inspect`, export and calibration carry it out."""

from __future__ import annotations

import contextlib
import copy
import functools
import logging
import warnings
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from ..common.errors import InputError, printable
from ..hosts.converting import check_convertible, job_of, loaded_blueprint
from ..hosts.diffusers import models as diffusers_models
from ..hosts.models import config_of
from ..hosts.transformers import models as transformers_models
from ..loading.applying import apply_plan
from ..loading.load import Load
from ..loading.opening import Weights, hub_options, open_file
from ..loading.saved import untie_saved
from ..placement import (
    Footprint,
    Limits,
    Settings,
    assign_homes,
    footprint_of,
    is_denoiser,
    is_movable,
    limits_for,
    machine_limits,
)
from ..planning.absences import trimmed
from ..planning.blueprint import Blueprint
from ..planning.configs import AsStoredConfig, AutoConfig, BaseConfig, GGUFConfig
from ..planning.plan import Plan
from ..planning.planner import NothingToQuantizeError, check_config, plan_online
from ..planning.saved import as_it_runs, saved_config
from ..planning.spec import for_file, is_ours
from ..weights import cache
from ..weights.checkpoints.identifying import components_in
from ..weights.sources import locate
from .assigning import assign, is_default, named_and_default, share_out_patterns
from .automatic import choose, download_note
from .index import Index, Saved

logger = logging.getLogger(__name__)

_LARGE_COMPONENT = 2**30


@dataclass
class Component:
    blueprint: Blueprint
    config: BaseConfig
    """With the plan of its layers."""
    load: Load | None = None
    """For a model that is not loaded yet."""

    @property
    def was_saved(self) -> bool:
        """Whether it was saved quantized, so that the settings only say how it runs."""
        return self.load is not None and self.load.weights.saved is not None

    @property
    def is_plain(self) -> bool:
        """Whether it only comes from a file, and then is what its own library would have loaded."""
        plan = self.config.plan
        is_whole = plan is not None and not plan.absent and not any(layer.format for layer in plan.layers.values())
        return is_whole and not isinstance(self.config, GGUFConfig)


class PipelinePlan:
    """Making one raises every mistake that settings, configs and headers can show. It reads and changes no weight.

    Args:
        settings: A `PipelineQuantizationConfig`, or None. Another library's plans nothing.
        wanted: The components to load or to change. The default is all.
        limits: In place of the memory that this machine has within `placement`.
        check: Refuses a loaded model, given its name, itself and its config.
        machine: The memory that "auto" chooses for. The default is `limits`, or else all that this machine has.
    """

    def __init__(
        self,
        index: Index,
        settings: Any = None,
        wanted: Collection[str] | None = None,
        placement: Settings | None = None,
        limits: Limits | None = None,
        check: Callable[[str, Any, BaseConfig], None] = check_convertible,
        machine: Limits | None = None,
    ) -> None:
        self.index, self.settings, self.placement, self._limits = index, settings, placement or Settings(), limits
        self._machine = machine or limits
        self.wanted = [name for name in index.sources if wanted is None or name in wanted]
        self.loaded = {name: model for name, model in index.sources.items() if isinstance(model, nn.Module)}
        self.saved = {name: each for name in self.wanted if isinstance(each := index.sources[name], Saved)}
        assigned = assign(settings, index.classes, index.ready_made) if is_ours(settings) else {}
        self.requests = {name: config for name, config in assigned.items() if name in self.wanted}
        """The config that the settings give to each component."""
        self.quantized: dict[str, Component] = {}
        self.skipped: dict[str, str] = {}
        """The components that a default covers but that have nothing to quantize, each with the reason."""
        self.choices: dict[str, BaseConfig] = {}
        """What "auto" has come to."""
        self._as_saved = functools.cache(functools.partial(_as_saved, self.saved))
        for name in self.requests.keys() & self.loaded.keys():
            check(name, self.loaded[name], self.requests[name])
        # A pattern may be meant for a component that is not wanted now, and its file may hold one that is.
        related = {
            name: each for name, each in assigned.items() if (each.patterns or each.source) and name in index.sources
        }
        self._plan(related | self.requests)

    @functools.cached_property
    def limits(self) -> Limits:
        return self._limits or limits_for(self.loaded, self.placement.max_memory)

    def _plan(self, configs: dict[str, BaseConfig]) -> None:
        built = {name: _build(self.index.sources[name], config) for name, config in configs.items()}
        for name, config in self._implied(configs, built).items():
            self.requests[name] = configs[name] = config
            built[name] = _build(self.saved[name], config)
        configs = share_out_patterns(configs, {name: blueprint for name, (blueprint, _) in built.items()})
        autos = {
            name: (configs[name], built[name][0])
            for name in self.requests
            if not self._is_decided(name, built[name][1])
        }
        for name in sorted(self.requests, key=autos.__contains__):
            if name == next(iter(autos), None):  # The sizes of the others are known by now.
                others = {each: self.foresee(each)[0].model for each in self.saved if each not in autos} | self.loaded
                configs |= self._choose(autos, {n: model for n, model in others.items() if n not in autos}, built)
            try:
                self.quantized[name] = self._component(configs[name], *built[name])
            except NothingToQuantizeError as error:
                self.skipped[name] = error.reasons
                if name in named_and_default(self.settings)[0] or len(self.skipped) == len(self.requests):
                    raise

    def _implied(self, configs: Mapping[str, BaseConfig], built: Mapping[str, Any]) -> dict[str, BaseConfig]:
        """Components that have to be read by this package, though the settings do not say so."""
        implied: dict[str, BaseConfig] = {}
        for name, source in self.saved.items():
            if name not in self.requests and is_default(name, source.model_class):
                blueprint, _, weights = self._as_saved(name)
                # Ideogram 4's checkpoints have scales and no config for them, so their libraries would drop those.
                if not getattr(blueprint.model.config, "quantization_config", None) and weights.published():
                    implied.setdefault(name, AsStoredConfig())
        for name, config in configs.items():
            holder, (blueprint, weights) = self.index.sources[name], built[name]
            if config.source and isinstance(holder, Saved) and blueprint.family.components and weights.saved is None:
                file = open_file(locate(config.source, config.suffix, hub_options(holder.options)), config.suffix)
                for other in self.index.sources.keys() & components_in(file):  # A fine-tune may have changed them too.
                    implied |= self._from_file_too(other, config.source, is_wanted=name in self.wanted)
        return implied

    def _from_file_too(self, name: str, file: str, is_wanted: bool) -> dict[str, BaseConfig]:
        """A later `load_components` may not know of the file, so this one loads all that the file holds."""
        if is_wanted and isinstance(source := self.index.sources[name], Saved):
            self.saved.setdefault(name, source)
        if name not in self.saved:
            if is_wanted and name not in self.index.ready_made:
                warnings.warn(printable(f"{name} is loaded already, and stays though {file} has one."), stacklevel=2)
            return {}
        if (own := copy.copy(self.requests.get(name))) is None:
            return {name: for_file(file, AsStoredConfig)}
        if own.source is None:
            own.weights = file
        return {name: own}

    def _choose(
        self, autos: Mapping[str, Any], others: Mapping[str, nn.Module], built: Mapping[str, Any]
    ) -> dict[str, BaseConfig]:
        machine = self._machine or machine_limits(self.placement.max_memory)
        self.choices, summary = choose(autos, others, machine, self.index.pipeline)
        files = {name: built[name][1] for name, config in self.choices.items() if config.source is None}
        logger.warning(summary + download_note({name: each for name, each in files.items() if each is not None}))
        return self.choices

    def _is_decided(self, name: str, weights: Weights | None) -> bool:
        is_quantized = job_of(self.loaded.get(name)) if weights is None else weights.saved
        return not isinstance(self.requests[name], AutoConfig) or is_quantized is not None

    def _component(self, config: BaseConfig, blueprint: Blueprint, weights: Weights | None) -> Component:
        if weights is not None:
            load = Load(config, blueprint, weights, self.index.pipeline)
            return Component(blueprint, load.config, load)
        if begun := job_of(blueprint.model):
            return Component(blueprint, begun.config)
        check_config(config, blueprint)
        absent = trimmed(blueprint, self.index.pipeline) if config.trim else {}
        return Component(blueprint, config.with_plan(plan_online(config, blueprint, absent)))

    def foresee(self, name: str) -> tuple[Blueprint, BaseConfig | None]:
        """A component as it will be once it is loaded, with no weights."""
        if planned := self.quantized.get(name):
            return planned.blueprint, None if planned.is_plain else planned.config
        return self._as_saved(name)[:2]

    def _will_be_mapped(self, name: str) -> bool:
        """That is so for what is loaded as it was saved, and in the same dtype, or as it is cached."""
        if (load := name in self.quantized and self.quantized[name].load) and load.weights.saved is None:
            return load.streams_from_cache
        blueprint, weights = (load.blueprint, load.weights) if load else self._as_saved(name)[::2]
        return weights.main_dtype() in (None, blueprint.dtype)

    def footprints(self) -> dict[str, Footprint]:
        footprints = {}
        for name in self.saved:
            with self.foresee(name)[0].tied() as model:
                footprints[name] = footprint_of(name, model, self._will_be_mapped(name))
        return footprints | {name: footprint_of(name, each) for name, each in self.loaded.items() if is_movable(each)}

    def footprints_within(self, limits: Limits) -> dict[str, Footprint]:
        """If memory cannot hold what is quantized at load, components stream from the cache, the largest first."""
        loads = {name: each.load for name, each in self.quantized.items() if each.load}
        footprints, cached = self.footprints(), 0
        for name in sorted((name for name in loads if loads[name].can_stream_from_cache), key=self.size_of)[::-1]:
            with contextlib.suppress(InputError):
                assign_homes(footprints, limits.gpu, limits.cpu, self.placement.offload_folder is not None)
                break
            try:
                cache.to_drop_for(cached := cached + self.size_of(name))
            except OSError as error:
                logger.warning(printable(f"{name} cannot stream from the cache: {error}"))
                break
            loads[name].stream_from_cache()
            footprints = self.footprints()
        return footprints

    def size_of(self, name: str) -> int:
        """The bytes of a component once it is loaded."""
        with self.foresee(name)[0].tied() as model:
            return sum(tensor.nbytes for tensor in set(model.state_dict(keep_vars=True).values()))

    def explain_dense(self, models: Mapping[str, Any]) -> None:
        """Tell of each component that stays dense where the user may expect otherwise, now and in `report()`."""
        if not is_ours(self.settings):
            return
        named, default = named_and_default(self.settings)
        has_denoiser = any(name in models and is_denoiser(name, type(models[name])) for name in named if named[name])
        for name, model in models.items():
            if name in named or name in self.quantized or config_of(model) is not None:
                continue
            is_large = sum(parameter.nbytes for parameter in model.parameters()) >= _LARGE_COMPONENT
            if name in self.skipped:
                note = f"it has nothing to quantize: {self.skipped[name]}"
            elif default is not None and is_default(name, type(model)):
                note = "it was passed in ready-made"
            elif default is not None and is_large:
                note = "it is no denoiser or text encoder, and the settings do not name it"
            elif has_denoiser and is_denoiser(name, type(model)):
                note = "the settings name only the pipeline's other denoiser"
            else:
                continue
            model._omni_quant_note = note
            remedy = f'Give it a config of its own, or set "{name}" to None if that is what you want.'
            warnings.warn(printable(f"{name} stays unquantized: {note}. {remedy}"), stacklevel=2)


def _build(source: Saved | nn.Module, config: BaseConfig | None) -> tuple[Blueprint, Any]:
    """The dense model's description and, unless it is loaded, its files."""
    if isinstance(source, nn.Module):
        return loaded_blueprint(source), None
    library = transformers_models if issubclass(source.model_class, PreTrainedModel) else diffusers_models
    return library.build(source.model_class, source.location, config, source.options)


def _as_saved(sources: Mapping[str, Saved], name: str) -> tuple[Blueprint, BaseConfig | None, Weights]:
    """A component that no setting applies to: dense, or quantized before it was saved."""
    blueprint, weights = _build(sources[name], None)
    saved = saved_config(getattr(blueprint.model.config, "quantization_config", None))
    config = None if saved is None else as_it_runs(saved, blueprint)
    apply_plan(blueprint, (config and config.plan) or Plan())
    if blueprint.ties:
        untie_saved(blueprint, weights.tensor_names())
    return blueprint, config, weights
