"""Writes an FP8 or INT8 transformer as a safetensors file in ComfyUI's convention, one tensor at a time."""

from __future__ import annotations

import functools
import json
import math
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..common.errors import InputError
from ..common.staging import check_vacant
from ..formats import FORMATS
from ..hosts.diffusers.models import family_of
from ..kernels.rows import PEAKS, SMALLEST_PEAK, rounded
from ..planning.configs import BaseConfig, FP8Config, INT8Config
from ..planning.plan import LayerPlan
from ..planning.spec import Spec
from ..products import DENSE
from ..weights.checkpoints.renaming import file_groups, in_file_order
from ..weights.checkpoints.stored import PLAIN_TYPES, Stored, joined
from ..weights.payload import make_payload
from .selecting import Transformer, open_transformers
from .writing import finite, joined_plan, with_extras, write_files


class _Entry(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]
    produce: Callable[[], torch.Tensor]


def export_safetensors(source: Any, path: Path, spec: Spec | BaseConfig, overwrite: bool) -> list[Path]:
    """`source` is as for `export_gguf`, and unquantized. Returns a path for each transformer."""
    check_vacant(path, overwrite)
    return write_files(open_transformers(source, spec, check_for_comfy), path, overwrite, _write_transformer)


def check_for_comfy(config: BaseConfig) -> None:
    if type(config) not in (FP8Config, INT8Config):
        raise InputError("A .safetensors file takes --quantization int8 or fp8. For other settings, name a folder.")


def _write_transformer(transformer: Transformer, path: Path) -> None:
    kind, plan, entries = type(transformer.model), transformer.plan, list[_Entry]()
    tensors = with_extras(transformer, family := family_of(kind))
    if not family.architecture:
        warnings.warn(
            f"The file keeps the diffusers names of {kind.__name__}, which ComfyUI may not know.", stacklevel=2
        )
    for name, parts, rule in file_groups(list(tensors), family):
        stored = in_file_order(joined([tensors[part] for part in parts]), rule)
        if (layer := joined_plan(name, parts, plan)).format:
            entries += _quantized(name, stored.unpacked(), layer)
        else:
            dtype = PLAIN_TYPES[stored.format]
            entries.append(_Entry(name, stored.format, stored.shape, functools.partial(finite, name, stored, dtype)))
    _write(path, entries)


def _fp8(name: str, stored: Stored) -> tuple[torch.Tensor, torch.Tensor]:
    """ComfyUI takes one scale for the whole tensor."""
    values, dtype = finite(name, stored, torch.float32), torch.float8_e4m3fn
    scale = values.abs().max().clamp_min(SMALLEST_PEAK) / PEAKS[dtype]
    return rounded(values, scale, dtype), scale


def _int8(name: str, stored: Stored) -> Any:
    try:
        return make_payload(stored, "INT8")
    except InputError as error:
        raise InputError(f"Cannot quantize {name}: {error}") from error


def _quantized(name: str, stored: Stored, plan: LayerPlan) -> Iterator[_Entry]:
    settings: dict[str, Any] = {"format": "float8_e4m3fn"}
    is_int8, made = plan.format == "INT8", list[torch.Tensor]()
    if is_int8:
        rotation = FORMATS["INT8"].own_code(stored.shape[1]).rotation
        settings = {"format": "int8_tensorwise"} | (
            {"convrot": True, "convrot_groupsize": rotation} if rotation > 1 else {}
        )
    # Given no measured input scale, ComfyUI would round an FP8 layer's inputs with a scale of 1, and clip them at 448.
    is_weight_only = plan.product == DENSE or not is_int8
    marker = json.dumps(settings | ({"full_precision_matrix_mult": True} if is_weight_only else {})).encode()

    def weight() -> torch.Tensor:
        values, scale = (_int8 if is_int8 else _fp8)(name, stored)
        made.append(scale)
        return values

    yield _Entry(name, "I8" if is_int8 else "F8_E4M3", stored.shape, weight)
    yield _Entry(f"{name}_scale", "F32", (stored.rows, 1) if is_int8 else (), made.pop)
    yield _Entry(
        f"{name.removesuffix('weight')}comfy_quant", "U8", (len(marker),), lambda: torch.tensor(list(marker)).byte()
    )


def _write(path: Path, entries: list[_Entry]) -> None:
    """The library would hold the whole model. The widest types come first, which keeps every tensor aligned."""
    header: dict[str, dict[str, Any]] = {}
    end = 0
    for entry in sorted(entries, key=lambda entry: -PLAIN_TYPES[entry.dtype].itemsize):
        start, end = end, end + math.prod(entry.shape) * PLAIN_TYPES[entry.dtype].itemsize
        header[entry.name] = {"dtype": entry.dtype, "shape": entry.shape, "data_offsets": (start, end)}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for entry in (entry for entry in entries if math.prod(entry.shape)):
            file.seek(8 + len(text) + header[entry.name]["data_offsets"][0])
            file.write(entry.produce().cpu().flatten().view(torch.uint8).numpy().data)
