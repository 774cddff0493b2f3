"""Times whole FLUX.2-dev requests at 1024x1024 on a CUDA GPU, with random weights and a cold kernel cache.

python examples/benchmarks/benchmark_pipeline.py fp8 --work /tmp/benchmark
"""

import argparse
import os
import tempfile
import time
from pathlib import Path
from typing import Any

import diffusers
import random_models
import random_pipelines
import torch
from random_models import DEVICE

from diffusers_omni_quant import GGUFConfig, pipeline_config

CASES = {
    "int8": "INT8 on both components, resident",
    "gguf-int8": "an INT8 encoder and a Q4_K transformer with INT8 products, resident",
    "fp8": "FP8 on both components, resident",
    "fp8-encoder": "an FP8 encoder and a BF16 transformer, with model offload",
    "gguf-fp8": "an FP8 encoder and a Q4_K transformer, resident",
}


def load(case: str, work: Path) -> Any:
    def packed(model: str) -> GGUFConfig:
        return GGUFConfig(random_models.gguf_file(model, "Q4_K", work), compute="int8" if "int8" in case else "exact")

    text_encoder = "int8" if "int8" in case else "fp8"
    transformer = packed("dev") if case.startswith("gguf") else None if case == "fp8-encoder" else case
    folder, offloaded = random_pipelines.flux2_dev(work), case == "fp8-encoder"
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    pipeline = diffusers.Flux2Pipeline.from_pretrained(
        folder,
        dtype=torch.bfloat16,
        device_map=None if offloaded else DEVICE,
        quantization_config=pipeline_config({"text_encoder": text_encoder, "transformer": transformer}),
    )
    if offloaded:
        pipeline.enable_model_cpu_offload(device=DEVICE)
    print(f"{CASES[case]}: loaded in {time.perf_counter() - start:.0f} s, peak {take_peak()}", flush=True)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def take_peak() -> str:
    peak = torch.cuda.max_memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    return f"{peak / 2**30:.1f} GiB"


def request(pipeline: Any, label: str, steps: int, side: int = 1024, **settings: Any) -> None:
    peaks = {}

    def after_step(pipeline: Any, step: int, timestep: Any, tensors: dict[str, Any]) -> dict[str, Any]:
        if step == steps - 1:
            peaks["transformer"] = take_peak()
        return tensors

    take_peak()
    start = time.perf_counter()
    with pipeline.text_encoder.register_forward_hook(lambda *_: peaks.update(text_encoder=take_peak())):
        (picture,) = pipeline(
            prompt="a red circle on blue",
            height=side,
            width=side,
            num_inference_steps=steps,
            callback_on_step_end=after_step,
            output_type="pt",
            **settings,
        ).images
    if not picture.isfinite().all() or picture.shape != (3, side, side):
        raise RuntimeError(f"The picture of shape {tuple(picture.shape)} is not what was asked for, or not finite.")
    print(
        f"{label}, {steps} steps: {time.perf_counter() - start:.2f} s, peaks {peaks | {'vae': take_peak()}}", flush=True
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("case", choices=CASES, help="; ".join(f"{name}: {text}" for name, text in CASES.items()))
    parser.add_argument("--work", type=Path, required=True, help="a folder for the generated checkpoints")
    parser.add_argument("--steps", type=int, default=50, help="steps of the timed request")
    parser.add_argument(
        "--first-costs", action="store_true", help="also time the first picture, size and prompt length"
    )
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA GPU")
    with tempfile.TemporaryDirectory() as os.environ["TRITON_CACHE_DIR"]:
        pipeline = load(arguments.case, arguments.work)
        if arguments.first_costs:
            for label, settings in {
                "picture": {},
                "784x784": {"side": 784},
                "77 tokens": {"max_sequence_length": 77},
            }.items():
                request(pipeline, f"first {label}", 1, **settings)
                request(pipeline, f"second {label}", 1, **settings)
        request(pipeline, "request", arguments.steps)


if __name__ == "__main__":
    main()
