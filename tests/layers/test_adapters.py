"""Adapters beside 8-bit products, against float64."""

from unittest import mock

import pytest
import torch
from peft import LoraConfig, inject_adapter_in_model
from torch import nn

from diffusers_omni_quant.fusion.steps import norm_project
from diffusers_omni_quant.kernels.int8_gemm import int8_gemm
from diffusers_omni_quant.kernels.norm import norm_modulate
from diffusers_omni_quant.layers import LowRank
from tests.layers.test_linear import DEVICE, ERROR, quantized
from tests.support.exact import relative_error

WIDTH = 256
NORM = nn.LayerNorm(WIDTH, elementwise_affine=False)
kinds = pytest.mark.parametrize("kind", ["INT8 int8", "FP8 fp8", "Q8_0 int8", "Q8_0 fp8", "Q8_0 dense"])


@pytest.fixture(autouse=True)
def _inference(fast_paths):
    with torch.no_grad():
        yield


def term(rank, strength=1.0, rows=32):
    return LowRank(torch.randn(rank, WIDTH, device=DEVICE), torch.randn(rows, rank, device=DEVICE) / 50, strength)


def effect(x, terms):
    return sum(scaling * x.double() @ down.double().T @ up.double().T for down, up, scaling in terms)


def attention(kind):
    """Two adapters on q, one and a fused one on k, and none on v."""
    layers = nn.ModuleDict({name: quantized(nn.Linear(WIDTH, 32), kind) for name in "qkv"})
    for name, rank, targets in (("a", 5, ["q", "k"]), ("b", 16, ["q"])):
        config = LoraConfig(r=rank, lora_alpha=8, target_modules=targets, init_lora_weights=False)
        inject_adapter_in_model(config, layers, name)
    layers["q"].set_adapter(["a", "b"])
    layers["k"].set_adapter("a")
    layers["k"].base_layer.low_rank = [term(3)]
    return layers.to(DEVICE).eval()


def assert_adapters_count(layers, x, kind, project=norm_project):
    """Beside the same layers with no adapters, so that the weights' own rounding cancels."""
    outputs = project(x, NORM, None, None, *layers.values())
    for layer, out in zip(layers.values(), outputs, strict=True):
        base = getattr(layer, "base_layer", layer)
        terms = [*base.low_rank]
        for name in getattr(layer, "lora_A", ()):
            terms.append((layer.lora_A[name].weight, layer.lora_B[name].weight, layer.scaling[name]))
        with mock.patch.object(base, "low_rank", []):
            (bare,) = project(x, NORM, None, None, base)
        assert relative_error(out - bare, effect(NORM(x), terms)) < ERROR[kind] if terms else torch.equal(out, bare)


@kinds
@pytest.mark.parametrize("strength", [1e-3, 1.0, -100.0])
def test_a_weak_adapter_is_as_precise_as_a_strong_one(kind, strength):
    layer, x = quantized(nn.Linear(WIDTH, 32), kind), torch.randn(2, 20, WIDTH, device=DEVICE)
    bare, layer.low_rank = layer(x), [term(4, strength), term(9, strength / 2)]
    assert relative_error(layer(x) - bare, effect(x, layer.low_rank)) < ERROR[kind]


@kinds
def test_each_projection_gets_its_own_adapters_as_they_are_now(kind):
    layers, x = attention(kind), torch.randn(2, 20, WIDTH, device=DEVICE)
    assert_adapters_count(layers, x, kind)
    layers["q"].lora_A["a"].weight.data.neg_()  # As a hot swap writes, with no trace in the tensor's version.
    layers["q"].lora_B["b"].weight.data.mul_(3)
    layers["q"].scaling["b"], layers["k"].scaling["a"] = -0.7, torch.tensor(4.0, device=DEVICE)
    assert_adapters_count(layers, x, kind)


def test_layers_of_different_products_keep_their_adapters():
    layers = attention("INT8 int8")
    layers["k"], layers["v"] = attention("FP8 fp8")["k"], attention("Q8_0 dense")["q"]
    assert_adapters_count(layers, torch.randn(2, 20, WIDTH, device=DEVICE), "FP8 fp8")


def test_the_norm_keeps_rounding_and_all_adapters_share_one_pass():
    layers, x = attention("INT8 int8"), torch.randn(1, 20, WIDTH, device=DEVICE)
    with (
        mock.patch.object(int8_gemm, "run", wraps=int8_gemm.run) as products,
        mock.patch.object(norm_modulate, "run", wraps=norm_modulate.run) as norm,
    ):
        norm_project(x, NORM, None, None, *layers.values())
    assert torch.int8 in norm.call_args.args[4:] and products.call_count == 4


def test_a_compiled_projection_takes_a_new_scale():
    layers, x = attention("INT8 int8"), torch.randn(2, 20, WIDTH, device=DEVICE)
    project = torch.compile(norm_project, fullgraph=True, backend="aot_eager")
    for scale in (0.5, -2.0):
        layers["q"].scaling["a"] = torch.tensor(scale, device=DEVICE)
        assert_adapters_count(layers, x, "INT8 int8", project)
