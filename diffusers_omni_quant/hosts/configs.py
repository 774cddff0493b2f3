"""The two configs. Each is a config of both host libraries, so one object serves a transformer and a text encoder."""

from __future__ import annotations

import copy
import json
import os
from collections.abc import Collection, Iterable, Mapping
from enum import StrEnum
from pathlib import PureWindowsPath
from typing import Any, ClassVar, Self

from diffusers.quantizers.quantization_config import QuantizationConfigMixin
from transformers.utils.quantization_config import QuantizationConfigMixin as TransformersConfigMixin

from .. import ggml
from ..backends.backend import Backend
from ..backends.fp8 import FP8Backend
from ..backends.gguf import GGUFBackend
from ..patterns import suggest
from ..plan import Plan

FORMAT_VERSION = 1
QUANT_TYPES = (*ggml.ENCODABLE, *ggml.RECIPES)

Reference = str | os.PathLike[str]


class Method(StrEnum):
    FP8 = "omni_fp8"
    GGUF = "omni_gguf"


def one_of(argument: str, value: Any, options: Collection[str]) -> str:
    """The option that `value` spells, in any letter case."""
    found = next((option for option in options if option.lower() == str(value).lower()), None)
    if found is None or not isinstance(value, str):
        spelt = str(value).upper() if any(map(str.isupper, options)) else str(value).lower()
        raise ValueError(f"Unknown {argument} {value!r}. {suggest(spelt, options)}")
    return found


def _patterns(given: str | Iterable[str] | None) -> list[str]:
    if given is None:
        return []
    patterns = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not all(isinstance(pattern, str) and pattern for pattern in patterns):
        raise ValueError(f"Layer patterns are names such as 'to_out' or 'layers.2', not {given!r}.")
    return patterns


def _reference(argument: str, given: Reference | None) -> str | None:
    if given is not None and not (isinstance(given, str | os.PathLike) and os.fspath(given)):
        raise ValueError(f"{argument} is a path or a Hub reference, not {given!r}.")
    return None if given is None else os.fspath(given)


def _switch(argument: str, given: bool) -> bool:
    if not isinstance(given, bool):
        raise ValueError(f"{argument} is True or False, not {given!r}.")
    return given


class BaseConfig(QuantizationConfigMixin, TransformersConfigMixin):
    references: ClassVar[tuple[str, ...]]
    """The arguments that name files. The first names the weights."""
    suffix: ClassVar[str]

    def __init__(self, method: Method, excluded: str | Iterable[str] | None, fused: bool, trim: bool) -> None:
        self.quant_method = method
        self.modules_to_not_convert = _patterns(excluded)
        self.fused = _switch("fused", fused)
        self.trim = _switch("trim", trim)
        self.plan: dict[str, Any] | None = None  # Set on the copy that a loaded model holds.

    @property
    def source(self) -> str | None:
        """The file to load in place of the component's own checkpoint."""
        return getattr(self, self.references[0])

    @property
    def patterns(self) -> list[str]:
        return [*self.modules_to_not_convert, *self.backend().forced]

    def backend(self) -> Backend:
        raise NotImplementedError

    def with_patterns(self, kept: Collection[str]) -> Self:
        narrowed = copy.deepcopy(self)
        narrowed.modules_to_not_convert = [pattern for pattern in self.modules_to_not_convert if pattern in kept]
        return narrowed

    def with_plan(self, plan: Plan | None) -> Self:
        planned = copy.deepcopy(self)
        planned.plan = None if plan is None else plan.to_dict()
        return planned

    def to_dict(self) -> dict[str, Any]:
        data = {
            **copy.deepcopy(self.__dict__),
            "quant_method": self.quant_method.value,
            "format_version": FORMAT_VERSION,
        }
        # This is saved, and sent to the Hub in the user agent, so only a reference's last part goes in.
        for argument in self.references:
            if data[argument] is not None:
                data[argument] = PureWindowsPath(data[argument].partition("?")[0]).name or "."
        return data

    def to_diff_dict(self) -> dict[str, Any]:
        return self.to_dict()

    @classmethod
    def from_dict(cls, config_dict: Mapping[str, Any], return_unused_kwargs: bool = False, **kwargs: Any) -> Any:
        data = {key: value for key, value in config_dict.items() if key != "quant_method"}
        version, plan = data.pop("format_version", FORMAT_VERSION), data.pop("plan", None)
        if version != FORMAT_VERSION:
            raise ValueError(
                f"This model was saved in format version {version}, and this diffusers_omni_quant reads version "
                f"{FORMAT_VERSION}. Upgrade diffusers_omni_quant."
            )
        config = cls(**data)
        config.plan = plan
        unused = config.update(**kwargs)
        return (config, unused) if return_unused_kwargs else config

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __repr__(self) -> str:
        shown = {key: value for key, value in self.to_dict().items() if key != "plan"}
        return f"{type(self).__name__} {json.dumps(shown, indent=2)}"


class FP8Config(BaseConfig):
    """E4M3 weights with a scale per output row, made while the model loads.

    Args:
        modules_to_not_convert: Layer patterns to leave unquantized, besides the model's sensitive layers.
        activation_scheme: "dynamic" quantizes activations per token where there are FP8 units; "none" never does.
        fp8_model: An FP8 safetensors file to load in place of the component's checkpoint: a path or Hub reference.
        fused: Whether to run fused blocks where the model has them.
        trim: Skip the parts of a text encoder that plain text-to-image never reads.
    """

    references = ("fp8_model",)
    suffix = ".safetensors"

    def __init__(
        self,
        modules_to_not_convert: str | Iterable[str] | None = None,
        activation_scheme: str = "dynamic",
        *,
        fp8_model: Reference | None = None,
        fused: bool = True,
        trim: bool = False,
    ) -> None:
        super().__init__(Method.FP8, modules_to_not_convert, fused, trim)
        self.activation_scheme = one_of("activation_scheme", activation_scheme, ("dynamic", "none"))
        self.fp8_model = _reference("fp8_model", fp8_model)

    def backend(self) -> Backend:
        return FP8Backend(self.activation_scheme == "dynamic")


class GGUFConfig(BaseConfig):
    """Weights in GGML block formats, from a GGUF file or made while the model loads.

    Args:
        gguf_model: The file to load: a path, a folder, `owner/repo/file.gguf`, `owner/repo:Q4_K_M` or a Hub URL.
        mmproj: Qwen2.5-VL's vision file, if it is not the one beside `gguf_model`.
        quant_type: In place of a file, the type or recipe to quantize the component's checkpoint to.
        compute: "exact" multiplies by the decoded weights. "fp8" rounds them and the activations to FP8, for speed.
        modules_to_not_convert: Layer patterns to hold unquantized.
        layer_types: With `quant_type`, another type for some layer patterns. The first match wins.
        fused: Whether to run fused blocks where the model has them.
        trim: Skip the parts of a text encoder that plain text-to-image never reads.
    """

    references = ("gguf_model", "mmproj")
    suffix = ".gguf"

    def __init__(
        self,
        gguf_model: Reference | None = None,
        *,
        mmproj: Reference | None = None,
        quant_type: str | None = None,
        compute: str = "exact",
        modules_to_not_convert: str | Iterable[str] | None = None,
        layer_types: Mapping[str, str] | None = None,
        fused: bool = True,
        trim: bool = False,
    ) -> None:
        super().__init__(Method.GGUF, modules_to_not_convert, fused, trim)
        if (gguf_model is None) == (quant_type is None):
            raise ValueError("GGUFConfig takes either gguf_model, a file to load, or quant_type, to quantize at load.")
        if mmproj is not None and (gguf_model is None or trim):
            raise ValueError("mmproj goes with gguf_model, and not with trim=True, which leaves the vision tower out.")
        if layer_types and (quant_type is None or not isinstance(layer_types, Mapping)):
            raise ValueError("layer_types maps layer patterns to types, and goes with quant_type.")
        self.gguf_model, self.mmproj = _reference("gguf_model", gguf_model), _reference("mmproj", mmproj)
        self.quant_type = None if quant_type is None else one_of("quant_type", quant_type, QUANT_TYPES)
        self.compute = one_of("compute", compute, ("exact", "fp8"))
        types = layer_types or {}
        self.layer_types = {pattern: one_of("type", types[pattern], QUANT_TYPES) for pattern in _patterns(types)}

    def backend(self) -> Backend:
        return GGUFBackend(self.compute == "fp8", self.quant_type, self.layer_types)

    def with_patterns(self, kept: Collection[str]) -> Self:
        narrowed = super().with_patterns(kept)
        narrowed.layer_types = {pattern: kind for pattern, kind in self.layer_types.items() if pattern in kept}
        return narrowed
