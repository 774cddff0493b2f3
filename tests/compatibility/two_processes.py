"""Run twice by `test_distributed.py`, as the ranks of a gloo group. Each case compares with its own unsplit output."""

import contextlib
import itertools
import json
import runpy
import sys
from pathlib import Path
from unittest import mock

import diffusers
import torch
import torch.distributed as dist
from diffusers.models import attention_dispatch
from torch.distributed.device_mesh import init_device_mesh

from diffusers_omni_quant import FP8Config, miniature, quantize, report
from diffusers_omni_quant.layers import packed_layers
from examples.benchmarks.random_calls import Sizes, call_for
from tests.fusion import families
from tests.support.models import ENCODERS, inputs, main_output, relative_error

from .subjects import BACKENDS, lora_weights, stock_blocks
from .test_distributed import CASES, CLASSES, EXAMPLE, SHARDS_INTEGERS

CPU = torch.device("cpu")
example = runpy.run_path(str(EXAMPLE))


def attention_with_log_sum_exp(ctx, query, key, value, mask, *args, **kwargs):
    """What ring attention needs of a backend. diffusers has such backends for GPUs only."""
    assert mask is None
    scores = torch.einsum("bqhd,bkhd->bqhk", query, key) / query.shape[-1] ** 0.5
    return torch.einsum("bqhk,bkhd->bqhd", scores.softmax(-1), value), scores.logsumexp(-1)


def enable_context_parallelism(model, mode):
    """diffusers builds its mesh on the accelerator, and a CPU has to pose as one."""
    with (
        mock.patch("torch._C._get_accelerator", lambda: CPU),
        mock.patch("torch.accelerator.device_count", lambda: 1),
    ):
        model.enable_parallelism(config=diffusers.ContextParallelConfig(**{f"{mode}_degree": 2}))


@torch.no_grad()
def run(model, name):
    """FLUX.2's position ids are split only if they have a batch dimension, as they do in its pipeline."""
    arguments = inputs(name)
    arguments |= {key: arguments[key][None] for key in ("img_ids", "txt_ids") if key in arguments}
    return main_output(model(**arguments, return_dict=name in ENCODERS))


def measure(model, name, mode):
    if "lora" in mode:
        model.load_lora_adapter(lora_weights(model, seed=1), prefix=None)
        model.fuse_lora()
        model.unload_lora()
        model.load_lora_adapter(lora_weights(model, seed=2), prefix=None)
    expected, layers = run(model, name), packed_layers(model).values()
    whole = sum(layer.qweight.nbytes for layer in layers)
    with contextlib.ExitStack() as patches:
        if "shard" in mode:
            example["shard"](model, init_device_mesh("cpu", (2,)))
        if "ulysses" in mode:
            enable_context_parallelism(model, "ulysses")
        if "ring" in mode:
            enable_context_parallelism(model, "ring")
            backend = mock.patch.object(attention_dispatch, "_native_attention_forward_op", attention_with_log_sum_exp)
            patches.enter_context(backend)
        error = max(relative_error(run(model, name), expected) for _ in range(2))
    held = sum((layer.qweight.to_local() if "shard" in mode else layer.qweight).nbytes for layer in layers)
    return {"error": error, "share": held / whole, "stock": sorted(stock_blocks(model))}


@torch.no_grad()
def measure_attention(case, attention, device=CPU):
    """`loss` is what that attention changes in one process, and `error` what a second process changes."""
    model, plain = (
        quantize(families.build(case), FP8Config(activation_scheme="none", attention=each)).to(device)
        for each in (attention, None)
    )
    call = call_for(model, Sizes(1, 16 if case != "flux1" else 28, 6, 3, device, torch.float32)) | {
        "return_dict": False
    }
    if "img_ids" in call:
        call["img_ids"][:, 0] = 0
    expected = model(**call)[0]
    enable_context_parallelism(model, "ulysses")
    error, loss = relative_error(model(**call)[0], expected), relative_error(expected, plain(**call)[0])
    return {"error": error, "loss": loss, "note": report(model).components["model"].blocks[-1].note}


def main(root, rank):
    dist.init_process_group("gloo", init_method=(root / "store").as_uri(), rank=rank, world_size=2)
    folders, results = json.loads((root / "folders.json").read_text()), {}
    patches = {
        "fusion.guard.device_obstacle": lambda device: None,
        "fusion.attention.kernel_obstacle": lambda device: None,
        "kernels.fp8_gemm.fp8_obstacle": lambda device: None,
        "kernels.int8_gemm.int8_obstacle": lambda device: None,
        "fusion.attention.FEWEST_TOKENS": 100,
        "fusion.sparsity.FEWEST_TOKENS": 100,
    }
    for name, value in patches.items():
        mock.patch(f"diffusers_omni_quant.{name}", value).start()
    for name, backend, forward, mode in CASES:
        if SHARDS_INTEGERS or "shard" not in mode:
            config = BACKENDS[backend](fused=forward == "fused")
            model = CLASSES[name].from_pretrained(folders[name], dtype=torch.float32, quantization_config=config)
            results[f"{name}-{backend}-{forward}-{mode}"] = measure(model, name, mode)
    for case, attention in itertools.product(("wan", "minimax_h3", "flux1"), ("int8", "sparse")):
        results[f"{case}-{attention}"] = measure_attention(case, attention)
    mock.patch.stopall()
    (root / f"results{rank}.json").write_text(json.dumps(results))
    if SHARDS_INTEGERS:
        arguments = [str(miniature.PATH), "--shard", "--size=64", "--steps=4", f"--output={root / 'picture.png'}"]
        example["generate"](example["parse"](arguments), CPU)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
