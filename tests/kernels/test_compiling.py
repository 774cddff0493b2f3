"""The kernels build for each GPU generation, which needs no GPU."""

import re
from types import SimpleNamespace

import pytest
import torch

from diffusers_omni_quant.kernels import (
    activate,
    fp8_decode,
    int8_decode,
    norm,
    panel,
    residual,
    rope,
    row_rope,
    scaled_gemm,
    tiles,
    transposing,
)
from diffusers_omni_quant.kernels.attention import operands, portable, routing
from tests.support.triton_tools import INTERPRETED, compile_for_gpu, spilled_bytes

pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(INTERPRETED, reason="the interpreter compiles nothing")

ARCHITECTURES = (80, 86, 89, 90, 120)
CONSUMER_SHARED_MEMORY = 99 * 1024
# The tensor cores' instruction for each type of operand, in any generation's spelling.
TENSOR_CORES = {"*i8": r"mma\S*(\.s32\.s8\.s8|kind::i8)", "*fp8e4nv": r"mma\S*(\.f32\.e4m3\.e4m3|kind::f8f6f4)"}
CONSTANTS = {"EPS": 1e-6, "WIDTH": 1536, "BLOCK": 2048, "PLAIN": 256, "CHUNK": 1024, "ROWS": 32, "STEP": 512}
HEADS = {"HEADS": 6, "KEY_HEADS": 2, "SIZE": 128, "GROUP": 8}
SWITCHES = {
    "CENTER": True,
    "CLIP": True,
    "ROUND": True,
    "KIND": "sigmoid",
    "ACROSS": True,
    "HALF": 48,
    "HALVES": True,
    "RAGGED": False,
}
TYPES = {"scales": "*fp32", "x_scales": "*fp32", "packed": "*u8", "codes": "*i8", "cosine": "*fp32", "index": "*i64"}
NUMBERS = ("_batch", "_token", "tokens", "width", "depth", "size_class", "_head", "tiles", "count")

ROW_KERNELS = pytest.mark.parametrize("kernel", [activate.activate_kernel, norm.norm_kernel], ids=["activate", "norm"])


def build(kernel, arch, rotation=1, tile=None, options=None, rank=0, constants=None, **types):
    known = CONSTANTS | HEADS | SWITCHES | {"ROTATION": rotation} | (constants or {})
    known |= dict(zip(("ROWS", "COLUMNS", "STEP"), tile.shape, strict=True)) if tile else {"COLUMNS": 64}
    known |= {"RANK": rank} | ({} if rank else {"hidden": None, "up": None})
    signature = {
        name: "i32" if name.endswith(NUMBERS) else (TYPES | types).get(name, "*bf16")
        for name in kernel.arg_names
        if name not in known
    }
    options = {"num_warps": tile.warps, "num_stages": tile.stages} if tile else options or {}
    constants = {name: known[name] for name in kernel.arg_names if name in known}
    return compile_for_gpu(kernel, arch, signature, constants, **options)


def assert_fits(compiled, arch):
    # On sm_100 sums wait in tensor memory, and spill only once, as they are read back.
    assert spilled_bytes(compiled) <= (128 if arch == 100 else 48)
    assert compiled.metadata.shared <= (227 * 1024 if arch in (90, 100) else CONSUMER_SHARED_MEMORY)


@pytest.mark.parametrize(
    "kernel",
    [
        activate.activate_kernel,
        norm.norm_kernel,
        residual.residual_kernel,
        rope.rope_kernel,
        row_rope.row_rope_kernel,
        activate.activate_backward_kernel,
        norm.norm_backward_kernel,
        residual.residual_backward_kernel,
        row_rope.rope_backward_kernel,
        fp8_decode.fp8_decode_kernel,
        int8_decode.int8_decode_kernel,
        int8_decode.thin_product_kernel,
    ],
    ids=lambda kernel: getattr(kernel, "__name__", ""),
)
def test_unquantized_forms_build_without_fp8_units(kernel):
    assert "e4m3" not in build(kernel, 80, rotation=256).asm["ptx"]


@pytest.mark.parametrize("arch", [89, 90])
@ROW_KERNELS
def test_fp8_forms_saturate_in_hardware(kernel, arch):
    assert "cvt.rn.satfinite.e4m3x2" in build(kernel, arch, out="*fp8e4nv").asm["ptx"]


@pytest.mark.parametrize("arch", ARCHITECTURES)
@ROW_KERNELS
def test_int8_forms_rotate_without_shared_memory_or_fp8(kernel, arch):
    compiled = build(kernel, arch, rotation=256, out="*i8")
    assert "e4m3" not in compiled.asm["ptx"]
    assert compiled.metadata.shared <= 64  # For the row's sums and peak.


@pytest.mark.parametrize("tile", tiles.CANDIDATES, ids=str)
@pytest.mark.parametrize(
    ("arch", "operand"),
    [*((arch, "*i8") for arch in (80, 86, 89, 90, 100, 120)), *((arch, "*fp8e4nv") for arch in (89, 100, 120))],
)
def test_the_portable_product_runs_on_tensor_cores_and_fits(tile, arch, operand):
    compiled = build(scaled_gemm.portable_kernel, arch, tile=tile, x=operand, weight="*u8")
    assert re.search(TENSOR_CORES[operand], compiled.asm["ptx"]) and "cp.async" in compiled.asm["ptx"]
    assert_fits(compiled, arch)


@pytest.mark.parametrize("tile", tiles.CANDIDATES, ids=str)
@pytest.mark.parametrize(("arch", "operand"), [(86, "*i8"), (89, "*fp8e4nv"), (120, "*i8")])
def test_the_portable_product_fits_with_an_adapter(tile, arch, operand):
    compiled = build(scaled_gemm.portable_kernel, arch, tile=tile, rank=64, x=operand, weight="*u8")
    assert ".f32.bf16.bf16" in compiled.asm["ptx"]
    assert_fits(compiled, arch)


@pytest.mark.parametrize("tile", tiles.AMD_CANDIDATES, ids=str)
@pytest.mark.parametrize("arch", ["gfx1100", "gfx1201"])
def test_the_portable_product_fits_a_radeon(tile, arch):
    compiled = build(scaled_gemm.portable_kernel, arch, tile=tile, x="*i8", weight="*u8")
    assert "v_wmma_i32" in compiled.asm["amdgcn"]
    assert spilled_bytes(compiled) == 0 and compiled.metadata.shared <= 64 * 1024


@pytest.mark.parametrize(("arch", "operand"), [(86, "*i8"), (89, "*fp8e4nv"), (120, "*i8")])
def test_transposing_a_weight_runs_on_tensor_cores_and_fits(arch, operand):
    types, constants = {"codes": operand, "out": "*i8", "peaks": "*fp32"}, {"TILES": 1}
    compiled = build(transposing.transpose_kernel, arch, 256, constants=constants, **types)
    assert ".f32.f16.f16" in compiled.asm["ptx"]
    assert_fits(compiled, arch)


@pytest.fixture
def build_for_hopper(monkeypatch):
    """Gives a list, into which the kernel is built for sm_90 where it would be launched."""
    from triton.backends.compiler import GPUTarget
    from triton.runtime import driver

    stand_in = SimpleNamespace(
        get_current_device=lambda: "sm_90",
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
    )
    monkeypatch.setattr(driver, "_active", stand_in)

    def watch(kernel):
        built, run = [], type(kernel).run
        monkeypatch.setattr(
            kernel, "run", lambda *args, **named: built.append(run(kernel, *args, **named | {"warmup": True}))
        )
        return built

    return watch


@pytest.mark.parametrize(("code", "rank"), [(torch.int8, 0), (torch.int8, 12), (torch.float8_e4m3fn, 64)], ids=str)
def test_the_product_s_hopper_form_fits(build_for_hopper, code, rank):
    from diffusers_omni_quant.kernels import scaled_gemm_hopper

    built, out = build_for_hopper(scaled_gemm_hopper.hopper_kernel), torch.zeros(256, 256, dtype=torch.bfloat16)
    x, scales, adapter = out.to(code), out[0].float(), out[:, :rank].contiguous() if rank else None
    scaled_gemm_hopper.launch(1, out, x, x, scales, scales, out[0], adapter, adapter)
    assert re.search(TENSOR_CORES["*i8" if code == torch.int8 else "*fp8e4nv"], built[0].asm["ptx"])
    assert (".f32.bf16.bf16" in built[0].asm["ptx"]) == (rank > 0)
    assert_fits(built[0], 90)


@pytest.mark.parametrize("arch", [80, 120])
def test_rounding_a_panel_fits_a_consumer_card(arch):
    types = dict.fromkeys(("errors", "aims", "values", "steps", "inverse_steps", "carries"), "*fp32")
    compiled = build(panel.panel_kernel, arch, options={"num_warps": 1}, low="fp32", high="fp32", **types)
    assert compiled.metadata.shared <= CONSUMER_SHARED_MEMORY


def build_attention(kernel, arch, without=(), queries=64, **options):
    floats = ("query_scales", "block_scales", "greatest", "centre", "biases", "bias_factors", "scores")
    types = dict.fromkeys((*floats, "key_means", "value_means", "query_means"), "*fp32")
    types |= dict.fromkeys(("order", "lists", "lengths", "halved", "ranks", "routed"), "*i32")
    types |= dict.fromkeys(("key_biases", "summary_biases"), "*fp16") | {"unseen": "*i64", "mask": "*u1"}
    types |= {"queries": "*i8", "keys": "*i8", "values": "*fp8e4nv" if arch >= 89 else "*fp16"}
    types |= dict.fromkeys(("ordered", "first", "stored", "level"), "i32")
    constants = {"BLOCK": operands.BLOCK, "QUERIES": queries, "SHARING": 3} | dict.fromkeys(without)
    return build(kernel, arch, 64, options=options, constants=constants, **types)


@pytest.mark.parametrize("is_sparse", [False, True], ids=["dense", "sparse"])
@pytest.mark.parametrize("arch", [*ARCHITECTURES, 100])
def test_attention_runs_on_tensor_cores_and_fits(arch, is_sparse):
    dense_tile = portable.DENSE_TILES[torch.float8_e4m3fn if arch >= 89 else torch.float16]
    queries, warps, stages = portable.SPARSE_TILE if is_sparse else dense_tile
    without = ("key_biases", "bias_factors", *(() if is_sparse else routing.Routes._fields))
    compiled = build_attention(portable.attention_kernel, arch, without, queries, num_warps=warps, num_stages=stages)
    assert re.search(TENSOR_CORES["*i8"], compiled.asm["ptx"])
    assert bool(re.search(TENSOR_CORES["*fp8e4nv"], compiled.asm["ptx"])) == (arch >= 89)
    assert_fits(compiled, arch)


@pytest.mark.parametrize("arch", [86, 89])
def test_attention_with_an_additive_mask_fits_a_consumer_card(arch):
    queries, warps, stages = portable.DENSE_TILES[torch.float8_e4m3fn if arch >= 89 else torch.float16]
    options = {"num_warps": warps, "num_stages": stages}
    compiled = build_attention(portable.attention_kernel, arch, routing.Routes._fields, queries, **options)
    assert_fits(compiled, arch)


@pytest.mark.parametrize("arch", [80, 89])
@pytest.mark.parametrize("kernel", [operands.key_kernel, operands.query_kernel], ids=["k", "q"])
def test_attention_s_rounding_fits_a_consumer_card(kernel, arch):
    assert build_attention(kernel, arch, num_warps=operands.WARPS).metadata.shared <= CONSUMER_SHARED_MEMORY


@pytest.mark.parametrize(("size", "is_sparse"), [(64, False), (128, False), (128, True)])
def test_attention_s_hopper_form_builds(build_for_hopper, size, is_sparse, monkeypatch):
    from diffusers_omni_quant.kernels.attention import hopper

    built = build_for_hopper(hopper.hopper_kernel)
    monkeypatch.setattr(operands.Launcher, "__call__", lambda *_: None)
    x, order = torch.zeros(1, 200, 2, size, dtype=torch.bfloat16), torch.zeros(1, 2, 200, dtype=torch.int32)
    packed, scores = operands.pack(x, x, x, None, torch.float8_e4m3fn, None, order if is_sparse else None)
    hopper.launch(x, packed, routing.launch(scores, order, order, 0.2) if is_sparse else routing.Routes())
    assert ".s32.s8.s8" in built[0].asm["ptx"] and ".f32.e4m3.e4m3" in built[0].asm["ptx"]
