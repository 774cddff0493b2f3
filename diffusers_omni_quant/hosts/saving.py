"""What `save_pretrained` needs besides the hosts' own work."""

from __future__ import annotations

import contextlib
import inspect
import json
import re
import warnings
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import diffusers
import transformers
from diffusers.configuration_utils import ConfigMixin, FrozenDict
from safetensors import SafetensorError
from torch import nn

from ..common.errors import InputError, printable
from ..common.staging import staged
from ..layers import Absent, packed_layers
from .models import components_of, config_of, models_of, offload_groups, quantized_models
from .wrapping import wrap

_WEIGHTS = re.compile(
    r"(diffusion_pytorch_model|pytorch_model|model)(\.(?P<variant>[^.]+?))??(-\d{5}-of-\d{5})?\.(safetensors|bin)"
    r"(\.index(\.(?P<index_variant>[^.]+))?\.json)?"
)

_is_staged: ContextVar[bool] = ContextVar("is_staged", default=False)


def save_pretrained(original: Callable[..., Any], saved: Any, /, *args: Any, **kwargs: Any) -> Any:
    _check_whole(saved)
    models = quantized_models(saved)
    if not models or _is_staged.get():
        return original(saved, *args, **kwargs)
    given = inspect.signature(original).bind(saved, *args, **kwargs)
    folder, variant = Path(given.arguments["save_directory"]), given.arguments.get("variant")
    for name, model in models.items():
        _check_savable(model)
        _check_place(model, folder if model is saved else folder / name, variant)
    with staging_saves(folder) as new, _without_local_paths(saved):
        given.arguments["save_directory"] = str(new)
        return original(*given.args, **given.kwargs)


@contextlib.contextmanager
def staging_saves(folder: Path) -> Iterator[Path]:
    """The hosts delete old shards before they write, and write the config before the weights."""
    token = _is_staged.set(True)
    try:
        with staged(folder, lambda new: _outdated_weights(new, folder)) as new:
            yield new
    except Exception as error:
        # safetensors and tokenizers report a full disk with errors of their own.
        if isinstance(error, SafetensorError) or type(error) is Exception:
            raise OSError(f"Saving to {folder} failed, and left it as it was: {error}") from error
        raise
    finally:
        _is_staged.reset(token)


def _weights_in(folder: Path) -> dict[str, str | None]:
    """Each file of weights, or index of such, with its variant."""
    matches = (_WEIGHTS.fullmatch(path.name) for path in folder.glob("*"))
    return {match[0]: match["variant"] or match["index_variant"] for match in matches if match}


def _outdated_weights(new: Path, folder: Path) -> Iterator[Path]:
    """Shards that are saved over one file, or one file over shards, would leave both, and a load may pick either."""
    for place in (Path(), *(path.relative_to(new) for path in new.iterdir() if path.is_dir())):
        written = _weights_in(new / place)
        is_pickled = any(".bin" in name for name in written)  # Loads prefer safetensors, so a pickle does no harm.
        for name, variant in _weights_in(folder / place).items():
            if variant in written.values() and name not in written and (is_pickled or ".bin" not in name):
                yield place / name


def _check_place(model: Any, folder: Path, variant: str | None) -> None:
    """All the variants in a folder share its config.json, which says how the weights are packed."""
    variants = set(_weights_in(folder).values())
    try:
        existing = json.loads((folder / "config.json").read_bytes()).get("quantization_config")
    except (OSError, ValueError, AttributeError):
        existing = None
    if variant is not None and variants - {variant} and existing != json.loads(config_of(model).to_json_string()):
        raise InputError(
            f"{folder} holds other weights, which would not load with the config.json of the variant {variant!r}. "
            "Save the quantized model to a folder of its own."
        )
    if variants and not existing:
        message = f"This save replaces the unquantized model in {folder}. To keep that, save to another folder."
        warnings.warn(printable(message), stacklevel=5)


def _check_whole(saved: Any) -> None:
    """Only a quantization config records absent parts. Without one, a load would fill them with random numbers."""
    for model in models_of(saved).values():
        if not quantized_models(model) and any(isinstance(module, Absent) for module in model.modules()):
            raise InputError(
                f"{type(model).__name__} was loaded without some of its parts, and cannot be saved once dequantized. "
                "Save it quantized, or load it whole."
            )


def _check_savable(model: Any) -> None:
    layers = packed_layers(model)
    # transformers saves only the adapter in this state, which works.
    if isinstance(model, ConfigMixin) and any(name.endswith(".base_layer") for name in layers):
        raise InputError(
            f"{type(model).__name__} has adapters attached, and would not load again. Call unload_lora_weights() "
            "before saving, after fuse_lora() if their effect should stay."
        )
    # transformers fetches what its own device map has offloaded. Group offloading to disk leaves uninitialized memory.
    fetches = not isinstance(model, ConfigMixin) and len(set(getattr(model, "hf_device_map", {}).values())) > 1
    on_meta = any(layer.qweight.is_meta for layer in layers.values())
    if (on_meta and not fetches) or any(group.offload_to_disk_path for group in offload_groups(model)):
        raise InputError(f"{type(model).__name__} is offloaded layer by layer or to disk. Save it before offloading.")


@contextlib.contextmanager
def _without_local_paths(saved: Any) -> Iterator[None]:
    """diffusers writes the folder that each model came from into its config."""
    owners = [saved] if isinstance(saved, nn.Module) else [saved, *components_of(saved).values()]
    local = [
        (owner, owner._internal_dict)
        for owner in owners
        if isinstance(owner, ConfigMixin) and _is_local(vars(owner).get("_internal_dict", {}).get("_name_or_path"))
    ]
    for owner, config in local:
        owner._internal_dict = FrozenDict({key: value for key, value in config.items() if key != "_name_or_path"})
    try:
        yield
    finally:
        for owner, config in local:
            owner._internal_dict = config


def _is_local(name: Any) -> bool:
    return isinstance(name, str | Path) and bool(name) and (Path(name).is_absolute() or Path(name).exists())


def install() -> None:
    for owner in (diffusers.ModelMixin, transformers.PreTrainedModel, diffusers.DiffusionPipeline):
        wrap(owner, "save_pretrained", save_pretrained)
