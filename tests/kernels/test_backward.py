"""Each kernel's gradients, by its Triton backward and by that one's reference, against autograd in float64."""

import pytest
import torch
from torch.nn import functional

from diffusers_omni_quant.kernels.activate import activate, activate_backward
from diffusers_omni_quant.kernels.norm import norm_backward, norm_modulate
from diffusers_omni_quant.kernels.residual import gated_residual, residual_backward
from diffusers_omni_quant.kernels.rope import norm_rope
from diffusers_omni_quant.kernels.row_rope import rope_backward, row_rope
from diffusers_omni_quant.kernels.rows import E4M3, UNQUANTIZED, RowCode
from diffusers_omni_quant.kernels.transposing import transposed_operand
from tests.support.exact import relative_error, rotate_exactly

ROUNDING = {torch.bfloat16: 6e-3, torch.float32: 5e-6}
CODES = {"unquantized": UNQUANTIZED, "e4m3": E4M3, "int8": RowCode(torch.int8, 64)}
quantizing = pytest.mark.parametrize("code", CODES.values(), ids=CODES)
pytestmark = pytest.mark.usefixtures("implementation")


@pytest.fixture(params=["reference", pytest.param("kernel", marks=pytest.mark.kernel)])
def implementation(request, monkeypatch):
    for operation in (activate_backward, norm_backward, residual_backward, rope_backward, transposed_operand):
        monkeypatch.setattr(operation, "run", getattr(operation, request.param))


@pytest.fixture(params=ROUNDING, ids=str)
def normal(request, device):
    """Slices of larger tensors, as the fused blocks pass them."""
    return lambda *shape: torch.randn(*shape[:-1], shape[-1] + 16, device=device).to(request.param)[..., 16:]


def assert_same_gradients(ours, exact, *inputs):
    def gradients(function, inputs):
        leaves = [each.detach().requires_grad_() for each in inputs]
        outputs, generator = function(*leaves), torch.Generator().manual_seed(1)
        outputs = [outputs] if isinstance(outputs, torch.Tensor) else outputs
        given = [torch.randn(each.shape, generator=generator).bfloat16().to(each) for each in outputs]
        return torch.autograd.grad(outputs, leaves, given)

    expected = gradients(exact, [each.double() for each in inputs])
    for at, actual in enumerate(gradients(ours, inputs)):
        assert relative_error(actual, expected[at]) < ROUNDING[actual.dtype], at


def rows(outputs):
    return outputs[2] if len(outputs) == 3 else outputs[0]


def rms(x, weight):
    return functional.rms_norm(x, x.shape[-1:], weight.double(), 1e-6)


def turned(x, cos, sin, halves=0):
    if not halves:
        return x * cos + torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2) * sin
    pairs = torch.complex(x[..., :halves], x[..., halves : 2 * halves]) * torch.complex(cos.double(), sin.double())
    return torch.cat([pairs.real, pairs.imag, x[..., 2 * halves :]], -1)


@quantizing
@pytest.mark.parametrize("table", [(2, 1), (1, 1), (2, 3), "indexed"], ids=str)
def test_layer_norm(normal, device, code, table):
    index = torch.tensor([True, False, True], device=device) if table == "indexed" else None
    scale, shift = (normal(*(table if index is None else (1, 2)), 320) for _ in range(2))
    picked = slice(None) if index is None else index.long()

    def exact(x, scale, shift):
        values = functional.layer_norm(x, (320,), eps=1e-6) * (1 + scale[:, picked]) + shift[:, picked]
        return rotate_exactly(values, code.rotation)

    def ours(x, scale, shift):
        return rows(norm_modulate(x, None, scale, shift, 1e-6, True, *code, index))

    assert_same_gradients(ours, exact, normal(2, 3, 320) + 2, scale, shift)


@quantizing
def test_rms_norm_with_a_frozen_scale(normal, code):
    weight, scale = normal(320), normal(2, 1, 320)
    assert_same_gradients(
        lambda x: rows(norm_modulate(x, weight, scale, None, 1e-6, False, *code, None)),
        lambda x: rotate_exactly(rms(x, weight) * (1 + scale.double()), code.rotation),
        normal(2, 3, 320),
    )


@quantizing
@pytest.mark.parametrize("form", ["silu", "sigmoid", "gelu", "silu after attention"])
def test_activate(normal, code, form):
    kind = form.split()[0]
    function = {"silu": functional.silu, "sigmoid": torch.sigmoid}.get(kind)

    def exact(gate, up=1, plain=None):
        values = (function(gate) if function else functional.gelu(gate, approximate="tanh")) * up
        return rotate_exactly(values if plain is None else torch.cat([plain, values], -1), code.rotation)

    def ours(gate, up=None, plain=None):
        return rows(activate(gate, up, plain, kind, *code))

    width, count = (1120, 3) if "attention" in form else (1216, 1 if kind == "gelu" else 2)
    assert_same_gradients(ours, exact, *[normal(2, 3, width) * 2, normal(2, 3, width), normal(2, 3, 96)][:count])


@pytest.mark.parametrize("is_normed", [False, True])
@pytest.mark.parametrize("gate_is", ["trained", "frozen", "absent"])
def test_residual(normal, device, is_normed, gate_is):
    weight, index = normal(320) if is_normed else None, torch.tensor([1, 0, 1], device=device)
    table = None if gate_is == "absent" else normal(2, 2, 320)

    def exact(x, update, gate=table):
        return x + (rms(update, weight) if is_normed else update) * (1 if gate is None else gate[:, index])

    def ours(x, update, gate=table):
        return gated_residual(x, update, gate, weight, 1e-6, False, index)

    assert_same_gradients(ours, exact, normal(2, 3, 320), normal(2, 3, 320), *[table] * (gate_is == "trained"))


def test_what_is_clipped_has_no_gradient(device):
    x = torch.tensor([[[6e4, 1, -6e4, 2] * 4]], dtype=torch.float16, device=device, requires_grad=True)
    gated_residual(x, x.detach(), None, None, 0.0, True, None).backward(torch.ones_like(x))
    assert x.grad.flatten().tolist() == [0, 1, 0, 1] * 4


@pytest.mark.parametrize(("across", "halves"), [(True, 0), (True, 16), (False, 12)])
def test_row_rope(normal, across, halves):
    weight, (cos, sin) = normal(96 if across else 32), normal(2, 1, 5, 3, halves or 32).float()

    def exact(x):
        return turned(rms(x.flatten(2), weight).view(x.shape) if across else rms(x, weight), cos, sin, halves)

    assert_same_gradients(lambda x: row_rope(x, weight, cos, sin, 1e-6, halves), exact, normal(2, 5, 3, 32))


@pytest.mark.parametrize("form", ["tables", "complex", "halves without a norm"])
def test_rope_of_two_streams_with_grouped_keys(normal, form):
    lengths, halves, weights = [2, 3], 16 * ("halves" in form), normal(2, 2, 32)
    cos, sin = normal(2, 1, 5, 16).float()
    spread = [each.repeat(1, 1, 2) if halves else each.repeat_interleave(2, -1) for each in (cos, sin)]
    tables = [torch.stack([cos, sin], -1).flatten(-2), None] if form == "complex" else spread

    def ours(*projections):
        streams = [list(each.split(lengths, 1)) for each in projections]
        cosines, sines = ([] if each is None else list(each.split(lengths, 1)) for each in tables)
        norms = ([], []) if halves else map(list, weights)
        return norm_rope(streams[0][0], *streams, *norms, cosines, sines, 1e-6, halves=bool(halves))

    def exact(*projections):
        *both, value = (each.unflatten(-1, (-1, 32)) for each in projections)
        if not halves:
            both = [torch.cat(list(map(rms, x.split(lengths, 1), w)), 1) for x, w in zip(both, weights, strict=True)]
        table = [each[:, :, None] for each in ((cos, sin) if halves else spread)]
        return [*(turned(x, *table, halves) for x in both), value]

    assert_same_gradients(ours, exact, normal(2, 5, 320), normal(2, 5, 64), normal(2, 5, 64))


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn], ids=str)
@pytest.mark.parametrize(("rows", "columns", "rotation"), [(512, 80, 256), (320, 64, 64), (48, 130, 16), (7, 16, 1)])
def test_a_transposed_operand_is_the_nearest_there_is(device, dtype, rows, columns, rotation):
    if dtype != torch.int8 and device.type == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs FP8 units")
    codes = (torch.randn(rows, columns, device=device) * 40).clamp(-128, 127)
    codes[:, 1], codes[:, 2] = 0, -128
    codes = codes.to(dtype)
    values, scales = transposed_operand.run(codes, rotation)
    expected = rotate_exactly(codes.double().t().contiguous(), rotation)
    assert values.is_contiguous() and not values[1].any()
    assert relative_error(scales, expected.abs().amax(1) / 127) < 1e-5
    assert (values - expected / scales[:, None]).abs().max() < 0.501
