"""Run the baseline and each setting in turn, with one pipeline in memory at a time."""

from __future__ import annotations

import contextlib
import gc
import hashlib
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from diffusers import DiffusionPipeline
from PIL.Image import Image

from ..common.errors import InputError
from ..hosts.models import config_of, is_modular, is_pipeline, models_of
from ..pipeline.arguments import check_text
from ..pipeline.assigning import named_and_default
from ..pipeline.calling import check_call
from ..pipeline.in_place import plan_in_place, quantize
from ..pipeline.index import saved_index
from ..pipeline.loras import Lora, Source, add_loras, scaled_loras
from ..pipeline.modular import needed_by
from ..pipeline.opening import (
    check_offload,
    check_sources,
    checked_device,
    checked_pipeline,
    load_pipeline,
    put_on,
)
from ..pipeline.plan import PipelinePlan
from ..placement import MaxMemory, Settings
from ..planning.configs import BaseConfig, FP8Config
from ..planning.spec import Spec, as_config, is_json, is_ours
from ..reporting.preview import preview
from ..reporting.report import report
from .baseline import load_baseline, save_baseline
from .identity import identity_of
from .loaded import parked, twin_of
from .metrics import SMALLEST_SIDE, Metrics
from .result import Comparison
from .runs import Run, record

_DTYPE_LABELS = {torch.bfloat16: "BF16", torch.float16: "FP16", torch.float32: "FP32"}


def _words(config: Any) -> str:
    if not isinstance(config, BaseConfig):
        return type(config).__name__.removesuffix("Config")
    method = config.quant_method.removeprefix("omni_")
    name = config.file_name() if config.source else getattr(config, "quant_type", None) or method
    product = getattr(config, "compute", "auto")
    attentions = {None: "", "int8": "8-bit attention", "sparse": f"sparse attention at {config.attention_density:g}"}
    words = [name, "" if product == "auto" else product, attentions[config.attention]]
    return ", ".join(filter(None, words))


def _label(spec: Any, config: Any) -> str:
    if isinstance(spec, str) and not is_json(spec) and "/" not in spec:
        return spec
    if is_pipeline(spec):
        configs = {name: config_of(model) for name, model in models_of(spec).items()}
        return "; ".join(f"{name}: {_words(each)}" for name, each in configs.items() if each) or "as loaded"
    named, default = named_and_default(config) if is_ours(config) else (config.quant_mapping or {}, None)
    parts = [f"{name}: {_words(each)}" for name, each in named.items() if each is not None]
    return "; ".join([*([_words(default)] if default else []), *parts]) or str(config.quant_backend)


def _one_spelling(source: str | os.PathLike[str]) -> str:
    """Of a local path, so that a baseline is recognised from any working directory."""
    return str(Path(source).resolve() if Path(source).exists() else source)


def _described(loras: list[Lora]) -> Any:
    each = [
        {"source": _one_spelling(source), "scale": scale} | ({"expert": expert} if expert else {})
        for source, scale, expert in loras
    ]
    return each[0] if len(each) == 1 else each or None


def _picture_digest(value: Any) -> str:
    if not isinstance(value, Image):
        raise TypeError(f"a {type(value).__name__} is not")
    return f"{value.width}x{value.height} picture {hashlib.sha256(value.tobytes()).hexdigest()[:16]}"


def _baseline_of(model: Source, configs: list[Any], settings: dict[str, Any], local_files_only: bool) -> Any:
    """The settings of the baseline, once the others are checked: None, or the exact values of what has no BF16."""
    pipeline = checked_pipeline(model, settings, local_files_only)
    wanted = needed_by(pipeline, settings) if is_modular(pipeline) else None
    plan = PipelinePlan(saved_index(model, local_files_only=local_files_only), wanted=wanted)
    if name := next((name for name in plan.saved if name not in plan.quantized and plan.foresee(name)[1]), None):
        raise InputError(f"The {name} of {model} is quantized, so it is no BF16 baseline. Name the original model.")
    for config in () if local_files_only else configs:  # A preview may read configs and headers from the Hub.
        preview(model, config)
    exact = {name: FP8Config(activation_scheme="none", fused=False) for name in plan.quantized}
    return as_config(exact) if exact else None


def _checked_pipeline(pipe: Any, configs: list[Any], settings: dict[str, Any], dtype: torch.dtype | None) -> str:
    if not is_pipeline(pipe):
        raise TypeError(f"compare() takes a pipeline, its folder or its repository, not {type(pipe).__name__}.")
    if dtype not in (None, pipe.dtype):
        raise InputError(f"The pipeline is in {pipe.dtype}, and is not cast to {dtype}. Leave out dtype.")
    check_call(pipe, settings)
    if name := next((name for name, each in report(pipe).components.items() if each.method is not None), None):
        raise InputError(
            f"The {name} of this pipeline is quantized, so it is no BF16 baseline. "
            "Name the folder or repository of the original model, and no file for its components."
        )
    for config in configs:
        plan_in_place(pipe, config)
    return _one_spelling(name) if (name := pipe.config.get("_name_or_path")) else type(pipe).__name__


def _describe(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings as they will read after a trip through JSON."""
    for side in ("height", "width"):
        if isinstance(settings.get(side), int) and settings[side] < SMALLEST_SIDE:
            raise InputError(f"The metrics need a {side} of at least {SMALLEST_SIDE} pixels, not {settings[side]}.")
    try:
        return json.loads(json.dumps(settings, default=_picture_digest))
    except TypeError as error:
        raise InputError(
            f"Pipeline arguments must be plain data or pictures, and the noise comes from `seed`: {error}."
        ) from None


def compare(
    model: Source | DiffusionPipeline,
    quantization: Spec | DiffusionPipeline | Sequence[Spec | DiffusionPipeline],
    prompts: str | Sequence[str],
    *,
    seed: int = 0,
    offload: str | None = None,
    baseline: str | os.PathLike[str] | None = None,
    baseline_offload: str | None = None,
    lora: Source | Sequence[Source] | None = None,
    lora_scale: float | Sequence[float] = 1.0,
    local_files_only: bool = False,
    dtype: torch.dtype | None = None,
    device: str | torch.device | None = None,
    max_memory: MaxMemory | None = None,
    offload_folder: Source | None = None,
    **settings: Any,
) -> Comparison:
    """Draw the same prompts from the same noise in BF16 and under each setting, and measure the difference.

    Args:
        model: A pipeline's folder or Hub repository, or an unquantized pipeline, which is left as it was.
        quantization: What `pipeline_config` takes or gives, or a pipeline to run as it is, or a list of those.
        prompts: One prompt or several.
        seed: Seeds the noise of every picture.
        offload: "model" or "sequential" CPU offloading for every run.
        baseline: A file for the BF16 run: read if it exists, written otherwise.
        baseline_offload: Offloading for the BF16 run alone, which may not fit where the others do.
        lora: A LoRA's file, folder or Hub repository, or several, applied in every run at `lora_scale`.
        local_files_only: Download neither the model nor LPIPS's backbone.
        dtype: To load a folder or repository in. The default is bfloat16.
        device: Where to run. The default is the best device there is.
        max_memory: The limits of automatic placement, as for `fit`.
        offload_folder: For weights that fit neither limit.
        **settings: Passed to the pipeline's call, such as `height` or `num_inference_steps`.
    """
    specs = list(quantization) if isinstance(quantization, list | tuple) else [quantization]
    # Mistakes should show now, not after minutes of BF16.
    parsed = ((spec, spec if is_pipeline(spec) else as_config(spec)) for spec in specs)
    labelled = [(_label(spec, config), config) for spec, config in parsed if config is not None]
    labels, configs = [label for label, _ in labelled], [config for _, config in labelled]
    prompts = [prompts] if isinstance(prompts, str) else list(prompts)
    if not configs or not prompts:
        raise InputError("A comparison needs a prompt, and at least one setting besides BF16, which is always run.")
    for prompt in prompts:
        check_text(prompt, "A prompt")
    loras = scaled_loras(lora, lora_scale)
    check_sources(*(each.source for each in loras))
    Settings(max_memory, offload_folder)  # For its checks.
    check_offload(offload)
    check_offload(baseline_offload)
    device, described = checked_device(device), _describe(settings)
    to_apply = [config for config in configs if not is_pipeline(config)]
    if isinstance(model, str | os.PathLike):
        published = _baseline_of(model, to_apply, settings, local_files_only)
        name, dtype = _one_spelling(model), dtype or torch.bfloat16
    else:
        published, name, dtype = None, _checked_pipeline(model, to_apply, settings, dtype), model.dtype
    inputs = {"model": name, "prompts": prompts, "seed": seed, "settings": described}
    inputs |= {"lora": _described(loras), "dtype": str(dtype).removeprefix("torch.")}
    metrics = Metrics(local_files_only)

    def load(config: Any, place: torch.device | None) -> DiffusionPipeline:
        source, config = (config, None) if is_pipeline(config) else (model, config)
        if not is_pipeline(source):
            options: dict[str, Any] = {"lora": lora, "lora_scale": lora_scale, "local_files_only": local_files_only}
            options |= {"max_memory": max_memory, "offload_folder": offload_folder}
            return load_pipeline(source, config, dtype=dtype, device=place, call=settings, **options)
        twin = twin_of(source) if config is None else quantize(twin_of(source), config)
        add_loras(twin, loras, local_files_only)
        if place is not None:
            put_on(twin, place, max_memory, offload_folder)
        return twin

    def run(config: Any, label: str, offload: str | None) -> Run:
        result = record(load(config, None if offload else device), label, prompts, seed, settings, device, offload)
        gc.collect()  # Offloading hooks and their modules refer to each other.
        torch.cuda.empty_cache()
        return result

    with contextlib.ExitStack() as stack:
        for pipe in filter(is_pipeline, (model, *configs)):
            stack.enter_context(parked(pipe))
        path = None if baseline is None else Path(baseline).expanduser()
        sources = () if path is None else (model, *(each.source for each in loras))
        weights = [identity_of(source, local_files_only) for source in sources]
        if path is not None and path.exists():
            reference = load_baseline(path, inputs, weights)
        else:
            if path is not None:
                path.parent.mkdir(parents=True, exist_ok=True)
            label = "as published" if published else _DTYPE_LABELS.get(dtype, str(dtype))
            reference = run(published, label, baseline_offload or offload)
            if path is not None:
                save_baseline(path, reference, inputs, weights)

        scored = []
        for number, (label, config) in enumerate(labelled, 1):
            candidate = run(config, label if labels.count(label) == 1 else f"{label} ({number})", offload)
            scored.append((candidate, metrics.score(candidate, reference)))
    return Comparison(inputs, reference, scored, metrics.lpips_obstacle)
