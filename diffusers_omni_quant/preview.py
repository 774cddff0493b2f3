"""What a file holds and what a load would give, from configs and headers alone. No weights are downloaded."""

from __future__ import annotations

import math
import os
from collections import Counter
from pathlib import Path
from typing import Any

import diffusers
import torch

from . import ggml, sources
from .backends.backend import work_device
from .checkpoints.files import gguf_tensors, parse_safetensors
from .checkpoints.scaled_fp8 import fp8_tensors
from .checkpoints.stored import FP8, PLAIN_TYPES, Checkpoint, Stored
from .families import family_of_tensors
from .fusion import fuse_blocks
from .hosts.components import BACKENDS, assign, host_of, model_classes, prepare
from .hosts.configs import FP8Config, GGUFConfig
from .hosts.pipelines import component_place, pipeline_name
from .hosts.planning import make_plan
from .hosts.spec import as_config
from .loader import apply_plan
from .plan import Plan
from .report import Report, describe


def _read_headers(reference: str | os.PathLike[str], suffix: str) -> tuple[Checkpoint, int]:
    with sources.open_stream(reference, suffix) as parts:
        name, stream, size = parts[0]
        if suffix == GGUFConfig.suffix:
            headers = {name: ggml.parse_header(stream, size, name) for name, stream, size in parts}
            tensors = gguf_tensors(ggml.merge_headers(headers))
        else:
            raw, metadata = parse_safetensors(stream, size, name)
            # These hold their settings as tensor data, which is out of reach in a remote file.
            is_local = Path(name).exists()
            readable = {key: stored for key, stored in raw.items() if is_local or not key.endswith(".comfy_quant")}
            tensors = fp8_tensors(readable, metadata, name)
        return Checkpoint(name, tensors), sum(size for _, _, size in parts)


def _stored_bytes(stored: Stored) -> int:
    if stored.format in ggml.FORMATS:
        return stored.rows * ggml.row_bytes(stored.format, stored.shape[1])
    return math.prod(stored.shape) * (1 if stored.format == FP8 else PLAIN_TYPES[stored.format].itemsize)


def describe_file(reference: str | os.PathLike[str]) -> dict[str, Any]:
    """A GGUF or FP8 file's family, size, and tensors and bytes per type. A vector counts as F32 if it is packed."""
    is_fp8 = os.fspath(reference).lower().partition("?")[0].endswith(FP8Config.suffix)
    checkpoint, size = _read_headers(reference, FP8Config.suffix if is_fp8 else GGUFConfig.suffix)
    family, counts, sizes = family_of_tensors(checkpoint.tensors), Counter[str](), Counter[str]()
    for stored in checkpoint.tensors.values():
        counts[stored.format] += 1
        sizes[stored.format] += _stored_bytes(stored)
    return {
        "file": checkpoint.name,
        "family": family and family.name,
        "bytes": size,
        "parameters": sum(math.prod(stored.shape) for stored in checkpoint.tensors.values()),
        "types": {kind: {"tensors": counts[kind], "bytes": total} for kind, total in sizes.most_common()},
    }


def preview(model: str | os.PathLike[str], spec: Any = None, dtype: torch.dtype = torch.bfloat16) -> Report:
    """The `report()` that the pipeline would give on this machine. An mmproj file is not counted."""
    index = diffusers.DiffusionPipeline.load_config(model)
    classes = model_classes(index)
    configs = {} if spec is None else assign(as_config(spec), classes)
    places = {name: component_place(model, name, {}) for name in classes}
    components, reports = prepare(configs, classes, places), {}
    for name, model_class in classes.items():
        config, plan = None, None
        if name in components:
            config, blueprint = components[name].config, components[name].blueprint
            source = None if config.source is None else _read_headers(config.source, config.suffix)[0]
            plan, _ = make_plan(config, blueprint, source, pipeline_name(diffusers.DiffusionPipeline, index))
        else:
            host = host_of(model_class)
            blueprint = host.blueprint_of(host.empty_model(model_class, places[name][0], None, places[name][1]))
            saved = getattr(blueprint.model.config, "quantization_config", None) or {}
            if kind := BACKENDS.get(saved.get("quant_method", "")):
                config = kind.from_dict(saved)
                plan = Plan.from_dict(config.plan)
        empty = torch.nn.Module.to(blueprint.model, dtype)
        if config is not None and plan is not None:
            apply_plan(blueprint, plan, config.backend(), dtype)
            config = config.with_plan(plan)
            if config.fused:
                fuse_blocks(empty)
        _share_tied(empty, blueprint.ties)
        reports[name] = describe(empty, config, work_device())
    return Report(reports)


def _share_tied(model: torch.nn.Module, ties: Any) -> None:
    """So that a tied weight is counted once."""
    for alias, source in ties.items():
        owner, origin = (model.get_submodule(name.rpartition(".")[0]) for name in (alias, source))
        for key in {"weight", "qweight"} & owner._parameters.keys() & origin._parameters.keys():
            owner._parameters[key] = origin._parameters[key]
