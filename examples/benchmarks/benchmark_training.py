"""Times an iteration of LoRA training at a model's real size, on a CUDA GPU, with random weights.

    python examples/benchmarks/benchmark_training.py klein-4b bf16 nf4 int8 fp8 Q4_K

A variant is bf16, nf4 (bitsandbytes), int8, fp8 or a GGUF type, with any of +unfused, +profile and +cap12 (streamed
under a hard cap of 12 GiB). Every linear layer of every block has a float32 adapter of rank 16. An iteration is one
1024x1024 picture under autocast, with gradient checkpointing and a step of fused AdamW.
Speeds are relative to the first variant.
"""

import argparse
import gc
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import diffusers
import random_models
import torch
from benchmark import cap_memory, inputs, is_block_linear, print_paths
from diffusers.training_utils import cast_training_params
from peft import LoraConfig
from random_models import DEVICE

from diffusers_omni_quant import FP8Config, GGUFConfig, INT8Config, fit, ggml, quantize

RANK = 16
WARM_UP = 3  # Kernels are compiled in the first iteration, and CUDA graphs are captured in the third.


def build(name: str, kind: str, fused: bool = True) -> Any:
    if kind == "nf4":
        config = diffusers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16
        )
        with tempfile.TemporaryDirectory() as folder:
            options = {"dtype": torch.bfloat16, "use_safetensors": False, "quantization_config": config}
            return type(random_models.empty(name)).from_pretrained(
                random_models.checkpoint(name, Path(folder)), device_map=DEVICE, **options
            )
    model = random_models.empty(name)
    weights = {key: random_models.random_values(key, each.shape) for key, each in model.state_dict().items()}
    model.load_state_dict(weights, assign=True)
    del weights
    model.to(DEVICE)
    if kind in ("int8", "fp8"):
        quantize(model, (INT8Config if kind == "int8" else FP8Config)(fused=fused))
    elif kind != "bf16":
        quantize(model, GGUFConfig(quant_type=kind, compute="int8", fused=fused))
    return model


def iteration_of(model: Any, side: int = 1024) -> Callable[[], None]:
    targets = [path for path, module in model.named_modules() if is_block_linear(module, path)]
    model.requires_grad_(False).add_adapter(LoraConfig(r=RANK, lora_alpha=RANK, target_modules=targets))
    cast_training_params(model, torch.float32)
    model.train().enable_gradient_checkpointing()
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 1e-4, fused=True)
    call = inputs(model, side, 1)

    def iteration() -> None:
        with torch.autocast(DEVICE, torch.bfloat16):
            prediction = model(**call, return_dict=False)[0][0]
        prediction.float().square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return iteration


def seconds(iteration: Callable[[], None]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    iteration()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def print_profile(iteration: Callable[[], None], count: int = 20) -> None:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        seconds(iteration)
    events = sorted(profile.key_averages(), key=lambda event: -event.device_time_total)
    print(f"    {sum(event.device_time_total for event in events) / 1e3:6.1f} ms in all kernels")
    for event in events[:count]:
        print(f"    {event.device_time_total / 1e3:6.1f} ms x{event.count:<4} {event.key[:140]}")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", choices=random_models.MODELS)
    parser.add_argument("variants", nargs="+")
    parser.add_argument("--side", type=int, default=1024, help="of the picture, in pixels")
    parser.add_argument("--iterations", type=int, default=5, help="the median of this many is given")
    options = parser.parse_args(arguments)
    variants = [variant.split("+") for variant in options.variants]
    for kind, *flags in variants:
        if kind not in ("bf16", "nf4", "int8", "fp8", *ggml.ENCODABLE) or set(flags) - {"unfused", "profile", "cap12"}:
            parser.error(f"unknown variant {'+'.join((kind, *flags))!r}; --help lists them")
    baseline = None
    for kind, *flags in variants:
        model = build(options.model, kind, fused="unfused" not in flags)
        if "cap12" in flags:
            model.cpu()
            torch.cuda.empty_cache()
            cap_memory(12)
            fit(model)
        iteration = iteration_of(model, options.side)
        first = sum(seconds(iteration) for _ in range(WARM_UP))
        torch.cuda.reset_peak_memory_stats()
        median = statistics.median(seconds(iteration) for _ in range(options.iterations))
        baseline, peak = baseline or median, torch.cuda.max_memory_allocated() / 2**30
        label = "+".join((kind, *flags))
        print(f"{label}: {median * 1e3:.0f} ms, speed {baseline / median:.2f}, {peak:.1f} GiB, warm-up {first:.1f} s")
        if kind not in ("bf16", "nf4"):
            print_paths(model)
        if "profile" in flags:
            print_profile(iteration)
        del model, iteration
        gc.collect()
        torch.cuda.set_per_process_memory_fraction(1.0)


if __name__ == "__main__":
    main()
