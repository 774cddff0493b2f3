"""Loads transformers models: the text encoders."""

from __future__ import annotations

import contextlib
import copy
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from transformers import GenerationConfig, PreTrainedConfig
from transformers.modeling_utils import _get_resolved_checkpoint_files
from transformers.utils import CONFIG_NAME, cached_file

from ..blueprint import Blueprint
from ..checkpoints.files import open_shards
from ..checkpoints.stored import PLAIN_TYPES, Checkpoint, in_memory
from ..families import Family, family_named
from ..patterns import matches_any
from .configs import BaseConfig
from .planning import hub_arguments, open_source, refuse_if_quantized
from .quantizer import current_request, requesting

_ALWAYS_LEFT = ("lm_head", "*visual*", "*vision*", "*projector*")
FLOAT32_LISTS = ("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict")


def family_of(model_config: Any) -> Family:
    return family_named([model_config.model_type]) or Family(model_config.model_type, ())


def blueprint_of(model: Any) -> Blueprint:
    text = model.config.get_text_config()
    width, heads = getattr(text, "hidden_size", 2), getattr(text, "num_attention_heads", 1)
    return Blueprint(
        model,
        family_of(model.config),
        # Heads and projections sit outside the numbered layers.
        lambda name: matches_any(_ALWAYS_LEFT, name) or not re.search(r"\.\d+\.", name),
        tuple(name for attribute in FLOAT32_LISTS for name in getattr(model, attribute, None) or ()),
        dict(model.all_tied_weights_keys),
        getattr(text, "head_dim", None) or width // heads,
    )


def _config_file(location: Any, kwargs: Mapping[str, Any]) -> Any:
    """transformers 5.17's configs drop `token`, and take their default sizes where there is no file."""
    file = location if Path(location).is_file() else cached_file(location, CONFIG_NAME, **hub_arguments(kwargs))
    if file is None:
        raise OSError(f"{Path(location, kwargs.get('subfolder') or '')} has no {CONFIG_NAME}.")
    return file


def read_config(model_class: Any, location: Any, config: BaseConfig | None, kwargs: dict[str, Any]) -> Any:
    """Takes out of `kwargs` those that override the model's config, as `from_pretrained` would."""
    given = kwargs.pop("config", None)
    if isinstance(given, PreTrainedConfig):
        model_config = copy.deepcopy(given)
    else:
        model_config = model_class.config_class.from_pretrained(_config_file(given or location, kwargs))
        for key in (kwargs.keys() & model_config.to_dict().keys()) - {"dtype", "torch_dtype"}:
            setattr(model_config, key, kwargs.pop(key))
    if config is not None:
        existing = model_config.__dict__.pop("quantization_config", None)
        refuse_if_quantized(config.source is None and existing, Path(location or "", kwargs.get("subfolder") or ""))
    return model_config


def empty_model(model_class: Any, location: Any, config: BaseConfig | None, kwargs: Mapping[str, Any]) -> Any:
    model_config = read_config(model_class, location, config, hub_arguments(kwargs))
    with init_empty_weights():
        return model_class(model_config)


def load(original: Callable[..., Any], model_class: Any, location: Any, config: BaseConfig, /, **kwargs: Any) -> Any:
    """Hands transformers a state dict to fill later, because the shards that it maps would stay resident."""
    model_config = read_config(model_class, location, config, kwargs)
    source = current_request().rehearsed or open_source(config, family_of(model_config), kwargs)
    checkpoint = source or _own_checkpoint(location, model_config, kwargs)

    dtypes = (kwargs.pop("dtype", None), kwargs.pop("torch_dtype", None), model_config.dtype)
    stored = (PLAIN_TYPES[t.format] for t in checkpoint.tensors.values() if t.format in ("BF16", "F16", "F32"))
    dtype = next((given for given in dtypes if given not in (None, "auto")), None) or next(stored, torch.float32)
    if model_class.can_generate() and kwargs.get("generation_config") is None:
        kwargs["generation_config"] = GenerationConfig.from_model_config(model_config)
        if location is not None:
            with contextlib.suppress(OSError):  # The file is optional.
                kwargs["generation_config"] = GenerationConfig.from_pretrained(location, **hub_arguments(kwargs))

    state_dict: dict[str, Any] = {}
    with requesting(checkpoint=checkpoint, state_dict=state_dict):
        result = original(
            model_class,
            None,
            config=model_config,
            state_dict=state_dict,
            quantization_config=config,
            dtype=dtype,
            **kwargs,
        )
    model = result[0] if isinstance(result, tuple) else result
    model.name_or_path = model.config.name_or_path = str(location or "")
    return result


def _own_checkpoint(location: Any, model_config: Any, kwargs: dict[str, Any]) -> Checkpoint:
    if (state_dict := kwargs.pop("state_dict", None)) is not None:
        return Checkpoint("The state dict", {name: in_memory(tensor) for name, tensor in state_dict.items()})
    files, _ = _get_resolved_checkpoint_files(
        pretrained_model_name_or_path=location,
        variant=kwargs.get("variant"),
        gguf_file=None,
        use_safetensors=kwargs.get("use_safetensors"),
        user_agent=None,
        is_remote_code=False,
        transformers_explicit_filename=getattr(model_config, "transformers_weights", None),
        download_kwargs={"subfolder": "", **hub_arguments(kwargs)},
    )
    return open_shards(files)
