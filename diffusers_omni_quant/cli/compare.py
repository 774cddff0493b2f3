"""Measure what quantization costs in quality and gains in time and memory.

Draws the same prompts from the same noise in BF16 and under each setting:

  omni-quant compare black-forest-labs/FLUX.2-dev --quantization fp8 Q4_K_M \\
      --prompts-file prompts.txt --baseline-offload model --max-lpips 0.15
"""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from typing import Any

from ..common.errors import InputError
from ..comparison import compare
from ..comparison.result import DATA_FILE, SHEET_FILE, Comparison
from ..pipeline.opening import OFFLOAD_MODES, checked_pipeline, load_pipeline
from . import options as flags
from .model import resolve_model, spec_with_files
from .output import GATE_FAILED, SUCCESS, check_writable, complain, show


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=flags.MODEL_HELP)
    flags.add_prompts(parser)
    flags.add_seed(parser)
    parser.add_argument(
        "--max-lpips", type=flags.number, metavar="X", help="exit with 3 unless every picture's LPIPS is at most X"
    )
    parser.add_argument(
        "--baseline", type=flags.path, metavar="FILE", help="the BF16 run: read if FILE exists, written otherwise"
    )
    parser.add_argument("--baseline-offload", choices=OFFLOAD_MODES, help="offloading for the BF16 run alone")
    flags.add_out(parser, "DIR", f"where {SHEET_FILE} and {DATA_FILE} go", default="comparison")
    flags.add_quantization(parser, several=True)
    flags.add_pipeline(parser)


def check_out(options: Namespace) -> None:
    for name in (SHEET_FILE, DATA_FILE):
        check_writable(options.out / name, options.overwrite)


def deliver(options: Namespace, comparison: Comparison, *notes: str) -> None:
    comparison.save(options.out, overwrite=options.overwrite)
    written = f"Wrote {options.out / SHEET_FILE} and {options.out / DATA_FILE}"
    show(options, comparison.to_dict(), comparison, *notes, written)


def _gate_failures(data: dict[str, Any], limit: float) -> Iterator[str]:
    if data["lpips_unavailable"]:
        yield f"LPIPS was not measured: {data['lpips_unavailable']}."
        return
    for run in data["runs"]:
        for score in run["scores"]:
            if not score["lpips"] <= limit:  # Written so that NaN fails.
                yield f"{run['label']} has LPIPS {score['lpips']:.4f}, above {limit:g}, on {score['prompt']!r}."


def run(options: Namespace) -> int:
    if not (prompts := flags.prompts(options)):
        raise InputError("Give --prompt or --prompts-file.")
    if not (specs := flags.specs(options)):
        raise InputError("Give at least one setting to compare with BF16, such as --quantization fp8.")
    check_out(options)
    memory = flags.memory(options)
    resolve_model(options)
    checked_pipeline(options.model, settings := flags.settings(options))
    model, dtype = options.model, flags.DTYPES[options.dtype]
    comparison = compare(
        load_pipeline(model, spec_with_files(options, None), dtype=dtype, call=settings) if options.file else model,
        specs,
        prompts,
        seed=options.seed,
        offload=options.offload,
        baseline=options.baseline,
        baseline_offload=options.baseline_offload,
        dtype=dtype,
        device=options.device,
        **memory,
        **flags.lora(options),
        **settings,
    )
    deliver(options, comparison)
    failures = [] if options.max_lpips is None else list(_gate_failures(comparison.to_dict(), options.max_lpips))
    for failure in failures:
        complain(f"--max-lpips failed: {failure}")
    return GATE_FAILED if failures else SUCCESS
