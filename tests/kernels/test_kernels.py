"""Each Triton kernel against its torch reference, and each reference against float64."""

import itertools

import pytest
import torch
from diffusers.models.embeddings import apply_rotary_emb
from torch.nn import functional
from transformers.models.mistral.modeling_mistral import apply_rotary_pos_emb

from diffusers_omni_quant.kernels.activate import activate, quantize_tokens
from diffusers_omni_quant.kernels.fp8_decode import fp8_decode
from diffusers_omni_quant.kernels.norm import norm_modulate
from diffusers_omni_quant.kernels.panel import round_panel
from diffusers_omni_quant.kernels.residual import gated_residual
from diffusers_omni_quant.kernels.rope import norm_rope
from diffusers_omni_quant.kernels.row_rope import row_rope
from diffusers_omni_quant.kernels.rows import E4M3, UNQUANTIZED, RowCode
from tests.support.exact import relative_error, rotate_exactly

ROUNDING = {torch.bfloat16: 3e-3, torch.float16: 4e-4, torch.float32: 2e-6}
INT8 = RowCode(torch.int8, 64)
PEAKS_AND_ROUNDING = {torch.float8_e4m3fn: (448, 0.035), torch.int8: (127, 0.015)}

dtypes = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
quantizing = pytest.mark.parametrize("code", [UNQUANTIZED, E4M3, INT8], ids=["unquantized", "e4m3", "int8"])


@pytest.fixture(params=["reference", pytest.param("kernel", marks=pytest.mark.kernel)])
def implementation(request):
    return lambda operation: getattr(operation, request.param)


@pytest.fixture
def normal(device):
    """Slices of larger tensors, as the fused blocks pass them."""

    def make(batch, tokens, width, dtype):
        return torch.randn(batch, tokens + 1, width + 16, device=device).to(dtype)[:, 1:, 16:]

    return make


def assert_rows(result, expected, dtype, code):
    values, scales = result
    assert values.is_contiguous()
    assert values.dtype == (code.dtype or dtype)
    if code.dtype is None:
        assert relative_error(values, expected) < ROUNDING[dtype]
        return
    expected, (peak, rounding) = rotate_exactly(expected, code.rotation), PEAKS_AND_ROUNDING[code.dtype]
    assert relative_error(scales, expected.abs().amax(-1, keepdim=True) / peak) < 1e-5
    assert relative_error(values.float() * scales, expected) < rounding
    if code.dtype == torch.int8:
        assert (values - expected / scales).abs().max() < 0.501


@dtypes
@pytest.mark.parametrize(("width", "rotation"), [(48, 16), (1000, 1), (1000, 4), (6144, 256), (2048, 1024)])
def test_quantize_tokens(implementation, normal, dtype, width, rotation):
    x = normal(2, 3, width, dtype)
    for code in (E4M3, RowCode(torch.int8, rotation)):
        assert_rows(implementation(quantize_tokens)(x, *code), x.double(), dtype, code)


@pytest.mark.parametrize("code", [E4M3, INT8], ids=["e4m3", "int8"])
def test_zero_and_extreme_rows_stay_finite(implementation, device, code):
    x = torch.randn(1, 4, 64, device=device) * torch.tensor([0, 1e-38, 1e5, 1e37], device=device)[:, None]
    values, scales = implementation(quantize_tokens)(x, *code)
    assert (values.float() * scales).isfinite().all()
    assert not values[0, 0].float().any()
    assert values[0, 2:].float().abs().amax(-1).tolist() == [PEAKS_AND_ROUNDING[code.dtype][0]] * 2


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_int8_does_not_hide_what_is_not_finite(implementation, device, value):
    x = torch.randn(1, 2, 2048, device=device)
    x[0, 1, 70] = value
    for values, scales in (
        implementation(quantize_tokens)(x, *INT8),
        implementation(norm_modulate)(x.nan_to_num(0, 0), None, x, None, 1e-6, True, *INT8),
    ):
        assert (values * scales).isfinite().any(-1).flatten().tolist() == [True, False]


def test_a_group_may_straddle_the_plain_and_the_gated_part(implementation, normal):
    gate, plain, code = normal(1, 2, 1152, torch.float32), normal(1, 2, 384, torch.float32), RowCode(torch.int8, 256)
    expected = torch.cat([plain, functional.silu(gate.double())], -1)
    assert_rows(implementation(activate)(gate, None, plain, "silu", *code), expected, torch.float32, code)


@pytest.mark.kernel
@pytest.mark.parametrize("code", [E4M3, INT8], ids=["e4m3", "int8"])
def test_quantize_kernel_gives_the_bytes_of_the_reference(normal, code):
    x = normal(2, 5, 1088, torch.bfloat16).transpose(1, 2).contiguous().transpose(1, 2)
    (values, scales), (expected, expected_scales) = (
        quantize_tokens.kernel(x, *code),
        quantize_tokens.reference(x, *code),
    )
    assert torch.equal(scales, expected_scales)
    # A GPU may round through float16 on its way to E4M3, which moves a few near-ties.
    assert (values.view(torch.uint8) != expected.view(torch.uint8)).float().mean() < 0.01


@dtypes
@quantizing
@pytest.mark.parametrize("form", ["swiglu", "swiglu after attention", "gelu", "sigmoid"])
def test_activate(implementation, normal, dtype, code, form):
    gate, up, plain = normal(2, 3, 1216, dtype) * 3, normal(2, 3, 1216, dtype), normal(2, 3, 448, dtype)
    swiglu = functional.silu(gate.double()) * up
    arguments, expected = {
        "swiglu": ((up, None, "silu"), swiglu),
        "swiglu after attention": ((up, plain, "silu"), torch.cat([plain, swiglu], -1)),
        "gelu": ((None, None, "gelu"), functional.gelu(gate.double(), approximate="tanh")),
        "sigmoid": ((up, None, "sigmoid"), gate.double().sigmoid() * up),
    }[form]
    assert_rows(implementation(activate)(gate, *arguments, *code), expected, dtype, code)


@dtypes
@quantizing
@pytest.mark.parametrize("modulation", [(2, 1), (1, 1), (2, 3)], ids=["per sample", "shared", "per token"])
def test_layer_norm(implementation, normal, dtype, code, modulation):
    x, scale, shift = normal(2, 3, 384, dtype) + 5, normal(*modulation, 384, dtype), normal(*modulation, 384, dtype)
    expected = functional.layer_norm(x.double(), (384,), eps=1e-6) * (1 + scale.double()) + shift
    assert_rows(implementation(norm_modulate)(x, None, scale, shift, 1e-6, True, *code), expected, dtype, code)


@dtypes
def test_rms_norm(implementation, normal, dtype):
    x, weight = normal(2, 3, 200, dtype) + 1, normal(1, 1, 200, dtype).flatten()
    expected = functional.rms_norm(x.double(), (200,), weight.double(), 0.1)
    assert_rows(
        implementation(norm_modulate)(x, weight, None, None, 0.1, False, *UNQUANTIZED), expected, dtype, UNQUANTIZED
    )


@pytest.mark.kernel
def test_a_shape_that_does_not_broadcast_is_not_read_out_of_bounds(normal):
    with pytest.raises(ValueError, match="does not broadcast"):
        norm_modulate.kernel(
            normal(3, 4, 64, torch.float32), None, normal(2, 1, 64, torch.float32), None, 0.1, True, *UNQUANTIZED
        )


@dtypes
@pytest.mark.parametrize("normed", [False, True])
def test_gated_residual(implementation, normal, dtype, normed):
    x, update, gate = normal(2, 3, 384, dtype), normal(2, 3, 384, dtype) * 4, normal(2, 1, 384, dtype)
    weight = normal(1, 1, 384, dtype).flatten() if normed else None
    added = functional.rms_norm(update.double(), (384,), weight.double(), 1e-5) if normed else update.double()
    assert (
        relative_error(implementation(gated_residual)(x, update, gate, weight, 1e-5, False), x + gate * added)
        < ROUNDING[dtype]
    )


@pytest.mark.parametrize("kind", [torch.bool, torch.int64], ids=str)
@pytest.mark.parametrize("tables", [1, 2], ids=["shared", "per sample"])
def test_each_token_takes_the_modulation_that_its_index_picks(implementation, normal, device, kind, tables):
    x, (scale, shift, gate) = normal(2, 5, 96, torch.float32), normal(tables, 4, 288, torch.float32).chunk(3, -1)
    index = torch.tensor([3, 0, 0, 2, 1], device=device).to(kind)
    scales, shifts, gates = (table.double()[:, index.long()] for table in (scale, shift, gate))
    normed = implementation(norm_modulate)(x, None, scale, shift, 1e-6, True, *UNQUANTIZED, index)[0]
    assert relative_error(normed, functional.layer_norm(x.double(), (96,), eps=1e-6) * (1 + scales) + shifts) < 2e-6
    assert relative_error(implementation(gated_residual)(x, x, gate, None, 0.0, False, index), x + gates * x) < 2e-6


def test_residual_clips_float16(implementation, device):
    x = torch.tensor([[[6e4, -6e4, 1, torch.nan]]], dtype=torch.float16, device=device)
    out = implementation(gated_residual)(x, x, None, None, 0.0, True).flatten()
    assert out[:3].tolist() == [65504, -65504, 2]
    assert out[3].isnan()


@dtypes
@pytest.mark.parametrize("lengths", [(5,), (2, 3)], ids=["one stream", "joint"])
@pytest.mark.parametrize("table", ["real", "complex"])
def test_norm_rope(implementation, normal, device, dtype, lengths, table):
    heads, size = 10, 32
    queries, keys, values = ([normal(2, length, heads * size, dtype) for length in lengths] for _ in range(3))
    query_weights, key_weights = ([normal(1, 1, size, dtype).flatten() for _ in lengths] for _ in range(2))
    angles = torch.randn(5, size // 2, device=device) * 3
    cos, sin = angles.cos().repeat_interleave(2, -1), angles.sin().repeat_interleave(2, -1)
    pairs = torch.stack([angles.cos(), angles.sin()], -1).flatten(1)
    tables = (
        [list(t[None].split(lengths, 1)) for t in (cos, sin)]
        if table == "real"
        else [list(pairs[None].split(lengths, 1)), []]
    )
    joined_values = values if len(lengths) > 1 else []

    out = implementation(norm_rope)(
        queries[0], queries, keys, joined_values, query_weights, key_weights, *tables, 1e-6, False
    )

    for actual, streams, weights in zip(out, (queries, keys), (query_weights, key_weights), strict=False):
        normed = [
            functional.rms_norm(x.double().unflatten(-1, (heads, size)), (size,), weight.double(), 1e-6)
            for x, weight in zip(streams, weights, strict=True)
        ]
        assert (
            relative_error(actual, apply_rotary_emb(torch.cat(normed, 1), (cos, sin), sequence_dim=1)) < ROUNDING[dtype]
        )
    if joined_values:
        assert torch.equal(out[2].flatten(2), torch.cat(values, 1))


@dtypes
@pytest.mark.parametrize("normed", [False, True])
def test_rope_by_halves_with_fewer_key_heads(implementation, normal, dtype, normed):
    size = 32
    query, key = normal(2, 5, 10 * size, dtype), normal(2, 5, 2 * size, dtype)
    cos, sin = normal(1, 5, size, dtype), normal(1, 5, size, dtype)
    weights = [[normal(1, 1, size, dtype).flatten()] if normed else [] for _ in range(2)]
    heads = [x.double().unflatten(-1, (-1, size)) for x in (query, key)]
    if normed:
        heads = [functional.rms_norm(x, (size,), w.double(), 1e-6) for x, (w,) in zip(heads, weights, strict=True)]

    out = implementation(norm_rope)(query, [query], [key], [], *weights, [cos], [sin], 1e-6, True)

    for actual, expected in zip(out, apply_rotary_pos_emb(*heads, cos, sin, unsqueeze_dim=2), strict=True):
        assert relative_error(actual, expected) < ROUNDING[dtype]


@dtypes
@pytest.mark.parametrize("halves", [0, 16, 12], ids=["adjacent", "halves", "partial"])
@pytest.mark.parametrize("across", [False, True], ids=["by head", "across heads"])
def test_row_rope(implementation, normal, device, dtype, halves, across):
    heads, size = 5, 32
    x, weight = normal(2, 3, heads * size, dtype), normal(1, 1, heads * size if across else size, dtype).flatten()
    angles = torch.randn(*((2, 3, heads) if across else (1, 3, 1)), halves or size // 2, device=device) * 3
    tables = [table if halves else table.repeat_interleave(2, -1) for table in (angles.cos(), angles.sin())]
    expected = functional.rms_norm(x.double().unflatten(-1, (-1, len(weight))), weight.shape, weight.double(), 1e-6)
    expected = expected.view(2, 3, heads, size)
    real, imaginary = (slice(halves), slice(halves, 2 * halves)) if halves else (slice(0, None, 2), slice(1, None, 2))
    turned = torch.complex(expected[..., real], expected[..., imaginary]) * torch.exp(1j * angles.double())
    expected[..., real], expected[..., imaginary] = turned.real, turned.imag

    out = implementation(row_rope)(x.unflatten(-1, (heads, size)), weight, *tables, 1e-6, halves)
    assert relative_error(out, expected) < ROUNDING[dtype]


@dtypes
def test_every_e4m3_value_decodes_exactly(implementation, device, dtype):
    codes = torch.tensor([code for code in range(256) if code & 0x7F != 0x7F], dtype=torch.uint8).repeat(3, 9)
    scales = torch.tensor([1.0, 3e-4, 17.0])
    expected = (codes.view(torch.float8_e4m3fn).float() * scales[:, None]).to(dtype)
    assert torch.equal(implementation(fp8_decode)(codes.to(device), scales.to(device), dtype).cpu(), expected)


@pytest.mark.gpu
def test_a_remembered_kernel_is_not_reused_for_another_alignment_stride_or_dtype(device):
    storage = torch.randn(4096, device=device)
    for dtype, offset, stride in [*itertools.product((torch.bfloat16, torch.float16), (0, 1), (256, 257))] * 2:
        x = storage.to(dtype).as_strided((1, 3, 256), (0, stride, 1), offset)
        assert torch.equal(gated_residual.kernel(x, x, None, None, 0.0, False), 2 * x)


@pytest.mark.gpu
def test_offsets_past_two_to_the_31(device):
    tokens, width = 2**31 // 4096 + 8, 4096
    x = torch.randn(1, tokens, width, device=device, dtype=torch.bfloat16)
    weight, table = x[0, 0, :128].clone(), torch.randn(1, tokens, 128, device=device)
    calls = {
        activate: lambda x, _: (x, x, None, "silu", *UNQUANTIZED),
        quantize_tokens: lambda x, _: (x, *INT8),
        norm_modulate: lambda x, _: (x, None, x, x, 1e-6, True, *UNQUANTIZED),
        gated_residual: lambda x, _: (x, x, x, None, 0.0, False),
        norm_rope: lambda x, table: (x, [x], [x], [], [weight], [weight], [table], [], 1e-6, False),
        row_rope: lambda x, table: (x.unflatten(-1, (-1, 128)), weight, table[:, :, None], table[:, :, None], 1e-6, 0),
    }
    for operation, arguments in calls.items():
        whole, end = operation.kernel(*arguments(x, table)), operation.reference(*arguments(x[:, -4:], table[:, -4:]))
        whole, end = (out if isinstance(out, torch.Tensor) else out[0] for out in (whole, end))
        assert relative_error(whole[:, -4:].float(), end.float()) < 0.01
        del whole


@pytest.mark.parametrize(("columns", "rows", "low", "high"), [(64, 70, 0, 15), (32, 1, -128, 127)])
def test_a_panel_s_columns_aim_at_the_errors_before_them(implementation, device, columns, rows, low, high):
    values, carries = torch.randn(columns, rows, device=device), torch.randn(columns, columns, device=device).T / 8
    steps = (torch.rand_like(values) + 1) / high
    aims = values + torch.randn_like(values) * steps
    codes, errors = implementation(round_panel)(aims, values, steps, 1 / steps, carries, low, high)
    assert torch.allclose(errors.double(), values.double() - codes * steps.double(), atol=1e-6)
    ideal = ((aims + carries.double().triu(1).T @ errors.double()) / steps).clamp(low, high)
    assert codes.dtype == torch.int8 and (codes - ideal).abs().max() < 0.501
