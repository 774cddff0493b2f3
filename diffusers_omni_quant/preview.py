"""What a file holds and what a load would give, from configs and headers alone. No weights are downloaded."""

from __future__ import annotations

import math
import os
from collections import Counter
from typing import Any

import diffusers
import torch

from . import sources
from .checkpoints.stored import PLAIN_TYPES, Stored
from .families import family_of_tensors, unwrapped
from .formats import FORMATS
from .fusion import fuse_blocks
from .hosts.components import assign, build, is_ours, model_classes, plan_loads
from .hosts.diffusers.pipelines import component_places, pipeline_name
from .layers import packed_layers
from .loading.applying import apply_plan
from .loading.opening import Weights, open_file
from .loading.payload import work_device
from .loading.saved import restore_plan
from .planning.blueprint import Blueprint
from .planning.configs import CONFIGS, FP8Config, GGUFConfig
from .planning.plan import Plan
from .planning.spec import as_config
from .report import Report, describe


def _stored_bytes(stored: Stored) -> int:
    if stored.packed:
        return stored.rows * FORMATS[stored.format].row_bytes(stored.shape[1])
    return math.prod(stored.shape) * PLAIN_TYPES[stored.format].itemsize


def describe_file(reference: str | os.PathLike[str]) -> dict[str, Any]:
    """A GGUF or FP8 file's family, size, and tensors and bytes per type. A vector counts as F32 if it is packed."""
    is_fp8 = os.fspath(reference).lower().partition("?")[0].endswith(FP8Config.suffix)
    suffix = FP8Config.suffix if is_fp8 else GGUFConfig.suffix
    checkpoint = open_file(sources.locate(reference, suffix), suffix)
    family, counts, sizes = family_of_tensors(checkpoint.tensors), Counter[str](), Counter[str]()
    for stored in checkpoint.tensors.values():
        counts[stored.format] += 1
        sizes[stored.format] += _stored_bytes(stored)
    return {
        "file": checkpoint.name,
        "family": family and family.name,
        "bytes": sum(file.size for file in checkpoint.files),
        "parameters": sum(math.prod(stored.shape) for stored in checkpoint.tensors.values()),
        "types": {kind: {"tensors": counts[kind], "bytes": total} for kind, total in sizes.most_common()},
    }


def preview(model: str | os.PathLike[str], spec: Any = None, dtype: torch.dtype = torch.bfloat16) -> Report:
    """The `report()` that the pipeline would give on this machine."""
    index = diffusers.DiffusionPipeline.load_config(model)
    classes = model_classes(index)
    settings = as_config(spec)
    configs = assign(settings, classes) if is_ours(settings) else {}
    places = component_places(model, classes, {"dtype": dtype})
    loads, skipped = plan_loads(settings, configs, classes, places, pipeline_name(diffusers.DiffusionPipeline, index))
    reports = {}
    for name, model_class in classes.items():
        if name in loads:
            blueprint, config = loads[name].blueprint, loads[name].config
        else:
            blueprint, config = _as_saved(*build(model_class, places[name]))
        if config is not None and config.fused:
            fuse_blocks(blueprint.model)
        if name in skipped:
            vars(blueprint.model)["_omni_quant_note"] = f"it has nothing to quantize: {skipped[name]}"
        _share_tied(blueprint)
        reports[name] = describe(blueprint.model, config, work_device())
    return Report(reports)


def _as_saved(blueprint: Blueprint, weights: Weights) -> tuple[Blueprint, Any]:
    """A component that no setting applies to: dense, or quantized before it was saved."""
    saved = getattr(blueprint.model.config, "quantization_config", None) or {}
    kind = CONFIGS.get(saved.get("quant_method", ""))
    config = None if kind is None else kind.from_dict(saved)
    if config is not None and config.plan is not None:
        restore_plan(blueprint, config.plan)
    else:
        apply_plan(blueprint, Plan())
    if blueprint.ties:
        # A packed layer's empty `weight` says nothing of a tie.
        packed, names = packed_layers(blueprint.model), set(weights.tensor_names())
        markers = {unwrapped(f"{name}.weight") for name in packed}
        blueprint.untie_stored(
            [name.replace(".qweight", ".weight") for name in names if unwrapped(name) not in markers]
        )
    return blueprint, config


def _share_tied(blueprint: Blueprint) -> None:
    """So that a tied weight is counted once."""
    for alias, source in blueprint.ties.items():
        owner, origin = (blueprint.model.get_submodule(name.rpartition(".")[0]) for name in (alias, source))
        for key in {"weight", "qweight"} & owner._parameters.keys() & origin._parameters.keys():
            owner._parameters[key] = origin._parameters[key]
