"""Times `calibrate` on FLUX.2-dev under a cap on GPU memory, on a CUDA GPU, with random weights.

    python examples/benchmarks/benchmark_calibration.py dev --cap 24 --steps 1 --work /tmp/benchmark

Running the prompts grows with the steps, and so does gathering moments, up to four steps. dev-eighth has an eighth of
the blocks of both models. The calls that gather moments, and that measure layers for a size, grow with the square of
the depth, and the rest with the depth.
"""

import argparse
import contextlib
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import random_pipelines
import torch
from benchmark import cap_memory

from diffusers_omni_quant import calibrate, report
from diffusers_omni_quant.calibration import model, moments, pipeline, sensitivity

# Each transformer's encoder, and the layers of it that are read.
ENCODERS = {"dev": ("mistral", (10, 20, 30)), "dev-eighth": ("mistral-eighth", (2, 3, 4))}
STAGES = {
    "loading": (pipeline, "load_pipeline"),
    "prompts": (pipeline, "_sample"),
    "moments": (moments, "_gather"),
    "measuring": (sensitivity.Probe, "sensitivity"),
    "rounding": (model, "calibrated"),
}


def timed(function: Callable[..., Any], stage: str, seconds: Counter[str]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        start, result = time.perf_counter(), function(*args, **kwargs)
        torch.cuda.synchronize()
        seconds[stage] += time.perf_counter() - start
        return result

    return call


def measure(name: str, work: Path, size: str | None, **call: Any) -> None:
    encoder, call["text_encoder_out_layers"] = ENCODERS[name]
    folder, start, seconds = random_pipelines.flux2_dev(work, name, encoder), time.perf_counter(), Counter()
    with contextlib.ExitStack() as meters:
        for stage, (owner, function) in STAGES.items():
            meters.enter_context(mock.patch.object(owner, function, timed(getattr(owner, function), stage, seconds)))
        pipe = calibrate(folder, quant_type=None if size else "Q4_K_M", size=size, **call)
    elapsed, peak = time.perf_counter() - start, torch.cuda.max_memory_allocated() / 2**30
    count = sum("calibrated" in layer.note for layer in report(pipe).components["transformer"].layers)
    stages = ", ".join(f"{stage} {each:.0f} s" for stage, each in seconds.items())
    print(f"| {name} | {size or 'Q4_K_M'} | {count} layers | {elapsed:.0f} s: {stages} | {peak:.1f} GiB |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", choices=ENCODERS)
    parser.add_argument("--size", help="plan for this size, in place of Q4_K_M")
    parser.add_argument("--cap", type=int, default=24, help="in GiB")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--work", type=Path, required=True, help="a folder for the generated checkpoints")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA GPU")
    cap_memory(arguments.cap)
    measure(arguments.model, arguments.work, arguments.size, num_inference_steps=arguments.steps)


if __name__ == "__main__":
    main()
