"""The rotation against its closed form, and the 8-bit products against float64."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from diffusers_omni_quant.kernels import scaled_gemm, tiles
from diffusers_omni_quant.kernels.activate import quantize_tokens
from diffusers_omni_quant.kernels.int8_decode import int8_decode, thin_product
from diffusers_omni_quant.kernels.int8_gemm import int8_gemm
from diffusers_omni_quant.kernels.rotation import GROUPS, group_for, rotated
from tests.support.exact import hadamard, relative_error, rotate_exactly
from tests.support.triton_tools import INTERPRETED

FAST_ACCUMULATION = 1e-3  # FP8 units keep fewer bits of a sum than float32 does.
ROUNDING = {torch.bfloat16: 3e-3, torch.float16: 4e-4, torch.float32: 2e-6}


@pytest.fixture(params=["reference", pytest.param("kernel", marks=pytest.mark.kernel)])
def implementation(request):
    return lambda operation: getattr(operation, request.param)


@pytest.fixture(autouse=True)
def _no_tuning_in_the_interpreter(monkeypatch):
    if INTERPRETED:
        monkeypatch.setattr(tiles, "measured", lambda *args: tiles.CANDIDATES[-1])


def operands(device, tokens, width, depth, code=torch.int8, biased=True):
    def quantized(rows):
        values = torch.randn(rows, depth, device=device) * (torch.rand(rows, 1, device=device) + 0.1)
        return quantize_tokens.reference(values, code, 1)

    return *quantized(tokens), *quantized(width), torch.randn(width, device=device) if biased else None


def exact(x, x_scales, weight, scales, bias):
    return (x.double() * x_scales) @ (weight.double() * scales).T + (0 if bias is None else bias)


def test_the_matrix_has_the_published_entries():
    matrix = hadamard(256) * 16
    assert [matrix[at].item() for at in ((0, 0), (0, 3), (0, 15), (1, 2), (0, 255))] == [1, -1, 1, -1, 1]


@pytest.mark.parametrize("group", GROUPS)
def test_the_sums_are_that_matrix_and_undo_themselves(group):
    assert torch.equal(rotated(torch.eye(group), group).double(), hadamard(group))
    x = torch.randn(3, 2, 1024)
    assert relative_error(rotated(x, group), rotate_exactly(x, group)) < 1e-6
    assert relative_error(rotated(rotated(x, group), group), x) < 1e-6


def test_a_width_gets_the_largest_group_that_divides_it():
    assert [group_for(width) for width in (3072, 576, 48, 40)] == [256, 64, 16, 1]


@pytest.mark.kernel
@pytest.mark.parametrize("dtype", ROUNDING, ids=str)
@pytest.mark.parametrize("code", [torch.int8, torch.float8_e4m3fn], ids=str)
@pytest.mark.parametrize(
    ("shape", "biased"), [((1, 1, 1), True), ((77, 130, 256), False), ((130, 48, 208), True)], ids=str
)
def test_the_portable_product(device, shape, biased, code, dtype):
    if code.is_floating_point and device.type == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no FP8")
    arguments = operands(device, *shape, code, biased)
    out = scaled_gemm.launch(*arguments, dtype)
    assert out.dtype == dtype
    assert relative_error(out, exact(*arguments)) < 1.5 * ROUNDING[dtype] + FAST_ACCUMULATION * code.is_floating_point


@pytest.mark.kernel
@given(st.integers(1, 140), st.integers(1, 140), st.integers(1, 300))
def test_the_portable_product_takes_any_shape_and_layout(tokens, width, depth):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    x, *others = operands(device, tokens, width, depth)
    out = scaled_gemm.launch(x.t().contiguous().t(), others[0], others[1].view(torch.uint8), *others[2:], torch.float32)
    torch.testing.assert_close(out.double(), exact(x, *others), rtol=1e-5, atol=1e-5)


@pytest.fixture
def hopper_form(device):
    if not tiles.is_hopper(device):
        pytest.skip("this form runs on Hopper only")
    from diffusers_omni_quant.kernels import scaled_gemm_hopper

    return scaled_gemm_hopper.launch


@pytest.mark.gpu
@pytest.mark.parametrize("biased", [False, True])
def test_the_hopper_product_is_the_portable_one_bit_for_bit(hopper_form, device, biased):
    x, x_scales, weight, scales, bias = arguments = operands(device, 2200, 392, 400, biased=biased)
    own, portable = (torch.full((2200, 392), torch.nan, dtype=torch.bfloat16, device=device) for _ in range(2))
    hopper_form(5, own, x, weight, x_scales, scales, bias, None, None)
    scaled_gemm.launch_portable(portable, x, weight, x_scales, scales, bias)
    assert relative_error(own, exact(*arguments)) < ROUNDING[torch.bfloat16]
    assert torch.equal(own, portable)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("code", "dtype"), [(torch.int8, torch.float16), (torch.float8_e4m3fn, torch.bfloat16)], ids=str
)
def test_the_hopper_product_adds_an_adapter_of_any_rank(hopper_form, device, code, dtype):
    for programs, depth, rank, start in ((3, 400, 1, 3), (132, 16, 12, 8), (3, 128, 64, 64), (7, 1024, 328, 4)):
        x, x_scales, weight, scales, bias = arguments = operands(device, 700, 392, depth, code)
        hidden = torch.full((700, 400), torch.nan, dtype=dtype, device=device)[:, start : start + rank].normal_()
        up, out = torch.randn(392, rank, device=device).to(dtype), hidden.new_full((700, 392), torch.nan)
        hopper_form(programs, out, x, weight, x_scales, scales, bias, hidden, up)
        error = relative_error(out, exact(*arguments) + hidden.double() @ up.double().T)
        assert error < ROUNDING[dtype] + FAST_ACCUMULATION * code.is_floating_point


@pytest.mark.parametrize("code", [torch.int8, torch.float8_e4m3fn], ids=str)
@pytest.mark.parametrize(
    ("rank", "dtype"),
    [(1, torch.float16), (24, torch.bfloat16), (136, torch.float16), (300, torch.bfloat16), (8, torch.float32)],
    ids=str,
)
def test_an_adapter_s_second_half_is_added(implementation, device, code, rank, dtype):
    if code.is_floating_point and device.type == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no FP8")
    arguments = operands(device, 70, 272, 48, code)
    hidden, up = (
        torch.randn(70, rank + 3, device=device).to(dtype)[:, 3:],
        torch.randn(272, rank, device=device).to(dtype),
    )
    out = implementation(int8_gemm)(*arguments, dtype, hidden, up)
    error = relative_error(out, exact(*arguments) + hidden.double() @ up.double().T)
    assert error < 1.5 * ROUNDING[dtype] + FAST_ACCUMULATION * code.is_floating_point


@pytest.mark.kernel
def test_a_narrower_weight_is_not_read_out_of_bounds(device):
    x, x_scales, *_ = operands(device, 2, 16, 256)
    with pytest.raises(ValueError, match="does not fit"):
        scaled_gemm.launch(x, x_scales, *operands(device, 2, 16, 128)[2:], torch.float32)


@pytest.mark.gpu
def test_an_unknown_card_times_its_tiles_once(device, monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tiles, "is_hopper", lambda device: False)
    timings, timer = [], tiles._milliseconds
    monkeypatch.setattr(tiles, "_milliseconds", lambda *args, **kwargs: timings.append(1) or timer(*args, **kwargs))
    for tokens in (300, 512):  # As in a new process, the second time.
        monkeypatch.setattr(scaled_gemm, "_chosen", {})
        tiles._tuner.cache_clear()
        arguments = operands(device, tokens, 512, 768)
        assert relative_error(scaled_gemm.launch(*arguments, torch.float32), exact(*arguments)) < 1e-6
    tiles._tuner.cache_clear()
    assert len(timings) == len(tiles.CANDIDATES)


@pytest.mark.gpu
@pytest.mark.parametrize("portable", [False, True])
def test_offsets_past_two_to_the_31(device, portable):
    x, x_scales, weight, scales, bias = operands(device, 8, 4096, 4096)
    many, many_scales = x.repeat(2**16 + 1, 1), x_scales.repeat(2**16 + 1, 1)
    out = torch.empty(len(many), 4096, dtype=torch.bfloat16, device=device)
    if portable:
        scaled_gemm.launch_portable(out, many, weight, many_scales, scales, bias)
    else:
        out = scaled_gemm.launch(many, many_scales, weight, scales, bias, torch.bfloat16)
    assert relative_error(out[-8:], exact(x, x_scales, weight, scales, bias)) < 0.01


@pytest.mark.parametrize(("columns", "group"), [(3072, 1024), (2304, 256), (576, 64), (48, 16), (40, 1)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_int8_rows_decode_and_multiply_unrounded_tokens(implementation, device, columns, group, dtype):
    codes = torch.randint(-128, 128, (37, columns), dtype=torch.int8, device=device)
    scales, bias = torch.rand(37, device=device) / 100, torch.randn(37, device=device).to(dtype)
    weight, x = rotate_exactly(codes, group) * scales[:, None], torch.randn(3, columns, device=device).to(dtype)
    assert relative_error(implementation(int8_decode)(codes, scales, group, dtype), weight) < ROUNDING[dtype]
    out = implementation(thin_product)(x, codes, scales, bias, group)
    assert relative_error(out, x.double() @ weight.T + bias) < ROUNDING[dtype]
