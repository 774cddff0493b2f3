"""Times loads of FLUX.2-klein 9B beside plain diffusers in BF16, on a CUDA GPU, with random weights.

    python examples/benchmarks/benchmark_start.py --work /dev/shm/benchmark --disk /tmp/benchmark

Each row runs in a process of its own, forked after the imports. With `--work` in memory, the disk plays no part.
The kernels that a load compiles are in Triton's cache, but for the first picture's row.
All the rows together take about 120 GiB of memory, and 17 GiB of `--disk`.
"""

import os

os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # Or asking whether there is a GPU rules out forking.

import argparse
import functools
import gc
import json
import multiprocessing
import shutil
import tempfile
import time
from collections.abc import Callable, Collection
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import diffusers
import random_models
import torch
import transformers
from accelerate import init_empty_weights
from diffusers import Flux2KleinPipeline, Flux2Pipeline
from huggingface_hub import constants
from random_models import DEVICE, first_block, random_values

from diffusers_omni_quant import FP8Config, GGUFConfig, INT8Config, miniature, pipeline_config
from diffusers_omni_quant.fusion import fuse_blocks, fused_blocks
from diffusers_omni_quant.hosts.diffusers import models as denoisers
from diffusers_omni_quant.hosts.transformers import models as encoders
from diffusers_omni_quant.loading.applying import apply_plan
from diffusers_omni_quant.loading.warming import Warming
from diffusers_omni_quant.planning.planner import plan_online

ROWS = ("first-picture", "int8", "fp8", "placed", "saved", "q4", "dev", "disk")
SHARD_BYTES, SIDE = 2**32, 1024
DEV = {"transformer": "dev", "text_encoder": "mistral"}


def klein() -> dict[str, Any]:
    text = {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36, "num_key_value_heads": 8}
    image = {"num_attention_heads": 32, "joint_attention_dim": 12288, "guidance_embeds": False}
    with init_empty_weights():
        return {
            "transformer": diffusers.Flux2Transformer2DModel(num_layers=8, num_single_layers=24, **image),
            "text_encoder": transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**text)),
        }


def in_children(*calls: Callable[[], Any]) -> list[Any]:
    """Side by side, each in a new process."""
    gc.freeze()  # Or a child's first collection would copy all that it inherits.
    pools = [ProcessPoolExecutor(1, multiprocessing.get_context("fork"), _keep, (call,)) for call in calls]
    try:
        return [future.result() for future in [pool.submit(_call_kept) for pool in pools]]
    finally:
        for pool in pools:
            pool.shutdown()


_kept: list[Callable[[], Any]] = []  # A fork inherits a function that it could not be sent.


def _keep(call: Callable[[], Any]) -> None:
    _kept.append(call)


def _call_kept() -> Any:
    return _kept.pop()()


def write_shards(model: Any, folder: Path) -> None:
    """As `save_pretrained` would, which refuses tensors that repeat and writes on one thread."""
    is_encoder = isinstance(model, transformers.PreTrainedModel)
    model.config.save_pretrained(folder) if is_encoder else model.save_config(folder)
    stem, state = "model" if is_encoder else "diffusion_pytorch_model", model.state_dict()
    values = {key: random_values(key, t.shape).cpu() for key, t in state.items() if key == first_block(key)}
    shards: dict[str, list[str]] = {}
    total = 0
    for key in state:
        shards.setdefault(f"{stem}-{total // SHARD_BYTES:05}.safetensors", []).append(key)
        total += values[first_block(key)].nbytes

    def write(name: str) -> None:
        header, end = {}, 0
        for key in sorted(shards[name]):
            start, end = end, end + values[first_block(key)].nbytes
            header[key] = {"dtype": "BF16", "shape": list(state[key].shape), "data_offsets": [start, end]}
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        with (folder / name).open("wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            file.writelines(values[first_block(key)].view(torch.uint8).numpy() for key in header)

    with ThreadPoolExecutor(len(shards)) as pool:
        list(pool.map(write, shards))
    index = {"metadata": {"total_size": total}, "weight_map": {key: name for name in shards for key in shards[name]}}
    (folder / f"{stem}.safetensors.index.json").write_text(json.dumps(index))


def write_small_parts(folder: Path, pipeline: type, models: dict[str, Any]) -> None:
    for name in ("tokenizer", "scheduler"):
        shutil.copytree(miniature.PATH / name, folder / name)
    random_models.vae().save_pretrained(folder / "vae")
    index = json.loads((miniature.PATH / "model_index.json").read_text()) | {"_class_name": pipeline.__name__}
    for name, model in models.items():
        index[name][1] = type(model).__name__
        model.config.save_pretrained(folder / name) if name == "text_encoder" else model.save_config(folder / name)
    distilled = {"is_distilled": True} if pipeline is Flux2KleinPipeline else {}
    (folder / "model_index.json").write_text(json.dumps(index | distilled))


def wait() -> None:
    if DEVICE == "cuda":
        torch.cuda.synchronize()


def load(folder: Path, spec: Any = None, gib: int | None = None) -> tuple[Any, float]:
    options = {} if spec is None else {"quantization_config": pipeline_config(spec)}
    options |= {"device_map": DEVICE} if gib is None else {"device_map": "auto", "max_memory": {0: f"{gib}GiB"}}
    start = time.perf_counter()
    pipeline = diffusers.DiffusionPipeline.from_pretrained(folder, dtype=torch.bfloat16, **options)
    wait()
    return pipeline, time.perf_counter() - start


def load_and_draw(folder: Path, spec: Any, side: int) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as os.environ["TRITON_CACHE_DIR"]:
        pipeline, loading = load(folder, spec)
        start = time.perf_counter()
        pipeline(prompt="a red circle on blue", num_inference_steps=4, height=side, width=side)
        return loading, time.perf_counter() - start


def warm_up() -> None:
    """Gets the libraries' own files off the disk, which the first row would otherwise pay for."""
    load(miniature.PATH, "int8")
    load(miniature.PATH)[0](prompt="a red circle", num_inference_steps=1, height=64, width=64)


def drop_from_page_cache(files: list[Path]) -> None:
    for path in files:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def plain_read(files: list[Path]) -> float:
    start, buffer = time.perf_counter(), bytearray(2**24)
    for path in files:
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass
    return time.perf_counter() - start


def copy_to_disk(source: Path, disk: Path) -> None:
    """Without the text encoder."""
    shutil.copytree(source, disk, ignore=shutil.ignore_patterns("text_encoder"))
    drop_from_page_cache(list(disk.glob("*/*.safetensors")))


def from_disk(disk: Path) -> None:
    files = sorted(disk.glob("*/*.safetensors"))

    def cold_load() -> float:
        torch.zeros(1, device=DEVICE)
        start, config = time.perf_counter(), pipeline_config({"transformer": "int8"})
        options = {"text_encoder": None, "dtype": torch.bfloat16, "device_map": DEVICE}
        Flux2KleinPipeline.from_pretrained(disk, quantization_config=config, **options)
        wait()
        return time.perf_counter() - start

    reading = plain_read(files)
    drop_from_page_cache(files)
    (loading,) = in_children(cold_load)
    size = sum(path.stat().st_size for path in files) / 2**30
    label = f"INT8 from {size:.1f} GiB on disk, which a plain read takes {reading:.1f} s for"
    print(f"| {label} | {loading:.1f} s | {loading / reading:.2f} |", flush=True)


def save_int8(model_class: Any, source: Path, target: Path) -> None:
    options = {"quantization_config": INT8Config(), "dtype": torch.bfloat16, "device_map": DEVICE}
    model_class.from_pretrained(source, **options).save_pretrained(target, max_shard_size=SHARD_BYTES)


def compile_kernels(model: Any, config: Any) -> None:
    """Those that a load of this model, which has no weights, would compile."""
    blueprint = (encoders if isinstance(model, transformers.PreTrainedModel) else denoisers).blueprint_of(model)
    apply_plan(blueprint, plan_online(config, blueprint, {}))
    torch.nn.Module.to(model, torch.bfloat16)
    fuse_blocks(model)
    with torch.device("meta"):
        decoder = random_models.vae().decoder.bfloat16()
    warming = Warming([model], map(model.get_submodule, fused_blocks(model)), [decoder])
    warming.start(torch.device(DEVICE, 0))
    warming.wait()


def write_files(rows: Collection[str], work: Path, disk: Path) -> None:
    os.environ["TRITON_CACHE_DIR"], constants.HF_ASSETS_CACHE = str(work / "kernels"), str(work / "cache")
    folder, models = work / "klein", klein()
    shards = [functools.partial(write_shards, model, folder / name) for name, model in models.items()]
    in_children(*shards, functools.partial(write_small_parts, folder, Flux2KleinPipeline, models), warm_up)
    tasks: list[Callable[[], Any]] = [
        lambda name=name, config=config: compile_kernels(klein()[name], config)
        for name in models
        for config in (INT8Config(), FP8Config(), GGUFConfig(quant_type="Q4_K_M"))
    ]
    if "saved" in rows:
        shutil.copytree(folder, work / "saved", ignore=shutil.ignore_patterns(*models))
        tasks += [functools.partial(save_int8, type(m), folder / n, work / "saved" / n) for n, m in models.items()]
    if "dev" in rows:
        q4 = GGUFConfig(quant_type="Q4_K", compute="int8")
        tasks += [lambda name=name: compile_kernels(random_models.empty(name), q4) for name in DEV.values()]
        tasks += [functools.partial(random_models.gguf_file, name, "Q4_K", work) for name in DEV.values()]
        tasks.append(
            lambda: write_small_parts(work / "dev", Flux2Pipeline, {n: random_models.empty(DEV[n]) for n in DEV})
        )
    if "disk" in rows:
        tasks.append(functools.partial(copy_to_disk, folder, disk))
    in_children(*tasks)


def measure(rows: Collection[str], work: Path, disk: Path) -> None:
    folder = work / "klein"
    ((baseline, drawing),) = in_children(lambda: load_and_draw(folder, None, SIDE))
    print(f"| BF16, to the GPU | {baseline:.1f} s | and {drawing:.1f} s for the first picture |", flush=True)

    def row(label: str, call: Callable[[], float], over: float = baseline) -> None:
        (seconds,) = in_children(call)
        print(f"| {label} | {seconds:.1f} s | {seconds / over:.2f} |", flush=True)

    if "first-picture" in rows:
        label = "INT8 and the first picture, with an empty kernel cache"
        row(label, lambda: sum(load_and_draw(folder, "int8", SIDE)), baseline + drawing)
    if "saved" in rows:
        row("A saved INT8 folder", lambda: load(work / "saved")[1])
        shutil.rmtree(work / "saved")
    if "int8" in rows:
        row("INT8, to the GPU", lambda: load(folder, "int8")[1])
    if "placed" in rows:
        row("INT8, placed in 12 GiB", lambda: load(folder, "int8", 12)[1])
    for label in ("made at load", "from the cache") if "q4" in rows else ():
        row(f"Q4_K_M, {label}", lambda: load(folder, "Q4_K_M")[1])
    if "fp8" in rows:
        row("FP8, to the GPU", lambda: load(folder, "fp8")[1])
    shutil.rmtree(folder)
    if "dev" in rows:
        spec = {name: GGUFConfig(work / f"{model}-Q4_K.gguf", compute="int8") for name, model in DEV.items()}
        row("FLUX.2-dev's two Q4_K files, placed in 24 GiB", lambda: load(work / "dev", spec, 24)[1])
    if "disk" in rows:
        from_disk(disk)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS)
    parser.add_argument("--work", type=Path, required=True, help="a folder in memory, for the generated checkpoints")
    parser.add_argument("--disk", type=Path, required=True, help="a folder on the disk")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA GPU")
    for folder in (arguments.work, arguments.disk):
        folder.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory(dir=arguments.work) as work,
        tempfile.TemporaryDirectory(dir=arguments.disk) as disk,
    ):
        for step in (write_files, measure):
            step(arguments.rows, Path(work), Path(disk, "klein"))


if __name__ == "__main__":
    main()
