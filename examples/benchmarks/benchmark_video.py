"""Times steps and whole requests of video models under sparse attention, on a CUDA GPU, with random weights.

    python examples/benchmarks/benchmark_video.py wan --frames 8 25 --requests 4 40

A frame has 4096 tokens, and a step repeats blocks up to the model's full depth. A request is Wan's, with 8 blocks:
81 frames of 480p with no guidance, from embeddings to decoded frames.
"""

import argparse
import functools
import inspect
import time
from collections.abc import Callable
from typing import Any

import diffusers
import random_calls
import random_models
import torch
from benchmark import TEXT_TOKENS, print_paths
from benchmark_blocks import print_heading, print_row
from random_models import DEVICE

from diffusers_omni_quant import quantize

SPECS = {"BF16": None, "FP8, sparse": {"method": "fp8", "attention": "sparse"}}
GRID, REQUEST = 64, {"height": 480, "width": 832, "num_frames": 81}


def model_of(name: str) -> Any:
    model = random_models.empty(name)
    state = {key: random_models.random_values(key, tensor.shape) for key, tensor in model.state_dict().items()}
    model.load_state_dict(state, assign=True)
    return model.to(DEVICE).eval()


def at_full_depth(model: Any) -> Any:
    blocks = max((each for each in model.children() if isinstance(each, torch.nn.ModuleList)), key=len)
    depth = inspect.signature(type(model)).parameters["num_layers"].default
    blocks.extend([blocks[-1]] * (depth - len(blocks)))
    return model


def step_of(model: Any, frames: int) -> Callable[[], object]:
    call = random_calls.call_for(model, random_calls.Sizes(1, GRID, TEXT_TOKENS, frames, DEVICE, torch.bfloat16))
    return functools.partial(model, **call)


def pipeline_of(spec: dict[str, str] | None) -> Any:
    vae, scheduler = diffusers.AutoencoderKLWan().to(DEVICE, torch.bfloat16), diffusers.UniPCMultistepScheduler()
    pipe = diffusers.WanPipeline(None, None, vae, scheduler, model_of("wan"))
    pipe.set_progress_bar_config(disable=True)
    return quantize(pipe, spec) if spec else pipe


def request_of(pipe: Any, steps: int, **changes: Any) -> Callable[[], object]:
    prompt = torch.randn(1, TEXT_TOKENS, pipe.transformer.config.text_dim, device=DEVICE)
    call = {"num_inference_steps": steps, "guidance_scale": 1.0, "output_type": "pt", **REQUEST, **changes}
    return functools.partial(pipe, prompt_embeds=prompt, **call)


def seconds(call: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    call()
    torch.cuda.synchronize()
    return time.perf_counter() - start


@torch.no_grad()
def measure(name: str, frames: list[int], requests: list[int]) -> None:
    baselines: dict[str, float] = {}
    for setting, spec in SPECS.items():
        model = at_full_depth(quantize(model_of(name), spec) if spec else model_of(name))
        calls = {f"A step of {count} frames": step_of(model, count) for count in frames}
        if requests:
            pipe = pipeline_of(spec)
            request_of(pipe, 2)()
            calls |= {f"A request of {count} steps": request_of(pipe, count) for count in requests}
        for label, call in calls.items():
            if "request" not in label:
                call()
            elapsed = seconds(call)
            print_row(label, setting, f"{elapsed:.3f}", f"{baselines.setdefault(label, elapsed) / elapsed:.2f}")
        print_paths(model)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", choices=("wan", "minimax-h3", "ltx2"))
    parser.add_argument("--frames", nargs="+", type=int, default=[8])
    parser.add_argument("--requests", nargs="+", type=int, default=[], metavar="STEPS")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA GPU")
    print_heading("Call", "Setting", "Seconds", "Speed")
    measure(arguments.model, arguments.frames, arguments.requests)


if __name__ == "__main__":
    main()
