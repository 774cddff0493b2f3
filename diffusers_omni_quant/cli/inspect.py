"""Describe a GGUF or FP8 file, or plan a setting for a model, without downloading weights.

omni-quant inspect unsloth/FLUX.2-dev-GGUF:Q4_K_M
omni-quant inspect black-forest-labs/FLUX.2-dev --quantization fp8
"""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

import torch

from ..errors import InputError
from ..planning.spec import Spec
from ..preview import describe_file, preview
from ..quality.pipelines import check_sources
from ..quality.tables import Table
from ..report import size_text
from . import options as flags
from .output import SUCCESS, show

VERDICTS = {
    "whole": "They fit",
    "model_offload": "With --offload model they fit",
    "sequential_offload": "They need a smaller type or --offload sequential",
}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("target", metavar="TARGET", help=f"a file's reference or, with a setting, {flags.MODEL_HELP}")
    flags.add_quantization(parser)


def _gpu() -> tuple[str, int] | None:
    if not torch.cuda.is_available():
        return None
    properties = torch.cuda.get_device_properties()
    return properties.name, properties.total_memory


def _show_plan(options: Namespace, spec: Spec) -> None:
    check_sources(options.target)
    plan = preview(options.target, spec)
    data: dict[str, Any] = plan.to_dict() | {"gpu": None}
    largest = max(component["bytes"] for component in data["components"].values())
    verdict = "There is no CUDA GPU here to fit them on."
    if gpu := _gpu():
        name, capacity = gpu
        fit = "whole" if data["bytes"] < capacity else "model_offload" if largest < capacity else "sequential_offload"
        data["gpu"] = {"name": name, "bytes": capacity, "fit": fit}
        verdict = f"{VERDICTS[fit]} on this {name} ({size_text(capacity)}). Activations come on top."
    sizes = f"The weights take {size_text(data['bytes'])}, and the largest component {size_text(largest)}."
    show(options, data, plan, sizes, verdict)


def _show_file(options: Namespace) -> None:
    if Path(options.target, "model_index.json").exists():
        raise InputError(f"{options.target} is a pipeline. Add the setting to plan, such as --quantization fp8.")
    data = describe_file(options.target)
    family = data["family"] or "unknown family"
    summary = f"{data['file']}: {family}, {data['parameters']:,} parameters, {size_text(data['bytes'])}"
    rows: list[tuple[str, ...]] = [
        (kind, str(share["tensors"]), size_text(share["bytes"])) for kind, share in data["types"].items()
    ]
    show(options, data, summary, Table(("Type", "Tensors", "Size"), rows, name_columns=1))


def run(options: Namespace) -> int:
    if (spec := flags.single_spec(options)) is None:
        _show_file(options)
    else:
        _show_plan(options, spec)
    return SUCCESS
