"""The configs. Each is one of both diffusers and transformers, so one object serves any component."""

from __future__ import annotations

import copy
import inspect
import json
import os
import re
from collections.abc import Collection, Iterable, Mapping
from enum import StrEnum
from pathlib import PureWindowsPath
from typing import Any, ClassVar, Self

from diffusers.quantizers.quantization_config import QuantizationConfigMixin
from transformers.utils.quantization_config import QuantizationConfigMixin as TransformersConfigMixin

from .. import ggml
from ..common.errors import InputError
from ..formats import FORMATS
from ..products import DENSE, is_int8_fast
from .block_types import block_type
from .patterns import suggest, user_pattern_matches
from .plan import Plan

FORMAT_VERSION = 2
PACKAGE = "diffusers_omni_quant"  # Named in every saved config, for whoever finds a model that does not load.
GGUF_SUFFIX, SAFETENSORS_SUFFIX = ".gguf", ".safetensors"
ATTENTIONS, DENSITY = ("int8", "sparse"), 0.2
QUANT_TYPES = (*ggml.ENCODABLE, *ggml.RECIPES)
FILE_OR_TYPE = "GGUFConfig takes either gguf_model, a file to load, or quant_type, to quantize at load."

Patterns = str | Iterable[str] | None
Reference = str | os.PathLike[str]


class Method(StrEnum):
    FP8 = "omni_fp8"
    INT8 = "omni_int8"
    GGUF = "omni_gguf"


def one_of(argument: str, value: Any, options: Collection[str]) -> str:
    """The option that `value` spells, in any letter case."""
    found = next((option for option in options if option.lower() == str(value).lower()), None)
    if found is None or not isinstance(value, str):
        spelt = str(value).upper() if any(map(str.isupper, options)) else str(value).lower()
        raise InputError(f"Unknown {argument} {value!r}. {suggest(spelt, options)}")
    return found


def _patterns(given: Patterns) -> list[str]:
    if given is None:
        return []
    patterns = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not all(isinstance(pattern, str) and pattern for pattern in patterns):
        raise InputError(f"Layer patterns are names such as 'to_out' or 'layers.2', not {given!r}.")
    return patterns


def _reference(argument: str, given: Reference | None) -> str | None:
    if given is not None and not (isinstance(given, str | os.PathLike) and os.fspath(given)):
        raise InputError(f"{argument} is a path or a Hub reference, not {given!r}.")
    return None if given is None else os.fspath(given)


def _without_query(reference: str) -> str:
    """Only a URL has one. In a path, a question mark is a letter like any other."""
    is_url = re.match(r"\s*(\w+://|(www\.)?(huggingface|hf)\.co/)", reference, re.IGNORECASE)
    return reference.partition("?")[0] if is_url else reference


def last_part(reference: str) -> str:
    return PureWindowsPath(_without_query(reference)).name or "."


def suffix_of(reference: str) -> str | None:
    """The kind of file that a reference shows that it names: by its end, or by a GGUF type after a colon."""
    name = _without_query(reference).lower()
    if re.search(r"\.gguf$|:(ud-)?[it]?q\d\w*$", name):
        return GGUF_SUFFIX
    return SAFETENSORS_SUFFIX if name.endswith((SAFETENSORS_SUFFIX, ".sft")) else None


def _switch(argument: str, given: bool) -> bool:
    if not isinstance(given, bool):
        raise InputError(f"{argument} is True or False, not {given!r}.")
    return given


def _density(given: Any, attention: str | None) -> float:
    if isinstance(given, bool) or not isinstance(given, int | float) or not 0 < given <= 1:
        raise InputError(f"attention_density is a share, above 0 and at most 1, not {given!r}.")
    if given != DENSITY and attention != "sparse":
        raise InputError('attention_density goes with attention="sparse".')
    return float(given)


class BaseConfig(QuantizationConfigMixin, TransformersConfigMixin):
    references: ClassVar[tuple[str, ...]] = ("weights",)
    """The arguments that name files."""
    packs_modulation: ClassVar[bool] = False

    def __init__(
        self,
        method: Method,
        weights: Reference | None,
        excluded: Patterns,
        converted: Patterns,
        fused: bool,
        trim: bool,
        attention: str | None,
        attention_density: float,
        cache: bool | None,
    ) -> None:
        self.quant_method, self.weights = method, _reference("weights", weights)
        self.modules_to_not_convert, self.modules_to_convert = _patterns(excluded), _patterns(converted)
        self.fused = _switch("fused", fused)
        self.trim = _switch("trim", trim)
        self.cache = None if cache is None else _switch("cache", cache)
        self.attention = None if attention is None else one_of("attention", attention, ATTENTIONS)
        self.attention_density = _density(attention_density, self.attention)
        if attention is not None and not fused:
            raise InputError("8-bit attention runs in fused blocks, so it does not go with fused=False.")
        self.plan: Plan | None = None  # Set on the copy that a loaded model holds.

    @property
    def source(self) -> str | None:
        """The file to load in place of the component's own checkpoint."""
        return self.weights

    @property
    def suffix(self) -> str:
        """The kind of file that `source` names. Where the reference does not show it, the config's own kind."""
        own = GGUF_SUFFIX if self.quant_method == Method.GGUF else SAFETENSORS_SUFFIX
        return own if self.weights is None else suffix_of(self.weights) or own

    def for_formats(self, formats: Collection[str]) -> BaseConfig:
        """The config to use, given the packed formats of its file."""
        return self

    def product_for(self, format: str, shape: tuple[int, ...]) -> str:
        """The product of a packed layer that need not be weight-only."""
        raise NotImplementedError

    def format_for(self, name: str, published_name: str, columns: int) -> tuple[str | None, str]:
        """The format of a dense layer that is to be quantized, given its name here and in files, with a note."""
        raise NotImplementedError

    @property
    def typed_patterns(self) -> list[str]:
        """Patterns of layers that are given a type, which quantizes them like any other even if they are sensitive."""
        return []

    @property
    def patterns(self) -> list[str]:
        return [*self.modules_to_not_convert, *self.modules_to_convert, *self.typed_patterns]

    def with_patterns(self, kept: Collection[str]) -> Self:
        narrowed = copy.copy(self)
        narrowed.modules_to_not_convert = [pattern for pattern in self.modules_to_not_convert if pattern in kept]
        narrowed.modules_to_convert = [pattern for pattern in self.modules_to_convert if pattern in kept]
        return narrowed

    def with_plan(self, plan: Plan) -> Self:
        planned = copy.deepcopy(self)
        planned.plan = plan
        return planned

    def to_dict(self) -> dict[str, Any]:
        # `cache` concerns a load, and not the weights that are saved.
        data = copy.deepcopy({key: value for key, value in vars(self).items() if key not in ("plan", "cache")})
        data["plan"] = None if self.plan is None else self.plan.to_dict()
        # This is saved, and sent to the Hub in the user agent, so only a reference's last part goes in.
        for argument in self.references:
            if data.get(argument) is not None:
                data[argument] = last_part(data[argument])
        return data | {"quant_method": self.quant_method.value, "format_version": FORMAT_VERSION, "requires": PACKAGE}

    def to_diff_dict(self) -> dict[str, Any]:
        return self.to_dict()

    @classmethod
    def arguments(cls) -> list[str]:
        return list(inspect.signature(cls).parameters)

    @classmethod
    def from_dict(cls, config_dict: Mapping[str, Any], return_unused_kwargs: bool = False, **kwargs: Any) -> Any:
        data = {key: value for key, value in config_dict.items() if key not in ("quant_method", "requires")}
        version, plan = data.pop("format_version", 1), data.pop("plan", None)
        if version not in range(1, FORMAT_VERSION + 1):
            raise InputError(
                f"This model was saved in format version {version!r}, and this diffusers_omni_quant reads versions up "
                f"to {FORMAT_VERSION}. Upgrade diffusers_omni_quant."
            )
        if (file := data.pop("fp8_model", None)) is not None:  # Saved configs may hold `weights` under this key.
            data["weights"] = file
        if unknown := data.keys() - cls.arguments():
            raise InputError(
                f"This model's quantization_config has the unknown key {min(unknown)!r}. "
                "Restore config.json as it was saved, or upgrade diffusers_omni_quant if a newer release saved it."
            )
        config = cls(**data)
        config.plan = None if plan is None else Plan.from_dict(plan, version)
        unused = config.update(**kwargs)
        return (config, unused) if return_unused_kwargs else config

    def file_name(self) -> str:
        return last_part(self.source or "")

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __repr__(self) -> str:
        shown = {key: value for key, value in self.to_dict().items() if key != "plan"}
        return f"{type(self).__name__} {json.dumps(shown, indent=2)}"


class _EightBitConfig(BaseConfig):
    format: ClassVar[str]
    activation_scheme: str

    def product_for(self, format: str, shape: tuple[int, ...]) -> str:
        return self.format.lower() if self.activation_scheme == "dynamic" else DENSE

    def format_for(self, name: str, published_name: str, columns: int) -> tuple[str | None, str]:
        return self.format, ""


class FP8Config(_EightBitConfig):
    """E4M3 weights with a scale per output row, made while the model loads.

    Args:
        modules_to_not_convert: Layer patterns to leave unquantized, besides the model's sensitive layers.
        activation_scheme: "dynamic" quantizes activations per token where there are FP8 units; "none" never does.
        weights: A file to load in place of the component's checkpoint: a path or Hub reference. The layers that it
            packs stay as they are stored. If it packs none, it is quantized as it loads.
        modules_to_convert: Patterns of sensitive layers and token tables to pack too. They stay weight-only.
        fused: Whether to run fused blocks where the model has them.
        trim: Skip the parts of a text encoder that plain text-to-image never reads.
        attention: "int8" runs long attention in 8 bits, in fused blocks. "sparse" also skips most of it.
        attention_density: The share of a video's keys that sparse attention computes exactly.
        cache: Whether to keep what is quantized at load for the next start. By default, where that pays.
    """

    format = "FP8"

    def __init__(
        self,
        modules_to_not_convert: Patterns = None,
        activation_scheme: str = "dynamic",
        *,
        weights: Reference | None = None,
        modules_to_convert: Patterns = None,
        fused: bool = True,
        trim: bool = False,
        attention: str | None = None,
        attention_density: float = DENSITY,
        cache: bool | None = None,
    ) -> None:
        super().__init__(
            Method.FP8,
            weights,
            modules_to_not_convert,
            modules_to_convert,
            fused,
            trim,
            attention,
            attention_density,
            cache,
        )
        self.activation_scheme = one_of("activation_scheme", activation_scheme, ("dynamic", "none"))


class INT8Config(_EightBitConfig):
    """Rotated INT8 weights with a scale per output row, made while the model loads.

    The modulation layers of the repeated blocks are packed too, and stay weight-only. The arguments are `FP8Config`'s.
    """

    format = "INT8"
    packs_modulation = True

    def __init__(
        self,
        modules_to_not_convert: Patterns = None,
        activation_scheme: str = "dynamic",
        *,
        weights: Reference | None = None,
        modules_to_convert: Patterns = None,
        fused: bool = True,
        trim: bool = False,
        attention: str | None = None,
        attention_density: float = DENSITY,
        cache: bool | None = None,
    ) -> None:
        super().__init__(
            Method.INT8,
            weights,
            modules_to_not_convert,
            modules_to_convert,
            fused,
            trim,
            attention,
            attention_density,
            cache,
        )
        self.activation_scheme = one_of("activation_scheme", activation_scheme, ("dynamic", "none"))


class FileConfig(INT8Config):
    """Stands for a bare reference to a safetensors file, until the file's header is read."""

    def for_formats(self, formats: Collection[str]) -> BaseConfig:
        return (FP8Config if set(formats) == {"FP8"} else INT8Config)(weights=self.weights)


class AsStoredConfig(FileConfig):
    """Stands for a file of which nothing more is to be quantized."""

    def for_formats(self, formats: Collection[str]) -> BaseConfig:
        return super().for_formats(formats) if formats else self


class AutoConfig(INT8Config):
    """Stands for "auto" until a pipeline's load, which knows the sizes, puts a real config in its place."""

    def __init__(
        self,
        modules_to_not_convert: Patterns = None,
        *,
        modules_to_convert: Patterns = None,
        fused: bool = True,
        trim: bool = False,
        attention: str | None = None,
        attention_density: float = DENSITY,
        cache: bool | None = None,
    ) -> None:
        super().__init__(
            modules_to_not_convert,
            modules_to_convert=modules_to_convert,
            fused=fused,
            trim=trim,
            attention=attention,
            attention_density=attention_density,
            cache=cache,
        )


class GGUFConfig(BaseConfig):
    """Weights in GGML block formats, from a GGUF file or made while the model loads.

    Args:
        gguf_model: The file to load: a path, a folder, `owner/repo/file.gguf`, `owner/repo:Q4_K_M` or a Hub URL.
        weights: The same for any single file. With `quant_type`, one that packs no layer is quantized as it loads.
        mmproj: Qwen2.5-VL's vision file, if it is not the one beside `gguf_model`.
        quant_type: In place of a file, the type or recipe to quantize the component's checkpoint to.
        compute: "exact" multiplies by the decoded weights. "int8" and "fp8" round them and the activations.
            "auto" is "int8" for types under 8 bits where the GPU has that product, and otherwise "exact".
        modules_to_not_convert: Layer patterns to hold unquantized.
        modules_to_convert: Patterns of sensitive layers and token tables to pack too: with a file, to Q8_0.
        layer_types: With `quant_type`, another type for some layer patterns. The first match wins.
        fused: Whether to run fused blocks where the model has them.
        trim: Skip the parts of a text encoder that plain text-to-image never reads.
        attention: "int8" runs long attention in 8 bits, in fused blocks. "sparse" also skips most of it.
        attention_density: The share of a video's keys that sparse attention computes exactly.
        cache: Whether to keep what is quantized at load for the next start. By default, where that pays.
    """

    references = ("gguf_model", "weights", "mmproj")

    def __init__(
        self,
        gguf_model: Reference | None = None,
        *,
        weights: Reference | None = None,
        mmproj: Reference | None = None,
        quant_type: str | None = None,
        compute: str = "auto",
        modules_to_not_convert: Patterns = None,
        modules_to_convert: Patterns = None,
        layer_types: Mapping[str, str] | None = None,
        fused: bool = True,
        trim: bool = False,
        attention: str | None = None,
        attention_density: float = DENSITY,
        cache: bool | None = None,
    ) -> None:
        super().__init__(
            Method.GGUF,
            weights,
            modules_to_not_convert,
            modules_to_convert,
            fused,
            trim,
            attention,
            attention_density,
            cache,
        )
        if weights is None and gguf_model is not None and quant_type is not None:
            raise InputError(FILE_OR_TYPE)
        if weights is not None and gguf_model is not None:
            raise InputError("weights and gguf_model both name a file. Give one of them.")
        if mmproj is not None and ((gguf_model or weights) is None or trim):
            raise InputError("mmproj goes with gguf_model, and not with trim=True, which leaves the vision tower out.")
        if layer_types and (quant_type is None or not isinstance(layer_types, Mapping)):
            raise InputError("layer_types maps layer patterns to types, and goes with quant_type.")
        self.gguf_model, self.mmproj = _reference("gguf_model", gguf_model), _reference("mmproj", mmproj)
        self.quant_type = None if quant_type is None else one_of("quant_type", quant_type, QUANT_TYPES)
        self.compute = one_of("compute", compute, ("auto", "exact", "fp8", "int8"))
        types = layer_types or {}
        self.layer_types = {pattern: one_of("type", types[pattern], QUANT_TYPES) for pattern in _patterns(types)}

    @property
    def source(self) -> str | None:
        return self.weights or self.gguf_model

    def product_for(self, format: str, shape: tuple[int, ...]) -> str:
        if self.compute != "auto":
            return DENSE if self.compute == "exact" else self.compute
        # Rounding to 8 bits adds little to the error of a narrower type, and would double that of Q8_0.
        rows, columns = shape
        is_narrow = FORMATS[format].row_bytes(columns) < columns
        return "int8" if is_narrow and is_int8_fast((rows, columns)) else DENSE

    def format_for(self, name: str, published_name: str, columns: int) -> tuple[str | None, str]:
        named = (kind for pattern, kind in self.layer_types.items() if user_pattern_matches(pattern, name))
        return block_type(next(named, self.quant_type or "Q8_0"), published_name, columns)

    @property
    def typed_patterns(self) -> list[str]:
        return list(self.layer_types)

    def with_patterns(self, kept: Collection[str]) -> Self:
        narrowed = super().with_patterns(kept)
        narrowed.layer_types = {pattern: kind for pattern, kind in self.layer_types.items() if pattern in kept}
        return narrowed


CONFIGS: dict[str, type[BaseConfig]] = {
    Method.FP8.value: FP8Config,
    Method.INT8.value: INT8Config,
    Method.GGUF.value: GGUFConfig,
}
