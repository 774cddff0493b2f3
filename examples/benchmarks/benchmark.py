"""Times one forward pass of a model at its real size under each variant, on a CUDA GPU, with random weights.

    python examples/benchmarks/benchmark.py dev bf16 fp8 Q4_K Q4_K+fp8 --work /tmp/benchmark

A variant is bf16, int8, fp8, a GGUF type, a file of ComfyUI's with INT8 products (comfy-int8, comfy-w4a8, comfy-nvfp4)
or a peer (torchao, torchao-int8, layerwise, diffusers-gguf, comfy-kitchen). It takes any of +int8 or +fp8 (`compute`),
+online (quantize at load), +portable (the kernels of cards other than Hopper), +unfused, +attention (in 8 bits), +trim,
+lora, +compile, +untuned (torchao leaves Inductor's settings alone), +cap8 (streamed group offload under 8 GiB),
+shapes and +profile. Speeds are relative to the first variant. Ours are loaded by a plain `from_pretrained`.
"""

import argparse
import contextlib
import gc
import re
import statistics
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import comfy_files
import diffusers
import random_calls
import random_models
import torch
import transformers
from random_models import DEVICE

from diffusers_omni_quant import FP8Config, GGUFConfig, INT8Config, ggml, report
from diffusers_omni_quant.kernels import fp8_gemm, tiles

SHAPES = [(1024, 1), (512, 1), (2048, 1), (1024, 4)]  # Picture side and batch size. Only +shapes times all.
TEXT_TOKENS = 512
VIDEO_FRAMES = 8  # Of 4096 tokens each: as many tokens as 81 frames of 480p.
PEERS = ("torchao", "torchao-int8", "layerwise", "diffusers-gguf", "comfy-kitchen")
KINDS = ("bf16", "int8", "fp8", *PEERS, *comfy_files.FORMATS, *ggml.ENCODABLE)
FLAG = re.compile(r"int8|fp8|portable|online|unfused|attention|trim|lora|compile|untuned|cap\d+|shapes|profile")


def known_variant(variant: str) -> str:
    kind, *flags = variant.split("+")
    if kind not in KINDS:
        raise argparse.ArgumentTypeError(f"unknown variant {kind!r}; choose from {', '.join(KINDS)}")
    if unknown := [flag for flag in flags if not FLAG.fullmatch(flag)]:
        raise argparse.ArgumentTypeError(f"unknown +{unknown[0]}; --help lists the switches")
    return variant


def inputs(model: Any, side: int, batch: int) -> dict[str, Any]:
    sizes = random_calls.Sizes(batch, side // 16, TEXT_TOKENS, VIDEO_FRAMES, DEVICE, torch.bfloat16)
    return random_calls.call_for(model, sizes)


def write_files(name: str, kind: str, flags: list[str], work: Path) -> tuple[Path, Path | None]:
    """The BF16 checkpoint's folder, and the single file if the variant reads one."""
    ggml_type = "Q4_K" if kind == "diffusers-gguf" else kind
    reads_gguf = ggml_type in ggml.ENCODABLE and "online" not in flags
    folder = random_models.checkpoint(name, work / name)
    if kind in comfy_files.FORMATS:
        return folder, comfy_files.file(name, kind, work)
    return folder, random_models.gguf_file(name, ggml_type, work) if reads_gguf else None


def cap_memory(gib: int) -> None:
    torch.cuda.set_per_process_memory_fraction(gib * 2**30 / torch.cuda.get_device_properties(0).total_memory)


def is_block_linear(module: torch.nn.Module, path: str) -> bool:
    return isinstance(module, torch.nn.Linear) and "blocks" in path


def load(model_class: Any, folder: Path, file: Path | None, kind: str, flags: list[str]) -> Any:
    options = {"dtype": torch.bfloat16, "use_safetensors": False}
    caps = [int(flag.removeprefix("cap")) for flag in flags if flag.startswith("cap")]
    if caps:
        cap_memory(caps[0])
    switches = {"fused": "unfused" not in flags, "trim": "trim" in flags}
    switches["attention"] = "int8" if "attention" in flags else None
    if kind == "diffusers-gguf":
        config = diffusers.GGUFQuantizationConfig(compute_dtype=torch.bfloat16)
        return model_class.from_single_file(
            str(file), config=str(folder), quantization_config=config, torch_dtype=torch.bfloat16, device=DEVICE
        )
    if kind in ("int8", "fp8"):
        options["quantization_config"] = (INT8Config if kind == "int8" else FP8Config)(**switches)
    elif kind in comfy_files.FORMATS:
        options["quantization_config"] = INT8Config(weights=file, **switches)
    elif kind in ggml.ENCODABLE:
        source = {"gguf_model": file} if file else {"quant_type": kind}
        compute = next((flag for flag in flags if flag in ("int8", "fp8")), "exact")
        options["quantization_config"] = GGUFConfig(**source, compute=compute, **switches)
    model = model_class.from_pretrained(folder, device_map=None if caps else DEVICE, **options)

    if kind.startswith("torchao"):
        from torchao import quantization as torchao

        is_tuned = "untuned" not in flags
        if kind == "torchao-int8":
            config = torchao.Int8DynamicActivationInt8WeightConfig(set_inductor_config=is_tuned)
        else:
            config = torchao.Float8DynamicActivationFloat8WeightConfig(
                granularity=torchao.PerRow(), set_inductor_config=is_tuned
            )
        torchao.quantize_(model, config, filter_fn=is_block_linear)
    if kind == "comfy-kitchen":
        for path, module in model.named_modules():
            if is_block_linear(module, path):
                comfy_files.use_own_layer(module)
    if kind == "layerwise":
        model.enable_layerwise_casting(storage_dtype=torch.float8_e4m3fn, compute_dtype=torch.bfloat16)
    if caps:
        model.enable_group_offload(
            torch.device(DEVICE), offload_type="block_level", num_blocks_per_group=1, use_stream=True
        )
    return model


def add_lora(model: Any) -> None:
    from peft import LoraConfig

    targets = [path for path, module in model.named_modules() if is_block_linear(module, path)]
    model.add_adapter(LoraConfig(r=64, lora_alpha=32, target_modules=targets, init_lora_weights=False))


def seconds(model: Any, call: dict[str, Any], steps: int = 1) -> float:
    """The mean time of `steps` steps that are queued at once."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(steps):
        model(**call)
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / steps


def print_profile(model: Any, call: dict[str, Any]) -> None:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        seconds(model, call)
    events = sorted(profile.key_averages(), key=lambda event: -event.device_time_total)
    print(f"    {sum(event.device_time_total for event in events) / 1e3:6.1f} ms in all kernels")
    for event in events[:14]:
        print(f"    {event.device_time_total / 1e3:6.1f} ms x{event.count:<4} {event.key[:70]}")


def print_paths(model: Any) -> None:
    """What the figures were measured on, so that a fallback cannot pass for the fast path."""
    described = report(model).components["model"]
    kernels = {layer.kernel for layer in described.layers} - {"torch", ""}
    forwards = set()
    for block in described.blocks:
        forward = "fused blocks" if block.fused else "compiled blocks" if block.compiled else "stock forward"
        forwards.add(f"{forward} ({block.note})".removesuffix(" ()"))
    if kernels:
        print(f"    ran as: {'; '.join(sorted(kernels) + sorted(forwards))}")


@torch.no_grad()
def measure(name: str, variant: str, work: Path, repeats: int, baselines: dict[tuple[int, int], float]) -> None:
    kind, *flags = variant.split("+")
    model_class, files = type(random_models.empty(name)), write_files(name, kind, flags, work)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    model = load(model_class, *files, kind, flags)
    torch.cuda.synchronize()
    loading = f"load {time.perf_counter() - start:.0f} s, {torch.cuda.max_memory_allocated() / 2**20:,.0f} MiB"
    if "lora" in flags:
        add_lora(model)
    if "compile" in flags:
        torch.compiler.reset()
        model.compile_repeated_blocks(fullgraph=True)

    for index, shape in enumerate(SHAPES if "shapes" in flags else SHAPES[:1]):
        call = inputs(model, *shape)
        first = seconds(model, call)
        torch.cuda.reset_peak_memory_stats()
        step = statistics.median(seconds(model, call) for _ in range(3 if index else repeats))
        speed, peak = baselines.setdefault(shape, step) / step, torch.cuda.max_memory_allocated() / 2**20
        print(
            f"| {name} | {variant} | {shape[0]}x{shape[1]} | {step * 1e3:.1f} ms | {speed:.2f} | {peak:,.0f} MiB "
            f"| first {first:.1f} s | {'' if index else loading} |",
            flush=True,
        )
        if "profile" in flags and not index:
            print_profile(model, call)
    output = model(**inputs(model, *SHAPES[0]))
    if not (output.hidden_states[30] if name == "mistral" else output[0][0]).isfinite().all():
        raise RuntimeError("The output is not finite.")
    print_paths(model)


@contextlib.contextmanager
def as_on_another_card() -> Iterator[None]:
    """Both products and attention take their portable kernels. The products' tiles are chosen on first use."""
    with (
        mock.patch.object(tiles, "is_hopper", lambda device: False),
        mock.patch.object(fp8_gemm, "has_torch_product", lambda device: False),
    ):
        yield


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", choices=random_models.MODELS)
    parser.add_argument("variants", nargs="+", type=known_variant)
    parser.add_argument("--work", type=Path, required=True, help="a folder for the generated checkpoints")
    parser.add_argument("--repeats", type=int, default=21)
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA GPU")
    for library in (diffusers, transformers):
        library.utils.logging.disable_progress_bar()
    baselines: dict[tuple[int, int], float] = {}
    failed = False
    for variant in arguments.variants:
        try:
            with as_on_another_card() if "+portable" in variant else contextlib.nullcontext():
                measure(arguments.model, variant, arguments.work, arguments.repeats, baselines)
        except Exception:  # One variant that does not fit or install should not cost the others' figures.
            print(f"| {arguments.model} | {variant} | failed |\n{traceback.format_exc(limit=-4)}", flush=True)
            failed = True
        gc.collect()
        torch.cuda.set_per_process_memory_fraction(1.0)
    raise SystemExit(failed)


if __name__ == "__main__":
    main()
