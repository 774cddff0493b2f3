import re

import numpy as np
import pytest
import torch

from diffusers_omni_quant.ggml import ENCODABLE, FORMATS, decode, decode_to_operand, decoding
from diffusers_omni_quant.ggml.decode_kernel import NUM_WARPS, TILE, constants, decode_kernel
from diffusers_omni_quant.kernels.rotation import group_for
from diffusers_omni_quant.kernels.rows import E4M3
from diffusers_omni_quant.kernels.runtime import triton
from tests.support.exact import rotate_exactly
from tests.support.gguf_files import dequantize, random_blocks
from tests.support.triton_tools import INTERPRETED, split_fp8_pairs

every_type = pytest.mark.parametrize("ggml_type", FORMATS)
needs_fp8 = pytest.mark.skipif(
    torch.cuda.is_available() and torch.cuda.get_device_capability() < (8, 9), reason="this GPU has no FP8"
)


def sample(ggml_type):
    """More than one tile, with a ragged end and rows that straddle tiles."""
    packed = random_blocks(ggml_type, 7, 768 + FORMATS[ggml_type].block_size % 256, seed=2)
    return torch.from_numpy(packed), torch.from_numpy(dequantize(packed, ggml_type))


@pytest.mark.kernel
@every_type
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_arbitrary_bytes_decode_as_in_gguf(ggml_type, device):
    packed = torch.randint(0, 256, (11, 3 * FORMATS[ggml_type].block_bytes), dtype=torch.uint8)
    decoded = decode.kernel(packed.to(device), ggml_type, torch.float32)
    np.testing.assert_array_equal(decoded.cpu().numpy(), dequantize(packed, ggml_type), strict=True)


@pytest.mark.kernel
@every_type
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_narrow_dtypes_are_rounded_once(ggml_type, dtype, device):
    packed, expected = sample(ggml_type)
    assert torch.equal(decode.kernel(packed.to(device), ggml_type, dtype).cpu(), expected.to(dtype))


@pytest.mark.kernel
@needs_fp8
@every_type
def test_fp8_is_scaled_per_row_and_saturates(ggml_type, device):
    packed, weights = sample(ggml_type)
    row_scale = weights.abs().amax(1) / 448
    row_scale[3] /= 4
    expected = (weights * (1 / row_scale[:, None])).clamp(-448, 448).to(torch.float8_e4m3fn)
    strided_scale = row_scale.to(device).repeat_interleave(2)[::2]
    assert torch.equal(
        decode_to_operand.kernel(packed.to(device), ggml_type, strided_scale, *E4M3).cpu().float(), expected.float()
    )


@pytest.mark.kernel
@pytest.mark.parametrize(("ggml_type", "columns"), [*((name, 768) for name in FORMATS), ("Q8_0", 576), ("Q4_0", 96)])
def test_int8_is_rotated_and_rounded_to_the_nearest_step(ggml_type, columns, device):
    packed, rotation = random_blocks(ggml_type, 7, columns, seed=2), group_for(columns)
    exact = rotate_exactly(torch.from_numpy(dequantize(packed, ggml_type)), rotation)
    row_scale = (exact.abs().amax(1) / 127).float()
    out = decode_to_operand.kernel(
        torch.from_numpy(packed).to(device), ggml_type, row_scale.to(device), torch.int8, rotation
    )
    assert (out.cpu() - exact / row_scale[:, None]).abs().max() < 0.501


@pytest.mark.kernel
@pytest.mark.parametrize("ggml_type", ["Q4_K", "Q8_0"])
def test_any_memory_layout(ggml_type, device):
    packed, expected = sample(ggml_type)
    packed = packed.to(device)
    at_odd_offset = torch.cat([packed.new_zeros(1), packed.flatten()])[1:].view_as(packed)
    for rows, values in [(at_odd_offset, expected), (packed[::2], expected[::2]), (packed[:0], expected[:0])]:
        assert torch.equal(decode.kernel(rows, ggml_type, torch.float32).cpu(), values)


@pytest.mark.gpu
@needs_fp8
def test_offsets_past_32_bits(device):
    if torch.cuda.mem_get_info()[0] < 16 * 2**30:
        pytest.skip("needs 16 GiB of free GPU memory")
    packed = torch.zeros(2**19 + 8, 8192 // 32 * 34, dtype=torch.uint8, device=device)
    packed[-8:] = torch.from_numpy(random_blocks("Q8_0", 8, 8192))
    row_scale = torch.full([len(packed)], 1e-3, device=device)
    last = decode.kernel(packed, "Q8_0", torch.bfloat16)[-8:].clone()
    assert torch.equal(last, decode.reference(packed[-8:], "Q8_0", torch.bfloat16))
    last = decode_to_operand.kernel(packed, "Q8_0", row_scale, *E4M3)[-8:].float()
    assert torch.equal(last, decode_to_operand.reference(packed[-8:], "Q8_0", row_scale[-8:], *E4M3).float())


def test_a_miscompiled_fp8_decoder_is_caught_on_first_use(monkeypatch):
    packed, weights = sample("Q8_0")
    row_scale = weights.abs().amax(1) / 448
    half_wrong = decode_to_operand.reference(packed, "Q8_0", row_scale, *E4M3)
    half_wrong.view(torch.uint8)[:, ::2] = 0x3F
    monkeypatch.setattr(decoding, "launch", lambda *arguments: half_wrong)
    monkeypatch.setattr(decoding, "_checked", set())
    with pytest.raises(RuntimeError, match="differs from the torch decoder"):
        decode_to_operand.kernel(packed, "Q8_0", row_scale, *E4M3)


def compile_as_launched(layout, dtype, arch):
    """Compile with the 16-byte alignment that a launch would find, on which the memory layout depends."""
    from triton.backends.compiler import GPUTarget

    types = {"packed": "*u8", "blocks": "i32", "blocks_per_row": "i32"}
    types |= (
        {"out": "*bf16"}
        if dtype == torch.bfloat16
        else {"out": "*i8" if dtype == torch.int8 else "*fp8e4nv", "row_scale": "*fp32"}
    )
    if layout.table is not None:
        types["table"] = {"int8": "*i8", "float32": "*fp32"}[layout.table().dtype.name]
    names, values = decode_kernel.arg_names, constants(layout, dtype, TILE, NUM_WARPS)
    fixed = {name: None for name in names if name not in types} | dict(zip(names[-len(values) :], values, strict=True))
    fixed["ROTATION"] = 256 if dtype == torch.int8 else 1
    aligned = {(names.index(name),): [["tt.divisibility", 16]] for name in ("packed", "out", "table") if name in types}
    source = triton.compiler.ASTSource(
        decode_kernel, {name: types.get(name, "constexpr") for name in names}, fixed, aligned
    )
    return triton.compile(source, target=GPUTarget("cuda", arch, 32), options={"num_warps": NUM_WARPS})


@pytest.mark.skipif(triton is None or INTERPRETED, reason="needs Triton's compiler")
@pytest.mark.parametrize(
    ("ggml_type", "dtype", "arch"),
    [
        *((name, torch.bfloat16, 80) for name, layout in FORMATS.items() if layout.decode_run is not None),
        *((name, torch.float8_e4m3fn, 90) for name, layout in FORMATS.items() if layout.decode_run is not None),
        ("Q4_K", torch.bfloat16, 90),
        ("Q4_K", torch.float8_e4m3fn, 89),
    ],
    ids=str,
)
def test_compiles_to_wide_stores_with_no_exchange_between_threads(ggml_type, dtype, arch):
    layout = FORMATS[ggml_type]
    compiled = compile_as_launched(layout, dtype, arch)
    narrow = dtype.itemsize * layout.widest_run < 16
    assert set(re.findall(r"st\.global\S*", compiled.asm["ptx"])) == {f"st.global.v{2 if narrow else 4}.b32"}
    assert compiled.metadata.shared == 0
    assert "shfl." not in compiled.asm["ptx"]
    assert not split_fp8_pairs(compiled.asm["ptx"])


@pytest.mark.skipif(triton is None or INTERPRETED, reason="needs Triton's compiler")
@pytest.mark.parametrize(
    ("ggml_type", "arch"), [*((name, 86) for name in ENCODABLE), *(("Q4_K", arch) for arch in (80, 89, 90, 120))]
)
def test_compiles_to_int8_with_no_shared_memory_and_no_fp8(ggml_type, arch):
    compiled = compile_as_launched(FORMATS[ggml_type], torch.int8, arch)
    assert compiled.metadata.shared == 0
    assert "e4m3" not in compiled.asm["ptx"]
