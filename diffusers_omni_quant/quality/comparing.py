"""Run the baseline and each setting in turn, with one pipeline in memory at a time."""

from __future__ import annotations

import gc
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from ..errors import InputError
from ..planning.spec import Spec, as_config
from ..preview import preview
from .baseline import load_baseline, save_baseline
from .comparison import Comparison
from .metrics import SMALLEST_SIDE, Metrics
from .pipelines import check_offload, check_sources, load_pipeline
from .runs import Run, record

BASELINE_LABEL = "BF16"


def _label(spec: Spec, number: int) -> str:
    if isinstance(spec, Mapping):
        return json.dumps(dict(spec), ensure_ascii=False, default=str)
    return spec if isinstance(spec, str) else f"config {number}"


def _identity(source: str | os.PathLike[str]) -> str:
    """One spelling for a local path, so that a baseline is recognised from any working directory."""
    return str(Path(source).resolve() if Path(source).exists() else source)


def _describe(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings as they will read after a trip through JSON."""
    for side in ("height", "width"):
        if settings.get(side) is not None and settings[side] < SMALLEST_SIDE:
            raise InputError(f"The metrics need a {side} of at least {SMALLEST_SIDE} pixels, not {settings[side]}.")
    try:
        return json.loads(json.dumps(settings))
    except TypeError as error:
        raise InputError(f"Pipeline arguments must be plain data, and the noise comes from `seed`: {error}.") from None


def compare(
    model: str | os.PathLike[str],
    quantization: Spec | Sequence[Spec],
    prompts: str | Sequence[str],
    *,
    seed: int = 0,
    offload: str | None = None,
    baseline: str | os.PathLike[str] | None = None,
    baseline_offload: str | None = None,
    lora: str | os.PathLike[str] | None = None,
    lora_scale: float = 1.0,
    local_files_only: bool = False,
    **settings: Any,
) -> Comparison:
    """Draw the same prompts from the same noise in BF16 and under each setting, and measure the difference.

    Args:
        model: A text-to-image pipeline's folder or Hub repository.
        quantization: What `pipeline_config` takes, or a `PipelineQuantizationConfig`, or a list of those.
        prompts: One prompt or several.
        seed: Seeds the noise of every picture.
        offload: "model" or "sequential" CPU offloading for every run.
        baseline: A file for the BF16 run: read if it exists, written otherwise.
        baseline_offload: Offloading for the BF16 run alone, which may not fit where the others do.
        lora: A LoRA's file, folder or Hub repository, applied in every run at `lora_scale`.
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
    check_sources(model, lora)
    check_offload(offload)
    check_offload(baseline_offload)
    inputs = {
        "model": _identity(model),
        "prompts": prompts,
        "seed": seed,
        "settings": _describe(settings),
        "lora": None if lora is None else {"source": _identity(lora), "scale": lora_scale},
    }
    if not local_files_only:  # Planning may read configs and headers from the Hub.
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

    scored = []
    for number, (spec, config) in enumerate(zip(specs, configs, strict=True), 1):
        candidate = run(config, _label(spec, number), offload)
        scored.append((candidate, metrics.score(candidate, reference)))
    return Comparison(inputs, reference, scored, metrics.lpips_obstacle)
