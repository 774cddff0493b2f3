"""Times quantized steps beside BF16's at 1024x1024, on a CUDA GPU, with random weights that need no files.

    python examples/benchmarks/benchmark_steps.py anima ideogram4 --compiled-baseline
    python examples/benchmarks/benchmark_steps.py request

`request` is a whole 4-step request of FLUX.2-klein 9B. The large blocks of a stack share their weights, which are too
large for the GPU's cache all the same.
"""

import argparse
import copy
import functools
import statistics
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import benchmark
import benchmark_start
import benchmark_vae
import diffusers
import random_models
import torch
import transformers

from diffusers_omni_quant import miniature, quantize, report

SIDE = 1024
_LARGE_BLOCK = 10**8  # Bytes.


def shorten(model: Any) -> dict[str, int]:
    """Keep five blocks of each long stack, and return the lengths. A UNet stays whole."""
    stacks = {name: each for name, each in model.named_modules() if isinstance(each, torch.nn.ModuleList)}
    lengths = {name: len(stack) for name, stack in stacks.items() if len(stack) > 7 and name.count(".") < 2}
    for name in lengths:
        del stacks[name][4:-1]
    return lengths


def lengthen(model: Any, lengths: dict[str, int]) -> None:
    for name, length in lengths.items():
        stack = model.get_submodule(name)
        weights = list(stack[1].parameters())
        shared = weights if sum(weight.nbytes for weight in weights) > _LARGE_BLOCK else []
        while len(stack) < length:
            stack.insert(1, copy.deepcopy(stack[1], {id(weight): weight for weight in shared}))


def milliseconds(call: Callable[[], Any], warm_ups: int, repeats: int) -> float:
    for _ in range(warm_ups):
        call()
    return statistics.median(benchmark.seconds(call, {}) for _ in range(repeats)) * 1e3


def paths(model: Any) -> dict[str, int]:
    """What the figures were measured on, so that a fallback cannot pass for the fast path."""
    blocks = report(model).components["model"].blocks
    kinds = ("fused", "compiled", "replayed")
    return dict(Counter(" ".join([*(k for k in kinds if getattr(each, k)), each.note]).strip() for each in blocks))


def compile_like(dense: Any, quantized: Any) -> None:
    for block in report(quantized).components["model"].blocks:
        if block.compiled:
            dense.get_submodule(block.name).compile(fullgraph=True)


def quantized(dense: Any, setting: str, lengths: dict[str, int]) -> Any:
    kind = setting.removesuffix("+lora")
    model = quantize(copy.deepcopy(dense), kind)
    lengthen(model, lengths)
    if kind != setting:
        benchmark.add_lora(model)
    return model


@torch.no_grad()
def step(name: str, settings: Sequence[str], repeats: int, compiled_baseline: bool = False) -> None:
    lengths = shorten(empty := random_models.empty(name))
    dense = random_models.filled(empty)
    models, call = {each: quantized(dense, each, lengths) for each in settings}, benchmark.inputs(dense, SIDE, 1)
    lengthen(dense, lengths)
    firsts = {}
    for setting, ours in models.items():
        start, firsts[setting] = time.perf_counter(), ours(**call)[0]
        print(f"| {name} | {setting}, the first call | {time.perf_counter() - start:.1f} s |", flush=True)
    dense(**call)
    if compiled_baseline:
        compile_like(compiled := copy.deepcopy(dense), ours)
        compiled(**call)
    slow = milliseconds(lambda: dense(**call), 1, repeats)
    for setting, ours in models.items():
        fast = milliseconds(functools.partial(ours, **call), 4, repeats)
        if not torch.equal(ours(**call)[0][0], firsts[setting][0]):
            raise RuntimeError("The last result differs from the first.")
        print(f"| {name} | BF16 {slow:.1f} ms | {setting} {fast:.1f} ms | {slow / fast:.2f} | {paths(ours)} |")
    if compiled_baseline:
        fast = milliseconds(lambda: compiled(**call), 1, repeats)
        print(f"| {name} | BF16, blocks compiled {fast:.1f} ms | {slow / fast:.2f} |", flush=True)


def request(repeats: int) -> None:
    models = benchmark_start.klein()
    lengths = {name: shorten(model) for name, model in models.items()}
    dense = diffusers.Flux2KleinPipeline(
        **{name: random_models.filled(model) for name, model in models.items()},
        vae=benchmark_vae.build("flux2"),
        tokenizer=transformers.AutoTokenizer.from_pretrained(miniature.PATH / "tokenizer"),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler.from_pretrained(miniature.PATH / "scheduler"),
        is_distilled=True,
    )
    dense.set_progress_bar_config(disable=True)
    ours = quantize(copy.deepcopy(dense), "int8")
    for pipe in (dense, ours):
        for name in models:
            lengthen(getattr(pipe, name), lengths[name])
    call = {"prompt": "a red circle on blue", "height": SIDE, "width": SIDE, "num_inference_steps": 4}
    for pipe in (dense, ours):
        pipe(**call)
    slow, fast = milliseconds(lambda: dense(**call), 0, repeats), milliseconds(lambda: ours(**call), 4, repeats)
    ran_as = {name: paths(getattr(ours, name)) for name in (*models, "vae")}
    print(f"| request | BF16 {slow:.0f} ms | INT8 {fast:.0f} ms | {slow / fast:.2f} | {ran_as} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="+", choices=[*random_models.MODELS, "request"])
    parser.add_argument("--settings", nargs="+", default=["int8"], help="such as fp8, Q4_K or int8+lora")
    parser.add_argument("--compiled-baseline", action="store_true", help="also time BF16 with the same blocks compiled")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA GPU")
    for case in arguments.cases:
        if case == "request":
            request(arguments.repeats)
        else:
            step(case, arguments.settings, arguments.repeats, arguments.compiled_baseline)


if __name__ == "__main__":
    main()
