"""Every load starts by reading a config file. These wrappers act only where that would fail or mislead."""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import diffusers
import transformers

from ..common.errors import InputError
from ..common.strict_json import parse_json
from ..common.switching import recover
from .wrapping import wrap


def _recovering_first(original: Callable[..., Any], cls: type, /, *args: Any, **kwargs: Any) -> Any:
    """A save that was killed while it switched has taken the folder's configs away."""
    location = args[0] if args else kwargs.get("pretrained_model_name_or_path")
    if isinstance(location, str | os.PathLike) and os.path.isdir(location):  # noqa: PTH112 (pathlib may raise)
        recover(Path(location, kwargs.get("subfolder") or ""))
    return original(cls, *args, **kwargs)


def _as_editors_save_it(original: Callable[..., Any], cls: type, /, json_file: Any, *args: Any, **kwargs: Any) -> Any:
    """diffusers and transformers call a file with a byte-order mark invalid, and do not say what is wrong with any."""
    try:
        return original(cls, json_file, *args, **kwargs)
    except (json.JSONDecodeError, UnicodeDecodeError):
        try:
            data = parse_json(Path(json_file).read_bytes(), os.fspath(json_file))
        except InputError as error:
            raise OSError(str(error)) from error  # The type that their callers expect.
    return getattr(cls, "_decode_special_floats", lambda data: data)(data)


def install() -> None:
    wrap(diffusers.ConfigMixin, "load_config", _recovering_first)
    wrap(transformers.PreTrainedConfig, "get_config_dict", _recovering_first)
    for owner in (diffusers.ConfigMixin, transformers.PreTrainedConfig, transformers.GenerationConfig):
        wrap(owner, "_dict_from_json_file", _as_editors_save_it, "reading configs that have a byte-order mark")
