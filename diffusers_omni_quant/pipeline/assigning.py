"""Works out which config, and which of its layer patterns, applies to which component of a pipeline."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from ..common.errors import InputError
from ..placement import is_denoiser
from ..planning.blueprint import Blueprint
from ..planning.configs import AsStoredConfig, BaseConfig, FileConfig
from ..planning.patterns import split_component, suggest, user_pattern_matches
from ..planning.planner import check_patterns
from ..planning.spec import component_config


def is_default(name: str, model_class: type) -> bool:
    """Denoisers and models that read text. A custom class is known only by its component's name."""
    reads_text = getattr(model_class, "main_input_name", None) == "input_ids" or name.startswith("text_encoder")
    return reads_text or is_denoiser(name, model_class)


def is_vae(model_class: type) -> bool:
    return callable(getattr(model_class, "decode", None))


def named_and_default(settings: Any) -> tuple[dict[str, Any], BaseConfig | None]:
    """A component that is to be left alone is named with None."""
    if not settings.quant_backend:
        named = dict.fromkeys(getattr(settings, "left_alone", ())) | dict(settings.quant_mapping or {})
        return named, getattr(settings, "default", None)
    config = component_config({"method": settings.quant_backend, **settings.quant_kwargs})
    assert config is not None
    components = settings.components_to_quantize or (["transformer"] if config.source else [])
    return dict.fromkeys(components, config), None if components else config


def assign(settings: Any, classes: Mapping[str, type], passed: Collection[str] = ()) -> dict[str, BaseConfig]:
    """Our config for each component that gets one. `passed` are the components that the user gave ready-made."""
    named, default = named_and_default(settings)
    if not classes:
        raise InputError("The pipeline holds no model. Call load_components() on a modular one first.")
    for name, config in named.items():
        if name not in classes:
            raise InputError(f"The pipeline has no model named {name!r}. {suggest(name, classes)}")
        if name in passed and config is not None:
            raise InputError(
                f"{name} is both passed in ready-made and given a quantization config. Drop one of the two."
            )
    assigned = {name: config for name, config in named.items() if isinstance(config, BaseConfig)}
    for name, config in assigned.items():
        if type(config) is FileConfig and is_vae(classes[name]):  # It is quantized only by a method's name.
            assigned[name] = AsStoredConfig(weights=config.weights)
    if default is not None:
        assigned |= {n: default for n, kind in classes.items() if is_default(n, kind) and n not in (*named, *passed)}
    if not assigned and not any(config is not None for config in named.values()):
        raise InputError(f"The quantization config applies to no component. Name one of {', '.join(classes)}.")
    return assigned


def share_out_patterns(configs: Mapping[str, BaseConfig], blueprints: Mapping[str, Blueprint]) -> dict[str, BaseConfig]:
    """Give each component those patterns of a shared config that are meant for it."""
    narrowed = {}
    for name, config in configs.items():
        own = [
            pattern
            for pattern in config.patterns
            if split_component(pattern)[0] in (None, name)
            and any(user_pattern_matches(pattern, layer) for layer in blueprints[name].layers)
        ]
        narrowed[name] = config.with_patterns(own)

    for config in configs.values():
        sharers = [name for name in configs if configs[name] is config]
        for pattern in config.patterns:
            if not any(pattern in narrowed[name].patterns for name in sharers):
                meant = [name for name in sharers if split_component(pattern)[0] in (None, name)]
                if not meant:
                    raise InputError(f"The pattern {pattern!r} names a component that its config does not apply to.")
                layers = [layer for name in meant for layer in blueprints[name].layers]
                check_patterns([pattern], layers, " or ".join(meant))
    return narrowed
