"""Layers that read one tensor round it once, and never see a rounding that is out of date."""

import weakref
from unittest import mock

import pytest
import torch

from diffusers_omni_quant import FP8Config, INT8Config
from diffusers_omni_quant.kernels.activate import quantize_tokens
from diffusers_omni_quant.layers import sharing
from tests.support.models import relative_error

pytestmark = pytest.mark.usefixtures("fast_paths")


@pytest.fixture
def load(checkpoint, device):
    def load(config=INT8Config):
        model_class, folder = checkpoint("flux2")
        model = model_class.from_pretrained(folder, quantization_config=config(fused=False))
        return model.to(device).transformer_blocks[0].attn

    with torch.no_grad():
        yield load


@pytest.mark.parametrize("config", [INT8Config, FP8Config])
def test_query_key_and_value_round_once(load, device, config):
    attn, x = load(config), torch.randn(1, 40, 256, device=device)
    layers = attn.to_q, attn.to_k, attn.to_v
    expected = [layer(x.clone()) for layer in layers]
    with mock.patch.object(quantize_tokens, "run", wraps=quantize_tokens.run) as rounding:
        assert all(torch.equal(layer(x), each) for layer, each in zip(layers, expected, strict=True))
    assert rounding.call_count == 1


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_change_in_place_is_seen(load, device, mode):
    attn = load()
    with mode():
        x = torch.randn(1, 40, 256, device=device)
        attn.to_q(x)
        x[:, :5].neg_()
        assert torch.equal(attn.to_k(x), attn.to_k(x.clone()))


def test_a_write_behind_torch_s_back_is_seen_by_the_next_pass(load, device):
    attn, x = load(), torch.randn(1, 40, 256, device=device)
    attn.to_q(x)
    x.data.neg_()
    assert torch.equal(attn.to_q(x), attn.to_q(x.clone()))


def test_nothing_outlives_the_input(load, device):
    x = torch.randn(1, 40, 256, device=device)
    load().to_q(x)
    (rounded,) = (weakref.ref(entry[0].values) for entry in sharing._last.values())
    del x
    assert rounded() is None


def test_the_compiler_sees_fp8_rounding_as_torch_s_own_operations(load, device):
    layer, x, graphs = load(FP8Config).to_q, torch.randn(1, 40, 256, device=device), []
    compiled = torch.compile(layer, fullgraph=True, backend=lambda graph, _: graphs.append(graph.code) or graph)
    assert relative_error(compiled(x), layer(x)) < 0.01
    assert "quantize_tokens" not in graphs[0] and "float8_e4m3fn" in graphs[0]
