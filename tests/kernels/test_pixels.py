"""The VAE's kernels and their references, against torch's own layers in float64."""

import pytest
import torch
from torch.nn import functional

from diffusers_omni_quant.kernels import groups, pixels
from diffusers_omni_quant.kernels.runtime import triton
from tests.support.exact import relative_error
from tests.support.triton_tools import INTERPRETED, compile_for_gpu

ROUNDING = {torch.bfloat16: 3e-3, torch.float32: 2e-6}


@pytest.fixture(params=["reference", pytest.param("kernel", marks=pytest.mark.kernel)])
def form(request):
    return lambda operation: getattr(operation, request.param)


@pytest.mark.parametrize("dtype", ROUNDING, ids=str)
@pytest.mark.parametrize("known", [0, 1, 2])
def test_norm_and_silu_after_earlier_frames(form, device, dtype, known):
    x, history = (torch.randn(2, frames, 2, 35, 96, device=device).to(dtype) for frames in (2, known))
    bias, scale, shift = torch.randn(3, 96, device=device).to(dtype)
    given = history if known else None
    actual = form(pixels.transform_pixels)(x, bias, None, scale, shift, 1e-6, True, 1, [2, 0, 0, 0], False, given)
    expected = functional.silu(functional.rms_norm(x.double() + bias, (96,), scale.double(), 1e-6) + shift)
    assert relative_error(actual[:, 2:], expected) < ROUNDING[dtype]
    assert torch.equal(actual[:, 2 - known : 2], history)
    assert not actual[:, : 2 - known].any()


@pytest.mark.parametrize("zoom", [1, 2])
def test_a_residual_is_added_upsampled_mirrored_and_repeated(form, device, zoom):
    x, residual = torch.randn(2, 2, 2, 2, 5, 3, device=device)
    actual = form(pixels.transform_pixels)(x, None, residual, None, None, None, False, zoom, [1, 1, 1, 1], True)
    expected = functional.interpolate((x + residual).movedim(-1, 1), scale_factor=(1, zoom, zoom))
    expected = functional.pad(expected, (1, 1, 1, 1, 0, 0), "reflect")[:, :, [0, 0, 1, 1]]
    assert torch.equal(actual, expected.movedim(1, -1))


@pytest.mark.parametrize(("mean", "tolerance", "rows"), [(0, 2e-6, ()), (1000, 3e-4, ()), (0, 2e-6, (4,))])
def test_group_norm_frame_by_frame(form, device, mean, tolerance, rows):
    x = torch.randn(2, 2, 5, 61, 48, device=device) + mean
    bias, (weight, offset) = torch.randn(*rows, 48, device=device), torch.randn(2, 48, device=device)
    scale, shift = form(groups.group_affine)(x, bias, weight, offset, 4, 1e-6)
    actual = form(pixels.transform_pixels)(x, None, None, scale, shift)
    frames = (x.double().flatten(0, 1) + bias.view(-1, 1, 1, 48)).movedim(-1, 1)
    expected = functional.group_norm(frames, 4, weight.double(), offset.double(), 1e-6)
    assert relative_error(actual.flatten(0, 1).movedim(-1, 1), expected) < tolerance


@pytest.mark.gpu
def test_offsets_past_two_to_the_31(device):
    x = torch.zeros(1, 17, 1024, 1024, 128, dtype=torch.bfloat16, device=device)
    x[0, -1].normal_()
    ones = torch.ones(128, device=device)
    whole, last = (
        pixels.transform_pixels.kernel(each, None, None, *groups.group_affine.kernel(each, None, ones, ones, 32, 1e-6))
        for each in (x, x[:, -1:])
    )
    assert torch.equal(whole[:, -1:], last)


@pytest.mark.skipif(triton is None or INTERPRETED, reason="needs Triton's compiler")
@pytest.mark.parametrize("arch", [80, 120])
@pytest.mark.parametrize(
    "kernel", [pixels.pixels_kernel, groups.sums_kernel, groups.affine_kernel], ids=["pixels", "sums", "affine"]
)
def test_it_compiles(kernel, arch):
    constants = {"CHANNELS": 96, "BLOCK": 16 if kernel is groups.affine_kernel else 128, "PIXELS": 32}
    constants |= {"PARTS": groups.PARTS}
    types = {
        each.name: "i32" if each.do_not_specialize else "*fp32" if each.name in ("sums", "scale", "shift") else "*bf16"
        for each in kernel.params
        if each.name not in constants
    }
    types |= {"eps": "fp32"} if "eps" in types else {}
    used = {name: value for name, value in constants.items() if name in kernel.arg_names}
    assert ".entry" in compile_for_gpu(kernel, arch, types, used).asm["ptx"]
