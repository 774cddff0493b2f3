"""A load never holds much more than its result."""

import functools
import gc
import itertools
import math
import shutil
import sys

import numpy as np
import pytest
import safetensors.torch
import torch

from diffusers_omni_quant import FP8Config, GGUFConfig, INT8Config
from tests.support.gguf_files import random_blocks, write_gguf
from tests.support.models import ENCODERS, TRANSFORMERS

if sys.platform != "linux":
    pytest.skip("reads /proc", allow_module_level=True)

from tests.loading.in_subprocess import case, held_bytes, load, results_of

pytestmark = pytest.mark.slow

HOSTS, METHODS = ("diffusers", "transformers"), ("fp8", "int8", "quant_type", "file", "fine-tune")
WIDTHS = {"diffusers": 896, "transformers": 1152}  # Wide enough that a few MB of scratch memory do not count.
CASES = list(itertools.product(HOSTS, METHODS, (1, 10)))
MANY, PER_LAYER = 80, 20 * 2**10  # Python's objects for a layer.
CASES += [(host, "fp8", MANY) for host in HOSTS]


def empty_model(host, layers, width):
    with torch.device("meta"):
        if host == "diffusers":
            return TRANSFORMERS["flux2"](num_layers=0, num_single_layers=layers, num_attention_heads=width // 128)
        return ENCODERS["qwen3"](num_hidden_layers=layers, hidden_size=width, intermediate_size=4 * width)


def write_model(host, layers, width, folder):
    """The case for each method, with the bytes of the largest tensor that it reads."""
    model, values = empty_model(host, layers, width), torch.randn(2**16).bfloat16()
    shapes = {name: tensor.shape for name, tensor in model.named_parameters()}
    state = {name: values.repeat(s.numel() // 2**16 + 1)[: s.numel()].view(s).clone() for name, s in shapes.items()}
    model.load_state_dict(state, assign=True, strict=False)
    if host == "transformers":
        model.tie_weights()
    model.save_pretrained(folder, max_shard_size="50MB")
    safetensors.torch.save_file(state, folder / "tuned.safetensors")
    packed = functools.cache(lambda shape: (random_blocks("Q8_0", *shape), "Q8_0"))
    entries = {name: packed(s) if len(s) == 2 else np.ones(s, np.float32) for name, s in shapes.items()}
    path, largest = write_gguf(folder / "model.gguf", entries), max(map(math.prod, shapes.values()))
    return {
        "fp8": (case(type(model), folder, FP8Config), 2 * largest),
        "int8": (case(type(model), folder, INT8Config), 2 * largest),
        "quant_type": (case(type(model), folder, GGUFConfig, quant_type="Q8_0"), 2 * largest),
        "fine-tune": (case(type(model), folder, INT8Config, weights=folder / "tuned.safetensors"), 2 * largest),
        "file": (case(type(model), folder, GGUFConfig, gguf_model=path), largest * 34 / 32),
    }


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    root = tmp_path_factory.mktemp("memory")
    small = {host: write_model(host, 1, 128, root / host) for host in HOSTS}
    large = {(host, n): write_model(host, n, WIDTHS[host], root / f"{host}{n}") for host in HOSTS for n in (1, 10)}
    large |= {(host, MANY): write_model(host, MANY, 256, root / f"{host}{MANY}") for host in HOSTS}
    results = results_of("peaks", [(small[host][method][0], large[host, n][method][0]) for host, method, n in CASES])
    shutil.rmtree(root)
    return {
        (host, method, n): result | {"largest": large[host, n][method][1]}
        for (host, method, n), result in zip(CASES, results, strict=True)
    }


@pytest.mark.parametrize(("host", "method"), list(itertools.product(HOSTS, METHODS)))
def test_peak_host_memory_at_one_and_ten_layers(host, method, measured):
    for layers in (1, 10):
        result = measured[host, method, layers]
        assert result["held"] / 2 < result["peak"] <= 1.15 * result["held"] + result["largest"], result
        assert not result["mapped"]


@pytest.mark.parametrize("host", HOSTS)
def test_peak_host_memory_with_many_small_tensors(host, measured):
    result = measured[host, "fp8", MANY]
    assert result["peak"] <= 1.15 * result["held"] + result["largest"] + MANY * 7 * PER_LAYER, result


@pytest.mark.gpu
@pytest.mark.parametrize("host", HOSTS)
def test_peak_gpu_memory(host, tmp_path):
    """At FLUX.2-klein's width. A component bound for the CPU borrows the GPU for one tensor at a time."""
    for method, (arguments, largest) in write_model(host, 4, 3072, tmp_path).items():
        for device_map in ("cuda", None):
            gc.collect()
            before = torch.cuda.memory_allocated()
            torch.cuda.reset_peak_memory_stats()
            model = load(*arguments, device_map=device_map)
            peak, size = torch.cuda.max_memory_allocated() - before, held_bytes(model)
            assert model.device.type == (device_map or "cpu")
            assert peak <= (1.15 * size + largest if device_map else size / 2 + largest), (method, device_map)
            del model
    shutil.rmtree(tmp_path)
