"""Times `calibrate` on FLUX.2-dev under a cap on GPU memory, on a CUDA GPU, with random weights.

    python examples/benchmark_calibration.py dev-quarter --cap 24 --steps 4 --work /tmp/benchmark

Running the prompts grows with the depth and the steps, and rounding with the depth. Gathering moments and measuring
layers for a size grow with the square of the depth.
"""

import argparse
import time
from pathlib import Path
from typing import Any

import random_pipelines
import torch
from benchmark import cap_memory

from diffusers_omni_quant import calibrate, report


def measure(model: str, work: Path, size: str | None, **call: Any) -> None:
    folder, start = random_pipelines.flux2_dev(work, model), time.perf_counter()
    pipeline = calibrate(folder, quant_type=None if size else "Q4_K_M", size=size, **call)
    elapsed, peak = time.perf_counter() - start, torch.cuda.max_memory_allocated() / 2**30
    count = sum("calibrated" in layer.note for layer in report(pipeline).components["transformer"].layers)
    print(f"| {model} | {size or 'Q4_K_M'} | {count} layers | {elapsed:.0f} s | {peak:.1f} GiB |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", choices=("dev", "dev-quarter"))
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
