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


def _inferred_base(model_class: type, config: BaseConfig, kwargs: dict[str, Any]) -> tuple[str, str | None]:
    """The repository that diffusers would take the model's config from, given the file's names and shapes."""
    infer = private("diffusers.loaders.single_file_utils", "fetch_diffusers_config", "finding a single file's config")
    if infer is None or config.source is None:
        raise InputError("Give from_single_file the model's repository or folder as `config`.")
    tensors = open_file(sources.locate(config.source, config.suffix, hub_options(kwargs)), config.suffix).tensors
    shapes = {name: torch.empty(stored.shape, device="meta") for name, stored in tensors.items()}
    found = infer(shapes | {f"model.diffusion_model.{name}": tensor for name, tensor in shapes.items()})
    subfolder = single_file_entry(model_class).get("default_subfolder") or kwargs.get("subfolder")
    return found["pretrained_model_name_or_path"], subfolder or found.get("subfolder")


def pipeline_refusal(pipeline_class: type, file: Any) -> InputError:
    return InputError(
        f"A pipeline's from_single_file does not take this config. Use {pipeline_class.__name__}.from_pretrained(base, "
        f"quantization_config=pipeline_config({{'transformer': {os.fspath(file)!r}}})), with 'unet' for a UNet. "
        "Name an all-in-one file for its text encoders too."
    )
