"""One model on its way in. A load and `inspect` both start here, so that what one foresees the other does."""

from __future__ import annotations

import functools

from .. import ggml
from ..common.errors import InputError
from ..layers import packed_layers
from ..layers.linear import INPUT_SCALE
from ..planning.absences import lacking, trimmed
from ..planning.blueprint import Blueprint
from ..planning.configs import GGUF_SUFFIX, AsStoredConfig, BaseConfig, GGUFConfig, INT8Config
from ..planning.matching import check_settings, checked
from ..planning.naming import in_model_names
from ..planning.planner import check_config, plan_from_file, plan_online
from ..planning.saved import as_it_runs
from ..weights.checkpoints.stored import Checkpoint, Stored
from ..weights.sources.file import Extent
from .applying import apply_plan, note_origin
from .caching import CachedModel, pays
from .opening import Weights
from .saved import saved_supply, untie_saved
from .supply import Supply, complaint_about

_FORESEEN = Extent("", 0, None)  # The origin of a layer that a file will hold as it is.


def _quantizes(config: BaseConfig, file: str) -> bool:
    """Whether a file that packs no layer is quantized. A GGUF file may be all BF16 and still be what the user wants."""
    if not isinstance(config, GGUFConfig) or config.quant_type is not None:
        return not isinstance(config, AsStoredConfig)
    if config.suffix != GGUF_SUFFIX:
        raise InputError(f"{file} is not quantized. Add the type to quantize it to, such as quant_type='Q4_K_M'.")
    return False


def _asks_for_another_format(config: BaseConfig, formats: set[str]) -> bool:
    """A named file stays as it is. A model's own checkpoint may be the only one there is, though it is in FP8."""
    is_other = isinstance(config, GGUFConfig) or (isinstance(config, INT8Config) and "FP8" in formats)
    return config.source is None and is_other


class Load:
    """Making one plans the model, which raises every mistake that a config or a header can show. It reads no weight."""

    def __init__(self, config: BaseConfig, blueprint: Blueprint, weights: Weights, pipeline: str = "") -> None:
        self.request, self.blueprint, self.weights = config, blueprint, weights
        self._from_file: dict[str, Stored] | None = None
        self.quantizes = True
        """False for a file or a saved model, whose layers are kept as they are stored."""
        if weights.saved is None:
            self.config = self._planned(config, pipeline)
        else:
            self.config, self.quantizes = as_it_runs(weights.saved, blueprint, config), False
        assert self.config.plan is not None
        self.plan = self.config.plan
        apply_plan(blueprint, self.plan)
        if weights.saved is not None and blueprint.ties:
            untie_saved(blueprint, weights.tensor_names())
        for name, layer in packed_layers(blueprint.model).items():
            if self._from_file and (stored := self._from_file.get(f"{name}.weight")):
                note_origin(layer, stored)  # Before a download it is not current, but placement counts on it.
            elif weights.saved is not None:
                layer.origin = _FORESEEN
        self.cached: CachedModel | None = None
        self.streams_from_cache = False
        if self.quantizes and (pays(config, blueprint) if config.cache is None else config.cache):
            self.cached = CachedModel(blueprint, self.config)

    def _planned(self, config: BaseConfig, pipeline: str) -> BaseConfig:
        blueprint = self.blueprint
        check_config(config, blueprint)
        absent = trimmed(blueprint, pipeline) if config.trim else {}
        if (published := self.weights.published()) is None:
            blueprint.untie_stored(self.weights.tensor_names() if blueprint.ties else ())
            return config.with_plan(plan_online(config, blueprint, absent))
        file = in_model_names(published, blueprint)
        absent = lacking(blueprint, file.tensors, config.file_name() if config.source else file.name) | absent
        blueprint.untie_stored(file.tensors)
        self._from_file = checked(file, blueprint, absent, allow_surplus=False)
        check_settings(published, blueprint)
        formats = {stored.format for stored in self._from_file.values() if stored.packed}
        config = config.for_formats(formats)
        if _asks_for_another_format(config, formats):
            self._from_file = {name: stored.unpacked() for name, stored in self._from_file.items()}
        elif formats or not _quantizes(config, file.name):
            self.quantizes = False
            return config.with_plan(plan_from_file(config, blueprint, absent, self._from_file))
        return config.with_plan(plan_online(config, blueprint, absent))

    @property
    def can_stream_from_cache(self) -> bool:
        return self.quantizes and self.config.cache is not False

    def stream_from_cache(self) -> None:
        """Lets placement count on reading the weights from their entry as they run."""
        self.config.cache = self.streams_from_cache = True
        self.cached = self.cached or CachedModel(self.blueprint, self.config)
        for layer in packed_layers(self.blueprint.model).values():
            layer.origin = _FORESEEN

    def tensors(self) -> dict[str, Stored]:
        """What the model needs of its files, under its dense names. This is when they are downloaded."""
        checkpoint = self.weights.checkpoint
        checkpoint.download()
        return self._from_file or self._own_tensors(self.blueprint.with_own_names(checkpoint))

    def _own_tensors(self, checkpoint: Checkpoint) -> dict[str, Stored]:
        self.blueprint.untie_stored(checkpoint.tensors)
        tensors = checked(checkpoint, self.blueprint, self.plan.absent, allow_surplus=True)
        for name in self.plan.layers:
            stored = tensors.get(f"{name}.weight")
            if stored is not None and stored.format not in ggml.FLOAT_TYPES:
                raise InputError(
                    f"{checkpoint.name} is already quantized: {name} is {stored.format}. "
                    "Name a quantized file with the config's weights=, or start from the unquantized checkpoint."
                )
        return tensors

    def supply(self) -> Supply:
        if (saved := self.weights.saved) is not None and saved.plan is not None:
            self.weights.checkpoint.download()
            return saved_supply(self.blueprint, self.weights.checkpoint, saved.plan)
        model, tensors, source = self.blueprint.model, self.tensors(), self.weights.checkpoint
        for name in packed_layers(model):
            if (stored := tensors.get(f"{name}.weight")) and stored.input_scale:
                tensors = tensors | {f"{name}.{INPUT_SCALE}": stored.input_scale.as_integers()}
        from_source = functools.partial(
            Supply, model, tensors, self.blueprint.ties, complaint_about(source.name, model)
        )
        # A state dict has no files by which to know it again.
        return (self.cached.supply(source, from_source()) if self.cached and source.files else None) or from_source()
