"""Times 4-step requests of a whole pipeline under hard caps on GPU memory, on a CUDA GPU, with random weights.

    python examples/benchmarks/benchmark_placement.py dev Q4_K 24 12 8 8x2048 78 --work /tmp/benchmark

Each case is a cap in GiB, with a picture's side if that is not the default. The pipeline is loaded for the first
case with device_map="auto", and placed for each later one with fit().
"""

import argparse
import statistics
import time
from pathlib import Path
from typing import Any

import diffusers
import PIL.Image
import psutil
import random_models
import random_pipelines
import torch
from benchmark import cap_memory
from diffusers.hooks import apply_group_offloading
from random_models import DEVICE

from diffusers_omni_quant import GGUFConfig, fit, pipeline_config, report

STEPS, GIB = 4, 2**30
PIPELINES = {
    "dev": (random_pipelines.flux2_dev, {"height": 1024, "width": 1024}),
    "small": (lambda work: random_pipelines.flux2_dev(work, "small", "mistral-small"), {"height": 1024, "width": 1024}),
    "edit": (random_pipelines.qwen_image_edit, {"image": PIL.Image.radial_gradient("L").convert("RGB")}),
    "wan": (random_pipelines.wan, {"height": 480, "width": 832, "num_frames": 81, "guidance_scale": 1.0}),
}


def case(text: str) -> tuple[int, dict[str, int]]:
    gib, _, side = text.partition("x")
    return int(gib), {"height": int(side), "width": int(side)} if side else {}


def load(arguments: argparse.Namespace, **placement: Any) -> Any:
    folder, spec = PIPELINES[arguments.pipeline][0](arguments.work), arguments.setting
    if spec == "Q4_K":
        spec = {
            name: GGUFConfig(random_models.gguf_file(model, spec, arguments.work), compute="int8")
            for name, model in (("transformer", "dev"), ("text_encoder", "mistral"))
        }
    start = time.perf_counter()
    pipeline = diffusers.DiffusionPipeline.from_pretrained(
        folder, dtype=torch.bfloat16, quantization_config=pipeline_config(spec), **placement
    )
    print(f"loaded in {time.perf_counter() - start:.0f} s", flush=True)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def group_offload(pipeline: Any) -> None:
    device = torch.device(DEVICE)
    pipeline.transformer.enable_group_offload(device, num_blocks_per_group=1, use_stream=True)
    apply_group_offloading(pipeline.text_encoder, device, offload_type="leaf_level", use_stream=True)
    pipeline.vae.to(device)


def request(pipeline: Any, settings: dict[str, Any]) -> tuple[torch.Tensor, float, float]:
    """The output, the request's time, and the time of its last step."""
    marks = [time.perf_counter()]

    def after_step(pipeline: Any, step: int, timestep: Any, tensors: dict[str, Any]) -> dict[str, Any]:
        tensors["latents"].sum().item()  # Waiting for the whole device would also wait for the next step's weights.
        marks.append(time.perf_counter())
        return tensors

    output = pipeline(
        prompt="a red circle on blue",
        num_inference_steps=STEPS,
        generator=torch.Generator().manual_seed(0),
        callback_on_step_end=after_step,
        output_type="pt",
        **settings,
    )[0].cpu()
    return output, time.perf_counter() - marks[0], marks[-1] - marks[-2]


def measure(pipeline: Any, label: str, settings: dict[str, Any], repeats: int) -> torch.Tensor:
    torch.cuda.reset_peak_memory_stats()
    runs = [request(pipeline, settings) for _ in range(1 + repeats)]
    total, step = (statistics.median(run[i] for run in runs[1:] or runs) for i in (1, 2))
    components = report(pipeline).components
    print(
        f"| {label} | request {total:.2f} s, first {runs[0][1]:.1f} s | step {step * 1e3:.0f} ms "
        f"| GPU {torch.cuda.max_memory_reserved() / GIB:.1f} GiB | host {psutil.Process().memory_info().rss / GIB:.1f} "
        f"GiB | streamed {components['transformer'].streamed_bytes / GIB:.1f} GiB | {components['vae'].note} |",
        flush=True,
    )
    if not runs[-1][0].isfinite().all():
        raise RuntimeError("The output is not finite.")
    return runs[-1][0]


def measure_switch(pipelines: list[Any], settings: dict[str, Any]) -> None:
    for pipeline in pipelines * 2:  # The first switch makes each one's copy in CPU memory.
        request(pipeline, settings)
    runs = [[request(pipeline, settings)[1] for _ in range(2)] for pipeline in pipelines * 2]
    switched, again = map(statistics.median, zip(*runs, strict=True))
    print(f"    a request takes {again * 1e3:.0f} ms, and {switched * 1e3:.0f} ms after the other pipeline's")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pipeline", choices=PIPELINES)
    parser.add_argument("setting", choices=("int8", "fp8", "Q4_K"), help="Q4_K is for dev, and has INT8 products")
    parser.add_argument("cases", nargs="+", type=case)
    parser.add_argument("--work", type=Path, required=True, help="a folder for the generated checkpoints")
    parser.add_argument("--host", help="a limit on the weights in host memory, such as 12GiB")
    parser.add_argument(
        "--place",
        choices=("auto", "fit", "cuda", "group"),
        default="auto",
        help="how the first case starts: placed as it loads, fitted from the host or the GPU, or under group offload",
    )
    parser.add_argument("--switch", action="store_true", help="also take turns with a second such pipeline")
    parser.add_argument("--repeats", type=int, default=3, help="timed requests after the first")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA GPU")
    pipeline, first = None, None
    for gib, size in arguments.cases:
        limits = {0: gib * GIB} | ({"cpu": arguments.host} if arguments.host else {})
        if pipeline is None and arguments.place == "cuda":
            pipeline = load(arguments, device_map="cuda")
        cap_memory(gib)
        if pipeline is None and arguments.place == "auto":
            pipeline = load(arguments, device_map="auto", max_memory=limits)
        else:
            pipeline = pipeline or load(arguments)
            start = time.perf_counter()
            group_offload(pipeline) if arguments.place == "group" else fit(pipeline, limits)
            torch.cuda.synchronize()
            print(f"placed in {time.perf_counter() - start:.1f} s")
        label = f"{arguments.pipeline} {arguments.setting}, {gib} GiB {size or ''}"
        output = measure(pipeline, label, PIPELINES[arguments.pipeline][1] | size, 0 if size else arguments.repeats)
        if arguments.switch:
            measure_switch([pipeline, fit(load(arguments), limits)], PIPELINES[arguments.pipeline][1] | size)
        if first is None:
            first = output
        elif not size:
            print(f"    the same bits as in the first case: {torch.equal(output, first)}")


if __name__ == "__main__":
    main()
