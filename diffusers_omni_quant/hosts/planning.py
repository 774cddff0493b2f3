"""From a config and a model without weights to a plan and the tensors that fill it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from .. import ggml, sources
from ..absences import lacking, trimmed
from ..blueprint import Blueprint
from ..checkpoints.files import gguf_tensors, read_safetensors
from ..checkpoints.matching import checked, renamed
from ..checkpoints.scaled_fp8 import fp8_tensors
from ..checkpoints.stored import Checkpoint, Stored
from ..families import Family
from ..patterns import abridged
from ..plan import Plan, check_patterns, patternable_layers, plan_from_file, plan_online
from .configs import BaseConfig, GGUFConfig

_HUB_OPTIONS = ("token", "cache_dir", "local_files_only", "force_download")


def hub_arguments(kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of a `from_pretrained` call that say where the base repository's files are."""
    given = {key: kwargs.get(key) for key in (*_HUB_OPTIONS, "proxies", "revision", "subfolder")}
    # `token=False` means that the stored token is not to be sent.
    return {key: value for key, value in given.items() if value or (key == "token" and value is False)}


def hub_options(kwargs: Mapping[str, Any]) -> sources.HubOptions:
    return sources.HubOptions(**{key: kwargs[key] for key in _HUB_OPTIONS if kwargs.get(key) is not None})


def open_source(config: BaseConfig, family: Family, kwargs: Mapping[str, Any]) -> Checkpoint | None:
    """The file that `config` names, downloaded if need be. The base repository's revision does not apply to it."""
    if config.source is None:
        return None
    options = hub_options(kwargs)
    if not isinstance(config, GGUFConfig):
        path = sources.resolve(config.source, config.suffix, options)
        return Checkpoint(str(path), fp8_tensors(*read_safetensors(path), str(path)))

    if config.mmproj is not None and not family.has_mmproj:
        raise ValueError(f"mmproj names {config.mmproj}, but a {family.name} model takes no mmproj file.")
    path = sources.resolve(config.source, config.suffix, options)
    checkpoint = Checkpoint(str(path), gguf_tensors(ggml.read_header(path)))
    projector = None
    if config.mmproj is not None:
        projector = sources.resolve(config.mmproj, config.suffix, options, mmproj=True)
    elif family.has_mmproj and not config.trim:
        projector = sources.find_mmproj(config.source, options)
    if projector is not None:
        vision = gguf_tensors(ggml.read_header(projector))
        if vision.keys() & checkpoint.tensors.keys():
            raise ValueError(f"{projector} holds a language model, not a vision tower. Name the mmproj file.")
        checkpoint = Checkpoint(f"{path} with {projector.name}", checkpoint.tensors | vision)
    return checkpoint


def refuse_if_quantized(existing: Any, location: Any) -> None:
    if existing:
        method = existing.get("quant_method") if isinstance(existing, Mapping) else existing.quant_method
        raise ValueError(
            f"{location} is already quantized ({method}), and is not quantized twice. "
            "Load it with no quantization config, or start from the unquantized checkpoint."
        )


def make_plan(
    config: BaseConfig, blueprint: Blueprint, checkpoint: Checkpoint | None, pipeline: str = ""
) -> tuple[Plan, dict[str, Stored]]:
    """Without a checkpoint, quantization at load can still be planned, and there are no tensors."""
    backend, model_name = config.backend(), type(blueprint.model).__name__
    check_patterns(config.patterns, patternable_layers(blueprint), model_name)
    check_patterns(backend.forced, blueprint.linears, f"{model_name} that is linear, and so can be quantized at load")
    absent = trimmed(blueprint, pipeline) if config.trim else {}

    if config.source is not None:
        assert checkpoint is not None
        checkpoint = renamed(checkpoint, blueprint)
        absent = lacking(blueprint, checkpoint.tensors, config.to_dict()[config.references[0]]) | absent
        blueprint.untie_stored(checkpoint.tensors)
        tensors = checked(checkpoint, blueprint, absent, allow_surplus=False)
        # A GGUF file may be all BF16 and still be what the user wants.
        if not isinstance(config, GGUFConfig) and not any(stored.packed for stored in tensors.values()):
            raise ValueError(f"{checkpoint.name} holds no FP8 weights. To quantize at load, leave out fp8_model.")
        return plan_from_file(blueprint, absent, config.modules_to_not_convert, tensors, backend.fp8_matmul), tensors

    plan = plan_online(blueprint, absent, config.modules_to_not_convert, backend.forced, backend.choose)
    if not any(layer.format for layer in plan.layers.values()):
        reasons = abridged({layer.note for layer in plan.layers.values()}) or "it has no linear layers"
        raise ValueError(f"This config quantizes no layer of {model_name}: {reasons}.")
    if checkpoint is None:
        return plan, {}
    blueprint.untie_stored(checkpoint.tensors)
    tensors = checked(checkpoint, blueprint, absent, allow_surplus=True)
    for name in plan.layers:
        stored = tensors.get(f"{name}.weight")
        if stored is not None and stored.format not in ggml.FLOAT_TYPES:
            raise ValueError(
                f"{checkpoint.name} is already quantized: {name} is {stored.format}. "
                "Name an FP8 file with FP8Config(fp8_model=...), or start from the unquantized checkpoint."
            )
    return plan, tensors
