"""Reads the quantization settings that users of vLLM-Omni and SGLang type."""

from __future__ import annotations

import difflib
import inspect
import os
from collections.abc import Mapping
from typing import Any, TypeAlias

from diffusers import PipelineQuantizationConfig

from ..common.errors import InputError
from ..common.strict_json import BYTE_ORDER_MARK, COMMENT_MARKS, parse_json
from .configs import (
    CONFIGS,
    QUANT_TYPES,
    SAFETENSORS_SUFFIX,
    AsStoredConfig,
    AutoConfig,
    BaseConfig,
    FileConfig,
    GGUFConfig,
    one_of,
    suffix_of,
)
from .patterns import suggest

_METHODS = {method.removeprefix("omni_"): kind for method, kind in CONFIGS.items()} | {"auto": AutoConfig}
_METHOD_KEYS = ("method", "quant_method")
_ALIASES = {"ignored_layers": "modules_to_not_convert"}

Spec: TypeAlias = str | Mapping[str, Any] | PipelineQuantizationConfig


class PipelineSpec(PipelineQuantizationConfig):
    """Adds what the base class cannot say: a config for all transformers and text encoders, and None for one."""

    def __init__(self, components: Mapping[str, BaseConfig | None], default: BaseConfig | None) -> None:
        self.default = default
        self.left_alone = [name for name, config in components.items() if config is None]
        super().__init__(quant_mapping={name: config for name, config in components.items() if config is not None})

    def _validate_init_args(self) -> None:
        if self.default is None and not self.quant_mapping:
            raise InputError('These settings quantize nothing. Name a method, as in {"transformer": "fp8"}.')

    def __repr__(self) -> str:
        return f"pipeline_config({ ({'default': self.default} | self.quant_mapping | dict.fromkeys(self.left_alone)) })"


def pipeline_config(spec: str | Mapping[str, Any] | BaseConfig) -> PipelineQuantizationConfig | None:
    """A `PipelineQuantizationConfig` from a method, a dict or JSON text, in any letter case.

    `"int8"`, `"fp8"`, `"Q4_K_M"` and `{"method": "fp8", ...}` apply to every denoiser and text encoder, and a method
    that names a file, or a bare reference to one, to the transformer.
    `{"text_encoder": "fp8", "transformer": None}` sets components one by one,
    and its key `"default"` covers the other transformers and text encoders. `"none"` gives None.
    """
    if _is_by_component(parsed := _parsed(spec)):
        entries = _lower_keys(parsed)
        if misspelt := difflib.get_close_matches("method", entries, cutoff=0.8):
            raise InputError(f"Unknown setting {misspelt[0]!r}. Did you mean 'method'?")
        if stray := [
            key for key in entries if key in _ALIASES or any(key in kind.arguments() for kind in _METHODS.values())
        ]:
            raise InputError(f'The setting {stray[0]!r} needs a "method" beside it: "int8", "fp8" or "gguf".')
        # Another library's config is diffusers' business, once it is given for a component by name.
        components = {
            name: value if name != "default" and hasattr(value, "quant_method") else component_config(value)
            for name, value in entries.items()
        }
    elif (config := component_config(parsed)) is None:
        return None
    else:
        components = {"default": config}
    default = components.pop("default", None)
    if default is not None and default.source is not None:
        if "transformer" in components:
            raise InputError("A default that names a file stands for the transformer, which is also set by name.")
        components["transformer"], default = default, None
    return PipelineSpec(components, default)


def is_json(text: str) -> bool:
    """Whether it is meant as JSON, and not as a method or a file."""
    start = text.removeprefix(BYTE_ORDER_MARK).lstrip()
    if start.startswith(COMMENT_MARKS):  # A network path starts with two slashes too.
        return "{" in start and not suffix_of(start)
    return start.startswith(("{", "[", '"')) and not suffix_of(start)


def is_ours(settings: Any) -> bool:
    if not isinstance(settings, PipelineQuantizationConfig):
        return False
    named = (settings.quant_mapping or {}).values()
    return (
        isinstance(settings, PipelineSpec)
        or settings.quant_backend in CONFIGS
        or any(isinstance(c, BaseConfig) for c in named)
    )


def as_config(spec: Spec | None) -> PipelineQuantizationConfig | None:
    return spec if spec is None or isinstance(spec, PipelineQuantizationConfig) else pipeline_config(spec)


def _lower_keys(given: Mapping[str, Any]) -> dict[str, Any]:
    lowered = {str(key).lower(): value for key, value in given.items()}
    if len(lowered) != len(given):
        raise InputError(f"A key is given twice among {', '.join(map(repr, given))}.")
    return lowered


def for_file(reference: Any, kind: type[FileConfig]) -> BaseConfig:
    """A GGUF file is always held as it is stored."""
    config = kind(weights=reference)
    return config if suffix_of(config.weights or "") == SAFETENSORS_SUFFIX else GGUFConfig(reference)


def with_files(spec: str | Mapping[str, Any] | None, files: Mapping[str, str]) -> dict[str, Any]:
    """As plain data, the spec in which those components come from those files."""
    parsed = _parsed(spec)
    entries = _lower_keys(parsed) if _is_by_component(parsed) else {} if spec is None else {"default": parsed}
    for name, reference in files.items():
        is_covered = "transformer" in name or name.startswith(("unet", "text_encoder"))
        given = entries.get(name, entries.get("default") if is_covered else None)
        if (config := component_config(given)) is not None and config.source is not None:
            raise InputError(f"{name} is given two files: {reference}, and {config.source} in the settings.")
        settings = dict(given) if isinstance(given, Mapping) else {"method": given or "none"}
        entries[name] = reference if isinstance(config, AutoConfig) else settings | {"weights": reference}
    return entries


def with_attention(spec: str | Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    """As plain data, the spec in which each denoiser that is quantized has those settings of attention."""
    entries, has_denoiser = with_files(spec, {}), False
    for name, given in entries.items():
        if (config := component_config(given)) is None or not (name in ("default", "unet") or "transformer" in name):
            continue
        if isinstance(config, FileConfig):
            raise InputError("--attention needs a method beside a file: --quantization int8 --file transformer=REF.")
        is_reference = not isinstance(given, Mapping) and config.source is not None
        own = _lower_keys(given) if isinstance(given, Mapping) else {"method": "gguf" if is_reference else given}
        entries[name] = own | ({"gguf_model": given} if is_reference else {}) | dict(settings)
        if entries[name].get("attention") == "int8" and "attention_density" not in settings:
            entries[name].pop("attention_density", None)
        has_denoiser = True
    if not has_denoiser:
        raise InputError("--attention needs a quantized transformer or UNet, and the settings name none.")
    return entries


def with_choices(spec: str | Mapping[str, Any] | None, choices: Mapping[str, BaseConfig]) -> dict[str, Any]:
    """As plain data, the spec in which those configs stand in place of "auto"."""
    entries = with_files(spec, {})
    kept = {name: given for name, given in entries.items() if not isinstance(component_config(given), AutoConfig)}
    return kept | {name: _as_data(config) for name, config in choices.items()}


def _as_data(config: BaseConfig) -> str | dict[str, Any]:
    defaults = {name: each.default for name, each in inspect.signature(type(config)).parameters.items()}
    given = {name: value for name in defaults if (value := getattr(config, name)) not in (defaults[name], [], {})}
    method = config.quant_method.value.removeprefix("omni_")
    return {"method": method, **given} if given else method


def _parsed(spec: Any) -> Any:
    return parse_json(spec, "the quantization settings") if isinstance(spec, str) and is_json(spec) else spec


def _is_by_component(parsed: Any) -> bool:
    return isinstance(parsed, Mapping) and not any(str(key).lower() in _METHOD_KEYS for key in parsed)


def component_config(given: Any) -> BaseConfig | None:
    if given is None or isinstance(given, BaseConfig):
        return given
    if isinstance(given, os.PathLike) or (isinstance(given, str) and (suffix_of(given) or "/" in given)):
        return for_file(given, FileConfig)
    if not isinstance(given, str | Mapping):
        raise InputError(f"Expected a quantization method such as 'fp8', a dict or None, not {given!r}.")
    settings = {"method": given} if isinstance(given, str) else _lower_keys(given)
    named = [settings.pop(key) for key in _METHOD_KEYS if key in settings]
    if len(named) != 1:
        raise InputError(f'{given!r} needs one "method": "int8", "fp8" or "gguf".')

    spelt = "none" if named[0] is None else str(named[0]).strip().lower().removeprefix("omni_")
    method = one_of("quantization method", spelt, [*_METHODS, "none", *map(str.lower, QUANT_TYPES)])
    if method == "none":
        if settings.keys() - {"weights"}:
            raise InputError(f"{given!r} has settings but no method to apply them to.")
        return None if settings.get("weights") is None else for_file(settings["weights"], AsStoredConfig)
    arguments: dict[str, Any] = {} if method in _METHODS else {"quant_type": method}
    kind = _METHODS.get(method, GGUFConfig)
    for key, value in settings.items():
        argument = _ALIASES.get(key, key)
        if argument not in kind.arguments():
            raise InputError(f"Unknown setting {key!r} for {method}. {suggest(key, [*kind.arguments(), *_ALIASES])}")
        if argument in arguments:
            raise InputError(f"{argument} is given twice in {given!r}.")
        arguments[argument] = value
    return kind(**arguments)
