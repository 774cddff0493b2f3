"""A weight's bytes do not depend on the machine that rounds it."""

import pytest
import torch

from diffusers_omni_quant.kernels.weight_rounding import round_weight, weight_rounding_kernel, weight_scales
from tests.support.triton_tools import INTERPRETED, compile_for_gpu

CODES = [(torch.int8, 256, 2304), (torch.int8, 16, 48), (torch.int8, 1, 7), (torch.float8_e4m3fn, 1, 2100)]


@pytest.mark.kernel
@pytest.mark.parametrize("source", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize(("dtype", "rotation", "width"), CODES, ids=str)
def test_the_kernel_gives_the_bytes_of_torch_on_a_cpu(source, dtype, rotation, width, device):
    count = 8 if INTERPRETED else 2048
    rows = (torch.randn(count, width) * torch.randn(count, width).mul(3).exp()).clamp(-6e4, 6e4).to(source)
    rows[0], rows[1] = 0, (torch.arange(width) % 1793 - 896) / 2  # With a scale of 1, FP8 meets its ties.
    codes, scales = round_weight.reference(rows, dtype, rotation)
    for actual, expected in zip(round_weight.kernel(rows.to(device), dtype, rotation), (codes, scales), strict=True):
        assert torch.equal(actual.cpu(), expected)
    assert torch.equal(weight_scales.kernel(rows.to(device), dtype, rotation).cpu(), scales)


@pytest.mark.kernel
@pytest.mark.parametrize("bad", [torch.nan, -torch.inf])
def test_a_value_that_is_not_finite_shows_in_its_row_s_scale(bad, device):
    rows = torch.randn(2, 256, device=device)
    rows[1, 77] = bad
    assert round_weight.kernel(rows, torch.int8, 256)[1].isfinite().tolist() == [True, False]


@pytest.mark.skipif(INTERPRETED, reason="the interpreter compiles nothing")
def test_fp8_weights_need_no_fp8_units():
    pytest.importorskip("triton")
    types = {"out": "*u8", "scales": "*fp32", "rows": "*bf16", "width": "i32"}
    constants = {"IS_INT8": False, "ROTATION": 1, "BLOCK": 2048}
    ptx = compile_for_gpu(weight_rounding_kernel, 80, types, constants, enable_fp_fusion=False).asm["ptx"]
    assert "cvt.rn.satfinite" not in ptx and "fma." not in ptx
