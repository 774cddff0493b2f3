"""Quantized linear layers against float64, on awkward shapes and values."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from diffusers_omni_quant.formats import FORMATS
from diffusers_omni_quant.kernels import fp8_gemm
from diffusers_omni_quant.layers import QuantizedEmbedding, QuantizedLinear
from diffusers_omni_quant.products import PRODUCTS, Activations
from diffusers_omni_quant.weights.checkpoints.stored import in_memory
from diffusers_omni_quant.weights.payload import make_payload
from tests.support.exact import relative_error
from tests.support.formats import SAMPLED, packed_sample

# A format and a product, with their error against the dense layer.
ERROR = {
    "FP8 fp8": 0.05,
    "FP8 dense": 0.035,
    "INT8 int8": 0.015,
    "INT8 dense": 0.01,
    "Q8_0 dense": 0.01,
    "Q8_0 fp8": 0.05,
    "Q8_0 int8": 0.015,
}
PRODUCT_ERROR = {"dense": 1e-5, "int8": 0.018, "fp8": 0.05}
DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")

kinds = pytest.mark.parametrize("kind", ERROR)
dtypes = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
pytestmark = pytest.mark.usefixtures("fast_paths")


def filled(layer, stored):
    qweight, scale = make_payload(stored, layer.format, layer.code)
    layer.qweight = nn.Parameter(qweight, requires_grad=False)
    layer.scale = None if scale is None else scale.view(torch.int32)
    return layer.to(DEVICE)


def quantized(dense, kind):
    return filled(QuantizedLinear(dense, *kind.split()), in_memory(dense.weight))


@pytest.mark.parametrize("product", PRODUCTS)
@pytest.mark.parametrize("format", SAMPLED)
@torch.no_grad()
def test_every_format_works_with_every_product(format, product):
    stored, weight = packed_sample(format, 32, 512)
    dense, x = nn.Linear(512, 32), torch.randn(2, 9, 512, device=DEVICE)
    layer = filled(QuantizedLinear(dense, format, product), stored)
    assert relative_error(layer.weight, weight) < 1e-6
    error = relative_error(layer(x), x.cpu().double() @ weight.T + layer.bias.cpu())
    assert error < PRODUCT_ERROR[product]
    assert error > 1e-3 or product == "dense" or layer.product_obstacle(DEVICE)


@pytest.mark.parametrize("format", SAMPLED)
def test_every_format_holds_a_token_table(format):
    stored, weight = packed_sample(format, 32, 256)
    table, tokens = filled(QuantizedEmbedding(nn.Embedding(32, 256), format), stored), torch.randint(0, 32, (2, 5))
    assert relative_error(table(tokens.to(DEVICE)), weight[tokens]) < 1e-6


@torch.no_grad()
def test_the_rotation_keeps_outlier_channels_from_costing_precision():
    dense, x = nn.Linear(512, 64), torch.randn(16, 512, device=DEVICE)
    x[:, 7::100] *= 60
    assert relative_error(quantized(dense, "INT8 int8")(x), exact(dense, x)) < 0.012


def exact(dense, x):
    return nn.functional.linear(x.double().cpu(), dense.weight.double().cpu(), dense.bias.double().cpu())


@kinds
@dtypes
@torch.no_grad()
def test_any_input_layout(kind, dtype):
    dense = nn.Linear(64, 48, dtype=dtype)
    layer, x = quantized(dense, kind), torch.randn(2, 3, 128, 5, device=DEVICE).to(dtype)
    for view in (x[0, 0, :64, 0], x[0, 0, ::2].t(), x.transpose(2, 3)[..., 1:65], x[:1, 0, :64, 0].expand(4, 64)):
        out = layer(view)
        assert (out.dtype, out.shape) == (dtype, (*view.shape[:-1], 48))
        assert relative_error(out, exact(dense, view)) < ERROR[kind]
    assert layer(x.new_empty(2, 0, 64)).shape == (2, 0, 48)


@given(st.integers(20, 90), st.integers(20, 70), st.integers(2, 9))
@torch.no_grad()
def test_eight_bit_layers_take_any_width(columns, rows, tokens):
    dense, x = nn.Linear(columns, rows), torch.randn(tokens, columns, device=DEVICE)
    assert relative_error(quantized(dense, "FP8 fp8")(x), exact(dense, x)) < 0.06
    assert relative_error(quantized(dense, "INT8 int8")(x), exact(dense, x)) < 0.02


@kinds
@dtypes
@torch.no_grad()
def test_rows_of_zeros_give_the_bias(kind, dtype):
    dense = nn.Linear(64, 32, dtype=dtype)
    dense.weight[5] = 0
    layer, x = quantized(dense, kind), torch.randn(4, 64, device=DEVICE).to(dtype)
    x[2] = 0
    out = layer(x)
    assert torch.equal(out[2], layer.bias)
    assert torch.equal(out[:, 5], layer.bias[5].expand(4))


@kinds
@pytest.mark.parametrize(
    ("dtype", "size"), [(torch.float16, 500), (torch.float16, 1.2e4), (torch.bfloat16, 1e5)], ids=str
)
@torch.no_grad()
def test_large_activations_do_not_overflow(kind, dtype, size):
    dense, x = nn.Linear(256, 32, dtype=dtype), (torch.randn(8, 256, device=DEVICE) * size).to(dtype)
    assert relative_error(quantized(dense, kind)(x), exact(dense, x)) < ERROR[kind]


@dtypes
@pytest.mark.skipif(
    not torch.cuda.is_available() and torch.__version__ < "2.13", reason="torch 2.11 has no row-wise CPU product"
)
def test_torch_s_fp8_product_matches_the_reference(dtype):
    layer, x = quantized(nn.Linear(64, 32, dtype=dtype), "FP8 fp8"), torch.randn(2, 3, 64, device=DEVICE) * 1e3
    operand = FORMATS["FP8"].operand(layer.payload(), layer.code)
    arguments = (*Activations(x).in_code(layer.code), *operand, layer.bias.detach(), dtype)
    assert relative_error(fp8_gemm.torch_product(*arguments), fp8_gemm.fp8_gemm.reference(*arguments)) < 0.005


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["FP8 fp8", "INT8 int8", "INT8 dense"])
@torch.no_grad()
def test_any_row_count(kind):
    dense = nn.Linear(9216, 3072, dtype=torch.bfloat16)
    layer, x = quantized(dense, kind), torch.randn(300, 9216, device=DEVICE, dtype=torch.bfloat16)
    expected = nn.functional.linear(x.float(), dense.weight.to(DEVICE).float(), layer.bias.float())
    for rows in range(1, 301):
        assert relative_error(layer(x[:rows]), expected[:rows]) < ERROR[kind]


@pytest.mark.parametrize("kind", ["FP8 fp8", "Q8_0 fp8", "FP8 int8"])
@torch.no_grad()
def test_without_fp8_units_no_float8_tensor_is_made(monkeypatch, kind):
    seen = set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            out = func(*args, **kwargs or {})
            seen.update(tensor.dtype for tensor in tree_leaves(out) if isinstance(tensor, torch.Tensor))
            return out

    monkeypatch.setattr(fp8_gemm, "fp8_obstacle", lambda device: "no FP8 units")
    layer, x = quantized(nn.Linear(64, 32), kind), torch.randn(3, 64, device=DEVICE)
    with Watch():
        out = layer(x)
    assert torch.float32 in seen
    assert torch.float8_e4m3fn not in seen
    assert (
        relative_error(out, nn.functional.linear(x, layer.dense_weight(), layer.bias))
        < PRODUCT_ERROR[kind.split()[1].replace("fp8", "dense")]
    )


@kinds
def test_the_weight_reads_like_a_dense_one_and_refuses_writes(kind):
    dense = nn.Linear(64, 32, dtype=torch.bfloat16)
    layer = quantized(dense, kind)
    assert (layer.weight.shape, layer.weight.dtype) == (dense.weight.shape, torch.bfloat16)
    assert relative_error(layer.weight.t(), dense.weight.t()) < ERROR[kind]
    with pytest.raises(RuntimeError, match="dequantize"):
        layer.weight.data += 1
