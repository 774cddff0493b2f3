"""A kernel that is missing or fails costs speed, is mentioned once, and never costs the result."""

import subprocess
import sys
import warnings
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from diffusers_omni_quant import INT8Config, ggml, report
from diffusers_omni_quant.kernels import fp8_gemm, runtime, scaled_gemm, tiles
from diffusers_omni_quant.kernels.activate import activate, quantize_tokens
from diffusers_omni_quant.kernels.attention import int8_attention
from diffusers_omni_quant.kernels.launcher import Launcher
from diffusers_omni_quant.kernels.norm import norm_modulate
from diffusers_omni_quant.kernels.residual import gated_residual
from diffusers_omni_quant.kernels.rows import E4M3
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
def test_the_portable_product_stands_in_where_hopper_s_does_not_build(monkeypatch, checkpoint, fast_paths, device):
    monkeypatch.setattr(tiles, "is_hopper", lambda device: True)
    monkeypatch.setattr(scaled_gemm, "_FEWEST_FOR_HOPPER", 1)
    monkeypatch.setattr(scaled_gemm, "_hopper_form", fail)
    monkeypatch.setattr(scaled_gemm, "launch_portable", portable := mock.Mock())
    x, scales = quantize_tokens.reference(torch.randn(16, 16), torch.int8, 1)
    with pytest.warns(UserWarning, match="Hopper form") as caught:
        for _ in range(2):
            scaled_gemm.launch(x, scales, x, scales, None, torch.bfloat16)
    assert (len(caught), portable.call_count) == (1, 2)
    monkeypatch.setattr(runtime, "triton_obstacle", lambda device: "no kernel is needed from here on")
    monkeypatch.setattr("diffusers_omni_quant.kernels.int8_gemm.int8_obstacle", lambda device: None)
    model_class, folder = checkpoint("flux2")
    model = model_class.from_pretrained(folder, quantization_config=INT8Config()).to(device)
    assert "no compiler found" in str(report(model))


@pytest.mark.usefixtures("launching")
def test_bad_arguments_do_not_switch_a_kernel_off(device):
    x = torch.randn(1, 2, 8, device=device)
    with pytest.raises(RuntimeError):
        gated_residual(x, x[..., :3], None, None, 0.0, False)
    assert gated_residual.obstacle(device) is None


@pytest.mark.usefixtures("launching")
def test_one_block_type_s_failure_leaves_the_others_on(monkeypatch, device):
    monkeypatch.setattr(ggml.decode, "kernel", fail)
    with pytest.warns(UserWarning, match="for Q8_0 failed"):
        ggml.decode(torch.zeros(1, 34, dtype=torch.uint8, device=device), "Q8_0", torch.float32)
    assert "no compiler found" in ggml.decode_obstacle("Q8_0", device)
    assert ggml.decode_obstacle("Q4_K", device) is None


@pytest.mark.usefixtures("launching")
@pytest.mark.filterwarnings("ignore:torch's FP8 product failed")
@pytest.mark.parametrize(
    ("platform", "capability", "broken", "portable"),
    [
        ("win32", (12, 0), False, True),
        ("linux", (8, 9), False, True),
        ("linux", (9, 0), True, True),
        ("linux", (9, 0), False, False),
    ],
)
def test_fp8_takes_our_product_where_torch_s_is_missing_or_unsound(
    monkeypatch, device, platform, capability, broken, portable
):
    monkeypatch.setattr(fp8_gemm, "sys", SimpleNamespace(platform=platform))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(fp8_gemm, "has_torch_product", fp8_gemm.has_torch_product.__wrapped__)
    monkeypatch.setattr(fp8_gemm, "torch_product", fail if broken else lambda *args: "torch")
    monkeypatch.setattr(scaled_gemm, "launch", lambda *args: "ours")
    assert fp8_gemm.fp8_gemm.kernel(*[torch.empty(512, 8192, device=device)] * 3, *[None] * 3) == (
        "ours" if portable else "torch"
    )


def test_owners_of_amd_gpus_are_not_told_that_they_lack_fp8_units(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    assert "no FP8 product for AMD" in fp8_gemm._hardware_obstacle.__wrapped__(torch.device("cuda", 0))


def test_a_gpu_that_triton_cannot_build_for_is_told_so_before_any_kernel_is_tried(monkeypatch):
    names, obstacle = ["gfx1030", "gfx1201"], runtime.triton_obstacle.__wrapped__
    monkeypatch.setattr(runtime, "triton", SimpleNamespace())
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda gpu: SimpleNamespace(gcnArchName=names[gpu.index]))
    with pytest.warns(UserWarning, match="gfx1030"):
        assert "gfx1030" in obstacle(torch.device("cuda", 0))
    assert obstacle(torch.device("cuda", 1)) is None


@pytest.mark.parametrize(("hip", "asked"), [(None, 1), ("7.0", 2)])
def test_triton_chooses_every_kernel_on_amd_and_is_told_to_fuse(monkeypatch, hip, asked):
    kernel = mock.MagicMock()
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda device: 0, raising=False)
    launcher = Launcher(kernel)
    for _ in range(2):
        launcher((1, 1, 1), 4, torch.empty(64))
    assert [call.kwargs["enable_fp_fusion"] for call in kernel[0].call_args_list] == [True] * asked


def test_a_product_that_refuses_few_rows_gets_padded_ones(monkeypatch, device):
    def picky(rows, *args, product=torch._scaled_mm):
        return product(rows, *args) if len(rows) > 256 else fail()

    monkeypatch.setattr(fp8_gemm, "_scaled_mm", picky)
    x, weight = (quantize_tokens.reference(torch.randn(rows, 64, device=device), *E4M3) for rows in (3, 32))
    arguments = (*x, *weight, None, torch.bfloat16)
    assert relative_error(fp8_gemm.torch_product(*arguments), scaled_gemm.reference(*arguments)) < 0.01


def test_custom_ops_describe_themselves_to_the_compiler(device):
    x = torch.randn(2, 3, 64, device=device)
    checks = ("test_schema", "test_faketensor")
    for operation, arguments in {
        activate: (x, x, x, "silu", torch.int8, 64),
        norm_modulate: (x, None, x, x, 1e-6, True, None, 1),
        int8_attention: (x[None], x[None], x[None], None, torch.float16),
        gated_residual: (x, x, x, None, 0.0, True),
    }.items():
        assert set(torch.library.opcheck(operation.custom_op, arguments, test_utils=checks).values()) == {"SUCCESS"}


WITHOUT_TRITON = """
import sys
sys.modules["triton"] = None
import torch, transformers
from diffusers_omni_quant import FP8Config, INT8Config, report
device = "cuda" if torch.cuda.is_available() else "cpu"
for config in (FP8Config(), INT8Config()):
    model = transformers.Qwen3ForCausalLM.from_pretrained(sys.argv[1], quantization_config=config).to(device)
    with torch.no_grad():
        assert model(torch.tensor([[3, 4]], device=device)).logits.isfinite().all()
    print(*{layer.kernel for layer in report(model).components["model"].layers if layer.format == config.format})
"""


@pytest.mark.slow
def test_the_package_works_without_triton(checkpoint):
    done = subprocess.run(
        [sys.executable, "-c", WITHOUT_TRITON, checkpoint("qwen3")[1]], capture_output=True, text=True
    )
    assert done.stdout.splitlines() == ["torch decode, dense GEMM"] * 2, done.stderr
