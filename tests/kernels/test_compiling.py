"""The kernels build for each GPU generation, which needs no GPU."""

import pytest

from diffusers_omni_quant.kernels import activate, fp8_decode, norm, residual, rope
from tests.support.triton_tools import INTERPRETED, compile_for_gpu

pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(INTERPRETED, reason="the interpreter compiles nothing")

CONSTANTS = {
    "EPS": 1e-6,
    "WIDTH": 384,
    "BLOCK": 512,
    "PLAIN": 256,
    "GATED": 768,
    "CHUNK": 512,
    "HEADS": 6,
    "KEY_HEADS": 2,
    "SIZE": 128,
    "GROUP": 8,
}
SWITCHES = {"CENTER": True, "CLIP": True, "GELU": False, "HALVES": True}


def build(kernel, arch, quantize):
    known = CONSTANTS | SWITCHES | {"QUANTIZE": quantize}
    special = {"out": "*fp8e4nv" if quantize else "*bf16", "scales": "*fp32", "packed": "*u8", "cosine": "*fp32"}
    signature = {
        name: "i32" if name.endswith(("_batch", "_token", "_tokens")) else special.get(name, "*bf16")
        for name in kernel.arg_names
        if name not in known
    }
    return compile_for_gpu(kernel, arch, signature, {name: known[name] for name in kernel.arg_names if name in known})


@pytest.mark.parametrize(
    "kernel",
    [
        activate.activate_kernel,
        norm.norm_kernel,
        residual.residual_kernel,
        rope.rope_kernel,
        fp8_decode.fp8_decode_kernel,
    ],
    ids=lambda kernel: getattr(kernel, "__name__", ""),
)
def test_unquantized_forms_build_without_fp8_units(kernel):
    assert "e4m3" not in build(kernel, 80, quantize=False).asm["ptx"]


@pytest.mark.parametrize("arch", [89, 90])
@pytest.mark.parametrize("kernel", [activate.activate_kernel, norm.norm_kernel], ids=["activate", "norm"])
def test_quantizing_forms_saturate_in_hardware(kernel, arch):
    assert "cvt.rn.satfinite.e4m3x2" in build(kernel, arch, quantize=True).asm["ptx"]
