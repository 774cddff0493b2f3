"""Run the baseline and each setting in turn, with one pipeline in memory at a time."""

from __future__ import annotations

import gc
import hashlib
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from PIL.Image import Image

from ..errors import InputError
from ..hosts.components import is_ours, named_and_default
from ..planning.configs import BaseConfig
from ..planning.spec import Spec, as_config
from ..preview import preview
from .baseline import load_baseline, save_baseline
from .calling import check_call, pipeline_class
from .comparison import Comparison
from .metrics import SMALLEST_SIDE, Metrics
from .pipelines import Source, check_draws, check_offload, check_sources, load_pipeline, scaled_loras
from .runs import Run, record

BASELINE_LABEL = "BF16"


def _words(config: Any) -> str:
    if not isinstance(config, BaseConfig):
        return type(config).__name__.removesuffix("Config")
    method = config.quant_method.removeprefix("omni_")
    name = config.file_name() if config.source else getattr(config, "quant_type", None) or method
    product = getattr(config, "compute", "exact")
    return name if product == "exact" else f"{name}, {product}"


def _label(spec: Spec, config: Any) -> str:
    if isinstance(spec, str) and not spec.lstrip().startswith("{") and "/" not in spec:
        return spec
    named, default = named_and_default(config) if is_ours(config) else (config.quant_mapping or {}, None)
    parts = [f"{name}: {_words(each)}" for name, each in named.items() if each is not None]
    return "; ".join([*([_words(default)] if default else []), *parts]) or str(config.quant_backend)


def _identity(source: str | os.PathLike[str]) -> str:
    """One spelling for a local path, so that a baseline is recognised from any working directory."""
    return str(Path(source).resolve() if Path(source).exists() else source)


def _picture_digest(value: Any) -> str:
    if not isinstance(value, Image):
        raise TypeError(f"a {type(value).__name__} is not")
    return f"{value.width}x{value.height} picture {hashlib.sha256(value.tobytes()).hexdigest()[:16]}"


def _check_baseline(model: Source) -> None:
    for name, component in preview(model).components.items():
        if component.method is not None:
            raise InputError(f"The {name} of {model} is quantized, so it is no BF16 baseline. Name the original model.")


def _describe(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings as they will read after a trip through JSON."""
    for side in ("height", "width"):
        if settings.get(side) is not None and settings[side] < SMALLEST_SIDE:
            raise InputError(f"The metrics need a {side} of at least {SMALLEST_SIDE} pixels, not {settings[side]}.")
    try:
        return json.loads(json.dumps(settings, default=_picture_digest))
    except TypeError as error:
        raise InputError(
            f"Pipeline arguments must be plain data or pictures, and the noise comes from `seed`: {error}."
        ) from None


def compare(
    model: str | os.PathLike[str],
    quantization: Spec | Sequence[Spec],
    prompts: str | Sequence[str],
    *,
    seed: int = 0,
    offload: str | None = None,
    baseline: str | os.PathLike[str] | None = None,
    baseline_offload: str | None = None,
    lora: Source | Sequence[Source] | None = None,
    lora_scale: float | Sequence[float] = 1.0,
    local_files_only: bool = False,
    **settings: Any,
) -> Comparison:
    """Draw the same prompts from the same noise in BF16 and under each setting, and measure the difference.

    Args:
        model: The folder or Hub repository of a pipeline that makes pictures.
        quantization: What `pipeline_config` takes, or a `PipelineQuantizationConfig`, or a list of those.
        prompts: One prompt or several.
        seed: Seeds the noise of every picture.
        offload: "model" or "sequential" CPU offloading for every run.
        baseline: A file for the BF16 run: read if it exists, written otherwise.
        baseline_offload: Offloading for the BF16 run alone, which may not fit where the others do.
        lora: A LoRA's file, folder or Hub repository, or several, applied in every run at `lora_scale`.
        local_files_only: Download neither the model nor LPIPS's backbone.
        **settings: Passed to the pipeline's call, such as `height` or `num_inference_steps`.
    """
    specs = list(quantization) if isinstance(quantization, list | tuple) else [quantization]
    prompts = [prompts] if isinstance(prompts, str) else list(prompts)
    if not specs or not prompts:
        raise InputError("A comparison needs at least one quantization setting and one prompt.")
    if any(spec is None for spec in specs):
        raise InputError("None is not a setting to compare: BF16 is always run as the baseline.")
    # Mistakes should show now, not after minutes of BF16.
    configs = [as_config(spec) for spec in specs]
    loras = [{"source": _identity(source), "scale": scale} for source, scale in scaled_loras(lora, lora_scale)]
    check_sources(model, *(source for source, _ in scaled_loras(lora, lora_scale)))
    check_offload(offload)
    check_offload(baseline_offload)
    inputs = {
        "model": _identity(model),
        "prompts": prompts,
        "seed": seed,
        "settings": _describe(settings),
        "lora": loras[0] if len(loras) == 1 else loras or None,
    }
    if (kind := pipeline_class(model, local_files_only)) is not None:
        check_draws(kind)
        check_call(kind, settings)
    if not local_files_only:  # Planning may read configs and headers from the Hub.
        _check_baseline(model)
        for config in configs:
            preview(model, config)
    metrics = Metrics(local_files_only)

    def run(config: Spec | None, label: str, offload: str | None) -> Run:
        pipe = load_pipeline(
            model,
            config,
            lora=lora,
            lora_scale=lora_scale,
            local_files_only=local_files_only,
            automatic=offload is None,
        )
        result = record(pipe, label, prompts, seed, settings, offload)
        del pipe
        gc.collect()  # Offloading hooks and their modules refer to each other.
        torch.cuda.empty_cache()
        return result

    if baseline is None:
        reference = run(None, BASELINE_LABEL, baseline_offload or offload)
    elif (path := Path(baseline).expanduser()).exists():
        reference = load_baseline(path, inputs)
    else:
        path.parent.mkdir(parents=True, exist_ok=True)
        reference = run(None, BASELINE_LABEL, baseline_offload or offload)
        save_baseline(path, reference, inputs)

    scored, labels = [], list(map(_label, specs, configs))
    for number, (label, config) in enumerate(zip(labels, configs, strict=True), 1):
        candidate = run(config, label if labels.count(label) == 1 else f"{label} ({number})", offload)
        scored.append((candidate, metrics.score(candidate, reference)))
    return Comparison(inputs, reference, scored, metrics.lpips_obstacle)
