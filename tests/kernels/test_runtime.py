"""A kernel that is missing or fails costs speed, is mentioned once, and never costs the result."""

import subprocess
import sys
import warnings

import pytest
import torch

from diffusers_omni_quant.kernels import fp8_gemm, runtime
from diffusers_omni_quant.kernels.activate import activate, quantize_tokens
from diffusers_omni_quant.kernels.norm import norm_modulate
from diffusers_omni_quant.kernels.residual import gated_residual
from tests.support.models import relative_error


@pytest.fixture
def launching(monkeypatch, device):
    """Operations try their kernels on this machine's device, and forget failures afterwards."""
    monkeypatch.setattr(runtime, "_failures", {})
    monkeypatch.setattr(runtime, "triton_obstacle", lambda device: None)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: device.index)


def fail(*args, **kwargs):
    raise RuntimeError("no compiler found")


@pytest.mark.usefixtures("launching")
def test_a_failing_kernel_falls_back_and_says_so_once(monkeypatch, device):
    monkeypatch.setattr(gated_residual, "kernel", fail)
    x = torch.randn(1, 2, 8, device=device)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = [gated_residual(x, x, None, None, 0.0, False) for _ in range(3)]
    assert all(torch.equal(result, 2 * x) for result in results)
    assert ["no compiler found" in str(warning.message) for warning in caught] == [True]
    assert "no compiler found" in gated_residual.obstacle(device)


@pytest.mark.usefixtures("launching")
def test_bad_arguments_do_not_switch_a_kernel_off(device):
    x = torch.randn(1, 2, 8, device=device)
    with pytest.raises(RuntimeError):
        gated_residual(x, x[..., :3], None, None, 0.0, False)
    assert gated_residual.obstacle(device) is None


@pytest.mark.usefixtures("launching")
def test_a_build_whose_fp8_product_raises_is_found_by_the_probe(monkeypatch, device):
    monkeypatch.setattr(torch, "_scaled_mm", fail)
    monkeypatch.setattr(fp8_gemm, "has_fp8_units", lambda device: True)
    monkeypatch.setattr(fp8_gemm, "_probe", fp8_gemm._probe.__wrapped__)
    with pytest.warns(UserWarning, match="fp8_gemm"):
        assert "no compiler found" in fp8_gemm.fp8_obstacle(device)


def test_a_product_that_refuses_few_rows_gets_padded_ones(monkeypatch, device):
    def picky(rows, *args, product=torch._scaled_mm):
        return product(rows, *args) if len(rows) > 256 else fail()

    monkeypatch.setattr(torch, "_scaled_mm", picky)
    x, (weight, scales) = (
        torch.randn(3, 64, device=device),
        quantize_tokens.reference(torch.randn(32, 64, device=device)),
    )
    arguments = (*quantize_tokens.reference(x), weight.view(torch.uint8), scales.flatten(), None, torch.bfloat16)
    assert relative_error(fp8_gemm.fp8_gemm.kernel(*arguments), fp8_gemm.fp8_gemm.reference(*arguments)) < 0.01


def test_custom_ops_describe_themselves_to_the_compiler(device):
    x = torch.randn(2, 3, 64, device=device)
    checks = ("test_schema", "test_faketensor")
    for operation, arguments in {
        activate: (x, x, x, False, False),
        norm_modulate: (x, None, x, x, 1e-6, True, False),
        gated_residual: (x, x, x, None, 0.0, True),
    }.items():
        assert set(torch.library.opcheck(operation.custom_op, arguments, test_utils=checks).values()) == {"SUCCESS"}


WITHOUT_TRITON = """
import sys
sys.modules["triton"] = None
import torch, transformers
from diffusers_omni_quant import FP8Config, report
device = "cuda" if torch.cuda.is_available() else "cpu"
model = transformers.Qwen3ForCausalLM.from_pretrained(sys.argv[1], quantization_config=FP8Config()).to(device)
with torch.no_grad():
    assert model(torch.tensor([[3, 4]], device=device)).logits.isfinite().all()
print(*{layer.kernel for layer in report(model).components["model"].layers if layer.format == "FP8"})
"""


def test_the_package_works_without_triton(checkpoint):
    done = subprocess.run(
        [sys.executable, "-c", WITHOUT_TRITON, checkpoint("qwen3")[1]], capture_output=True, text=True
    )
    assert done.stdout.strip() == "torch decode, dense GEMM", done.stderr
