"""The manual's table, through a whole pipeline's call. Offloading, saving and step caches have files of their own."""

import copy
import pickle

import diffusers
import peft
import pytest
import torch

from tests.support.models import relative_error

from .subjects import draw, load_miniature, lora_weights, prefixed


def lora(pipe, weights, name="a", **options):
    pipe.load_lora_weights(copy.deepcopy(weights), name, **options)


def scaled(pipe, weights):
    lora(pipe, weights)
    lora(pipe, weights, "b")
    pipe.set_adapters(["a", "b"], [0.5, -1.5])


def swapped(pipe, weights):
    pipe.enable_lora_hotswap(target_rank=8)
    lora(pipe, {key: tensor.flip(0) for key, tensor in weights.items()})
    lora(pipe, weights, hotswap=True)


def fused(pipe, weights):
    lora(pipe, weights)
    pipe.fuse_lora()
    pipe.unload_lora_weights()


def undone(pipe, weights):
    lora(pipe, weights)
    pipe.fuse_lora()
    pipe.unfuse_lora()
    pipe.unload_lora_weights()


def other_adapter(config):
    def add(pipe, weights):
        torch.manual_seed(0)
        pipe.transformer.add_adapter(config)

    return add


def compiled_blocks(pipe, weights):
    lora(pipe, weights)
    pipe.transformer.compile_repeated_blocks(fullgraph=True, dynamic=True, backend="eager")


def compiled(pipe, weights):
    pipe.transformer = torch.compile(pipe.transformer, fullgraph=True, backend="eager")


CHANGES = {
    "scales": scaled,
    "hot swap": swapped,
    "fused": fused,
    "DoRA": other_adapter(peft.LoraConfig(target_modules=["to_v"], init_lora_weights=False, use_dora=True)),
    "LoKr": other_adapter(peft.LoKrConfig(target_modules=["to_v"], init_weights=False)),
    "compiled blocks": pytest.param(compiled_blocks, marks=pytest.mark.slow),
}
KEEPS = {
    "unfused": undone,
    "joined": lambda pipe, _: pipe.transformer.fuse_qkv_projections(),
    "deepcopy": lambda pipe, _: copy.deepcopy(pipe),
    "pickled": lambda pipe, _: pickle.loads(pickle.dumps(pipe)),
    "dequantized": lambda pipe, _: (pipe.transformer.dequantize(), pipe.text_encoder.dequantize()) and pipe,
    "compiled": pytest.param(compiled, marks=pytest.mark.slow),
}


@pytest.fixture
def pipe(device):
    return load_miniature("gguf").to(device)


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_it_changes_the_picture_as_in_the_dense_twin(pipe, change):
    weights, before, twin = prefixed("transformer", lora_weights(pipe.transformer)), draw(pipe), copy.deepcopy(pipe)
    twin.transformer.dequantize()
    for each in (pipe, twin):
        change(each, weights)
    assert relative_error(draw(pipe), expected := draw(twin)) < relative_error(before, expected) / 20


@pytest.mark.parametrize("change", KEEPS.values(), ids=KEEPS)
def test_it_keeps_the_picture(pipe, change):
    before = draw(copy.deepcopy(pipe))  # A call leaves hooks of transformers' that do not pickle.
    changed = change(pipe, prefixed("transformer", lora_weights(pipe.transformer)))
    with torch.inference_mode():
        after = draw(changed if isinstance(changed, diffusers.DiffusionPipeline) else pipe)
    assert relative_error(after, before) < 1e-3
