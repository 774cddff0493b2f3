"""What a file holds and what a load would give, from configs and headers alone. No weights are downloaded."""

from __future__ import annotations

import math
import os
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import torch

from ..formats import FORMATS
from ..fusion import fuse_blocks
from ..hosts.diffusers.single_file import base_repositories, model_name
from ..loading.opening import open_file
from ..pipeline.index import saved_index
from ..pipeline.plan import PipelinePlan
from ..placement import Footprints, Limits, streamed_in, typical_turns
from ..planning.configs import GGUF_SUFFIX, BaseConfig, suffix_of
from ..planning.spec import as_config
from ..weights import sources
from ..weights.checkpoints.stored import PLAIN_TYPES, Stored
from ..weights.payload import work_device
from .report import Report, describe


def _stored_bytes(stored: Stored) -> int:
    if stored.packed:
        return stored.rows * FORMATS[stored.format].row_bytes(stored.shape[1])
    return math.prod(stored.shape) * PLAIN_TYPES[stored.format].itemsize


def describe_file(reference: str | os.PathLike[str]) -> dict[str, Any]:
    """A file's family, size, and tensors and bytes per type. A vector counts as F32 if it is packed."""
    suffix = suffix_of(os.fspath(reference)) or GGUF_SUFFIX
    checkpoint = open_file(sources.locate(reference, suffix), suffix)
    counts, sizes = Counter[str](), Counter[str]()
    for stored in checkpoint.tensors.values():
        counts[stored.format] += 1
        sizes[stored.format] += _stored_bytes(stored)
    return {
        "file": checkpoint.name,
        "family": model_name(checkpoint),
        "bases": base_repositories(checkpoint),
        "bytes": sum(file.size for file in checkpoint.files),
        "parameters": sum(math.prod(stored.shape) for stored in checkpoint.tensors.values()),
        "types": {kind: {"tensors": counts[kind], "bytes": total} for kind, total in sizes.most_common()},
    }


@dataclass
class Preview:
    report: Report
    footprints: Footprints
    choices: dict[str, BaseConfig]
    """What "auto" has come to."""


def foresee_pipeline(
    model: str | os.PathLike[str],
    spec: Any = None,
    dtype: torch.dtype = torch.bfloat16,
    limits: Limits | None = None,
    machine: Limits | None = None,
) -> Preview:
    """With `limits` that allow a GPU, the report shows what `device_map="auto"` would stream in a typical call."""
    plan, reports = PipelinePlan(saved_index(model, dtype), as_config(spec), limits=limits, machine=machine), {}
    footprints = plan.footprints_within(limits) if limits and limits.gpu else plan.footprints()
    turns = typical_turns(footprints, limits.gpu) if limits and limits.gpu else None
    for name in plan.saved:
        blueprint, config = plan.foresee(name)
        if config is not None and config.fused:
            fuse_blocks(blueprint.model, config.attention, config.attention_density)
        with blueprint.tied() as empty:
            described = describe(empty, config, work_device())
        note = f"it has nothing to quantize: {plan.skipped[name]}" if name in plan.skipped else ""
        streamed = min(streamed_in(turns, footprints, name), described.bytes) if turns else 0
        reports[name] = replace(described, note=note, streamed_bytes=streamed)
    return Preview(
        Report(reports), footprints, {name: each for name, each in plan.choices.items() if name in plan.quantized}
    )


def preview(model: str | os.PathLike[str], spec: Any = None, dtype: torch.dtype = torch.bfloat16) -> Report:
    """The `report()` that the pipeline would give on this machine."""
    return foresee_pipeline(model, spec, dtype).report
