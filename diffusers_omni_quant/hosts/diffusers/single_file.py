"""`from_single_file` with one of our configs is `from_pretrained` with that file as the config's `weights`."""

from __future__ import annotations

import copy
import inspect
import os
from typing import Any

import torch

from ...common.errors import InputError
from ...common.private import private
from ...loading.opening import hub_options, open_file
from ...planning.configs import BaseConfig
from ...weights import sources
from ...weights.checkpoints.converters import COMFY_PREFIX
from ...weights.checkpoints.identifying import likely_bases
from ...weights.checkpoints.stored import Checkpoint
from .models import single_file_entry


def load_model(model_class: Any, file: Any, config: BaseConfig, /, **kwargs: Any) -> Any:
    if not isinstance(file, str | os.PathLike) or kwargs.pop("original_config", None) or kwargs.pop("revision", None):
        raise InputError(
            f"With {type(config).__name__}, from_single_file takes a path or a URL, which may hold a revision, and a "
            "diffusers `config`. For a state dict or an original_config, load without it and call quantize()."
        )
    _refuse_converter_options(model_class, config, kwargs)
    if config.source is None:
        config = copy.copy(config)
        config.weights = os.fspath(file)
    elif config.source != os.fspath(file):
        raise InputError(f"from_single_file names {file}, and its config names {config.source}. Name one file.")
    if (base := kwargs.pop("config", None)) is None:
        base, kwargs["subfolder"] = _inferred_base(model_class, config, kwargs)
    if (device := kwargs.pop("device", None)) is not None:
        kwargs.setdefault("device_map", {"": device})
    kwargs["revision"] = kwargs.pop("config_revision", None)
    return model_class.from_pretrained(base, quantization_config=config, **kwargs)


def _refuse_converter_options(model_class: type, config: BaseConfig, kwargs: dict[str, Any]) -> None:
    """One such as `qkv_layout` changes what the file's rows mean, and `from_pretrained` would ignore it."""
    converter = single_file_entry(model_class).get("checkpoint_mapping_fn")
    for name, option in inspect.signature(converter).parameters.items() if converter else ():
        if option.default is not option.empty and (value := kwargs.pop(name, option.default)) != option.default:
            raise InputError(
                f"With {type(config).__name__}, from_single_file does not take {name}={value!r}. "
                "Load the file without the config, and call quantize()."
            )


def _known_to_diffusers(file: Checkpoint) -> tuple[str, dict[str, str]] | None:
    """The kind of model that diffusers takes the file for, and where it keeps that model's config."""
    names = ("infer_diffusers_model_type", "DIFFUSERS_DEFAULT_PIPELINE_PATHS")
    infer, paths = (private("diffusers.loaders.single_file_utils", name, "finding a file's config") for name in names)
    if infer is None or paths is None:
        return None
    shapes = {name: torch.empty(stored.shape, device="meta") for name, stored in file.tensors.items()}
    try:
        kind = infer(shapes | {COMFY_PREFIX + name: tensor for name, tensor in shapes.items()})
    except (KeyError, IndexError, ValueError):  # It takes one tensor as proof of the others.
        return None
    # It answers "v1" for whatever it does not know.
    return None if kind == "v1" and "input_blocks.0.0.weight" not in shapes else (kind, paths[kind])


def model_name(file: Checkpoint) -> str | None:
    """What `open_file` found: our name for its family, or else diffusers' name."""
    return file.family.name if file.family else (known := _known_to_diffusers(file)) and known[0]


def base_repositories(file: Checkpoint) -> list[str]:
    """Those that the diffusion model which `open_file` found may belong to. One if its header decides that."""
    if file.family is not None:
        return likely_bases(file.family, file.tensors)
    return [known[1]["pretrained_model_name_or_path"]] if (known := _known_to_diffusers(file)) else []


def _inferred_base(model_class: type, config: BaseConfig, kwargs: dict[str, Any]) -> tuple[str, str | None]:
    """The repository that diffusers would take the model's config from, unless the file's family rules that out."""
    assert config.source is not None
    file = open_file(sources.locate(config.source, config.suffix, hub_options(kwargs)), config.suffix)
    found = known[1] if (known := _known_to_diffusers(file)) else {}
    base, bases = found.get("pretrained_model_name_or_path"), base_repositories(file)
    base = bases[0] if bases and base not in bases else base
    if base is None:
        raise InputError(
            f"{file.name} is of no known model. Give from_single_file its repository or folder as `config`."
        )
    subfolder = single_file_entry(model_class).get("default_subfolder") or kwargs.get("subfolder")
    return base, subfolder or found.get("subfolder")


def pipeline_refusal(pipeline_class: type, file: Any) -> InputError:
    return InputError(
        f"A pipeline's from_single_file does not take this config. Use {pipeline_class.__name__}.from_pretrained(base, "
        f"quantization_config=pipeline_config({{'transformer': {os.fspath(file)!r}}})), with 'unet' for a UNet. "
        "Name an all-in-one file for its text encoders too."
    )
