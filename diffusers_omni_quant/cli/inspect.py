"""Describe a weights file or a quantized folder, or plan a setting for a model, without downloading weights.

omni-quant inspect unsloth/FLUX.2-dev-GGUF:Q4_K_M
omni-quant inspect black-forest-labs/FLUX.2-dev --quantization int8 --gpu-memory 12GiB
"""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from dataclasses import replace
from pathlib import Path
from typing import Any

from rich.text import Text

from ..common.errors import InputError, printable
from ..common.sizes import size_text
from ..common.tables import Table
from ..hosts.models import is_modular
from ..pipeline.index import saved_pipeline
from ..pipeline.opening import check_sources, device_name
from ..placement import Footprints, Home, Limits, MaxMemory, assign_homes, host_bytes, machine_limits, take_limits
from ..planning.spec import Spec, with_choices
from ..reporting.preview import describe_file, foresee_pipeline
from . import options as flags
from .model import resolve_model, spec_with_files
from .output import SUCCESS, show
from .wording import in_flags

_LONGEST_SPEC = 60  # On one line.


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="TARGET", help="any weights file, or a pipeline's folder or Hub repository")
    flags.add_quantization(parser)
    flags.add_memory(parser)


def _placement(footprints: Footprints, limits: Limits, has_folder: bool) -> tuple[dict[str, Any], str]:
    """What `device_map="auto"` would do, as data and in words."""
    reserve = max(each.activations for each in footprints.values())
    data: dict[str, Any] = {
        "gpu_bytes": limits.gpu,
        "host_bytes": limits.cpu,
        "activation_bytes": reserve,
        "fits": True,
    }
    needs = f"A typical call needs about {size_text(reserve)} more."
    try:
        homes = assign_homes(footprints, limits.gpu, limits.cpu, has_folder=has_folder)
    except InputError as error:
        return data | {"fits": False}, f"{needs} {in_flags(str(error))}"
    on_disk = sum(part.in_file for part, home in homes.items() if home is Home.FILE)
    data |= {"weights_in_host_memory": host_bytes(homes), "weights_read_from_files": on_disk}
    if set(homes.values()) == {Home.GPU}:
        return data, f"{needs} All of it fits in {size_text(limits.gpu)} of GPU memory."
    files = f", and {size_text(on_disk)} are read from their files" if on_disk else ""
    streamed = (
        f"With {size_text(limits.gpu)} of GPU memory, {size_text(host_bytes(homes))} of weights wait in CPU memory"
    )
    return data, f"{needs} {streamed}{files}."


def _as_code(spec: Spec) -> str:
    if not isinstance(spec, dict) or len(repr(spec)) <= _LONGEST_SPEC:
        return repr(spec)
    return "{\n" + "".join(f"        {key!r}: {value!r},\n" for key, value in spec.items()) + "    }"


def _lines_to_paste(options: Namespace, spec: Spec | None) -> str:
    limits = {0: options.gpu_memory, "cpu": options.host_memory}
    max_memory = {
        key: f"{size // 2**20}MiB" if size % 2**20 == 0 else size for key, size in limits.items() if size is not None
    }
    arguments = [repr(options.model), "dtype=torch.bfloat16"]
    arguments += [] if spec is None else [f"quantization_config=pipeline_config({_as_code(spec)})"]
    arguments += ['device_map="auto"', *([f"max_memory={max_memory}"] if max_memory else [])]
    arguments += [] if options.offload_folder is None else [f"offload_folder={str(options.offload_folder)!r}"]
    ours = "import diffusers_omni_quant" if spec is None else "from diffusers_omni_quant import pipeline_config"
    kind = "ModularPipeline" if is_modular(saved_pipeline(options.model)) else "DiffusionPipeline"
    lines = ["import torch", f"from diffusers import {kind}", ours, "", f"pipe = {kind}.from_pretrained("]
    lines += [*(f"    {each}," for each in arguments), ")"]
    return "\n".join(lines + ["pipe.load_components()"] * (kind == "ModularPipeline"))


def _show_plan(options: Namespace, spec: Spec | None) -> None:
    check_sources(options.model)
    cpu: MaxMemory | None = None if options.host_memory is None else {"cpu": options.host_memory}
    limits, machine = (
        each if options.gpu_memory is None else replace(each, gpu=options.gpu_memory)
        for each in (take_limits(cpu), machine_limits(cpu))
    )
    plan = foresee_pipeline(options.model, spec, limits=limits, machine=machine)
    code = _lines_to_paste(options, with_choices(spec, plan.choices) if plan.choices else spec)
    data: dict[str, Any] = plan.report.to_dict() | {"gpu": None, "placement": None, "code": code}
    largest = max(component["bytes"] for component in data["components"].values())
    verdict = "There is no CUDA GPU here. Plan for one with --gpu-memory."
    if limits.gpu:
        fit = (
            "whole" if data["bytes"] < limits.gpu else "model_offload" if largest < limits.gpu else "sequential_offload"
        )
        data["gpu"] = {"name": device_name() if limits.card else None, "bytes": limits.gpu, "fit": fit}
        data["placement"], verdict = _placement(plan.footprints, limits, options.offload_folder is not None)
    sizes = f"The weights take {size_text(data['bytes'])}, and the largest component {size_text(largest)}."
    show(options, data, plan.report, Text(f"\n{sizes} {printable(verdict)}"), f"\n{code}")


def _show_file(options: Namespace) -> None:
    data = describe_file(options.model)
    family = data["family"] or "unknown family"
    summary = f"{data['file']}: {family}, {data['parameters']:,} parameters, {size_text(data['bytes'])}"
    bases = [f"It belongs to {' or '.join(data['bases'])}."] if data["bases"] else []
    rows: list[tuple[str, ...]] = [
        (kind, str(share["tensors"]), size_text(share["bytes"])) for kind, share in data["types"].items()
    ]
    show(options, data, Text(printable(summary)), *bases, Table(("Type", "Tensors", "Size"), rows, ("Tensors", "Size")))


def run(options: Namespace) -> int:
    spec, has_limits = (
        flags.single_spec(options),
        {options.gpu_memory, options.host_memory, options.offload_folder} != {None},
    )
    is_pipeline = any(Path(options.model).glob("*model_index.json"))
    if spec is None and not (has_limits or options.file or options.base or is_pipeline):
        _show_file(options)
    else:
        resolve_model(options)
        _show_plan(options, spec_with_files(options, spec))
    return SUCCESS
