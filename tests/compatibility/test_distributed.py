"""Two CPU processes on loopback stand for two GPUs."""

import json
import os
import subprocess
import sys
from pathlib import Path

import diffusers
import pytest
import torch
import transformers
from PIL import Image

from .subjects import EXACT

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "distributed.py"
SHARDS_INTEGERS = torch.__version__ >= (2, 12)
CLASSES = {
    "flux2": diffusers.Flux2Transformer2DModel,
    "qwen_image": diffusers.QwenImageTransformer2DModel,
    "mistral3": transformers.Mistral3ForConditionalGeneration,
}
CASES = [
    *(("flux2", backend, "fused", mode) for backend in ("int8", "gguf") for mode in ("ulysses", "ring", "shard")),
    ("flux2", "gguf_int8", "fused", "shard"),
    *(("flux2", "fp8", "stock", mode) for mode in ("ulysses", "ring", "shard")),
    ("flux2", "gguf", "fused", "shard+ulysses+lora"),
    ("qwen_image", "fp8", "fused", "ulysses"),
    ("mistral3", "fp8", "fused", "shard"),
    ("mistral3", "gguf", "stock", "shard"),
]


@pytest.fixture(scope="module")
def folder(loud_checkpoint, tmp_path_factory):
    """Where the two processes have left their results."""
    root = tmp_path_factory.mktemp("ranks")
    (root / "folders.json").write_text(json.dumps({name: str(loud_checkpoint(name)[1]) for name in CLASSES}))
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", "tests.compatibility.two_processes", root]
    ranks = [subprocess.Popen([*command, str(rank)], cwd=ROOT, env=environment) for rank in range(2)]
    try:
        assert [rank.wait(timeout=600) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    return root


def skip_if_unshardable(mode):
    if "shard" in mode and not SHARDS_INTEGERS:
        pytest.skip("this torch's FSDP2 takes no integer parameters")


@pytest.mark.parametrize("case", CASES, ids="-".join)
def test_each_process_gets_the_single_process_output(folder, case):
    _, backend, forward, mode = case
    skip_if_unshardable(mode)
    for rank in range(2):
        result = json.loads((folder / f"results{rank}.json").read_text())["-".join(case)]
        # Another order of summation moves a few activations to the next FP8 value.
        assert result["error"] <= (0 if mode == "shard" else EXACT if backend == "gguf" else 0.02)
        assert result["share"] == (0.5 if "shard" in mode else 1)
        assert result["stock"] == ([] if forward == "fused" else ["fused=False"])


@pytest.mark.parametrize("attention", ["int8", "sparse"])
@pytest.mark.parametrize("case", ["wan", "minimax_h3", "flux1"])
def test_our_attention_runs_after_the_exchange(folder, case, attention):
    for rank in range(2):
        result = json.loads((folder / f"results{rank}.json").read_text())[f"{case}-{attention}"]
        assert result["note"].startswith({"int8": "8-bit attention in", "sparse": "sparse attention in"}[attention])
        # Split streams are joined in another order, so that other keys are rounded together.
        assert result["error"] < (result["loss"] if case == "flux1" else 0.1 * result["loss"])


def test_the_example_draws_with_sharded_weights(folder):
    skip_if_unshardable("shard")
    picture = Image.open(folder / "picture.png")
    (red, _, blue), (corner_red, _, corner_blue) = picture.getpixel((32, 32)), picture.getpixel((2, 2))
    assert red > 150 > blue
    assert corner_blue > 150 > corner_red


def test_tensor_parallelism_is_refused(make_subject):
    subject = make_subject("flux2", "fp8")
    with pytest.raises(ValueError, match="cannot split packed weights"):
        subject.model.enable_parallelism(config=diffusers.TensorParallelConfig(tp_degree=2))
    subject.check()
