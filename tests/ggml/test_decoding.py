import gguf
import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from diffusers_omni_quant.ggml import (
    FORMATS,
    bits,
    decode,
    decode_obstacle,
    decode_to_operand,
    decoding,
    has_finite_scales,
)
from diffusers_omni_quant.kernels.rows import E4M3
from diffusers_omni_quant.kernels.runtime import triton
from tests.support.gguf_files import WEIGHT_RMS, dequantize, random_blocks

every_type = pytest.mark.parametrize("ggml_type", FORMATS)


def sample(ggml_type, rows=5, columns=768):
    packed = random_blocks(ggml_type, rows, columns, seed=1)
    return torch.from_numpy(packed), torch.from_numpy(dequantize(packed, ggml_type))


def test_registry_has_every_block_type_that_gguf_decodes():
    decodable = {member.name for member in gguf.quants._type_traits if gguf.GGML_QUANT_SIZES[member][0] > 1}
    assert set(FORMATS) == decodable


@every_type
def test_sample_blocks_look_like_weights(ggml_type):
    _, weights = sample(ggml_type, rows=32)
    assert WEIGHT_RMS / 2 < weights.std() < WEIGHT_RMS * 2


@every_type
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_arbitrary_bytes_decode_as_in_gguf(ggml_type, device):
    packed = torch.randint(0, 256, (64, 16 * FORMATS[ggml_type].block_bytes), dtype=torch.uint8)
    decoded = decode.reference(packed.to(device), ggml_type, torch.float32)
    np.testing.assert_array_equal(decoded.cpu().numpy(), dequantize(packed, ggml_type), strict=True)


@every_type
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_narrow_dtypes_are_rounded_once(ggml_type, dtype, device):
    packed, expected = sample(ggml_type)
    assert torch.equal(decode(packed.to(device), ggml_type, dtype).cpu(), expected.to(dtype))


@every_type
def test_any_memory_layout(ggml_type, device):
    packed, expected = sample(ggml_type)
    packed, layout = packed.to(device), FORMATS[ggml_type]
    at_odd_offset = torch.cat([packed.new_zeros(1), packed.flatten()])[1:].view_as(packed)
    cases = [
        (at_odd_offset, expected),
        (at_odd_offset[:1, : layout.block_bytes], expected[:1, : layout.block_size]),
        (packed[::2], expected[::2]),
        (packed.t().contiguous().t()[:, : layout.block_bytes], expected[:, : layout.block_size]),
        (packed[:0], expected[:0]),
        (packed[:, :0], expected[:, :0]),
    ]
    for rows, values in cases:
        decoded = decode(rows, ggml_type, torch.float32)
        assert decoded.is_contiguous()
        assert torch.equal(decoded.cpu(), values)


@pytest.mark.parametrize("chunk", [100, 2 * 768])
def test_fp8_is_scaled_per_row_and_saturates(chunk, monkeypatch):
    monkeypatch.setattr(decoding, "CPU_CHUNK", chunk)
    packed, weights = sample("Q4_K")
    row_scale = weights.abs().amax(1) / 448
    row_scale[3] /= 4
    expected = (weights * (1 / row_scale[:, None])).clamp(-448, 448).to(torch.float8_e4m3fn)
    assert torch.equal(decode_to_operand(packed, "Q4_K", row_scale, *E4M3).float(), expected.float())


def test_tensors_without_data_give_shapes_and_leave_no_trace():
    bits.table_on.cache_clear()
    packed, expected = sample("IQ2_XS")
    assert decode(packed.to("meta"), "IQ2_XS", torch.float16).shape == expected.shape
    with FakeTensorMode() as mode:
        assert decode(mode.from_tensor(packed), "IQ2_XS", torch.float16).shape == expected.shape
    assert torch.equal(decode(packed, "IQ2_XS", torch.float32), expected)


def test_compiles_as_one_graph(device):
    packed, expected = sample("Q6_K")
    compiled = torch.compile(lambda rows: decode(rows, "Q6_K", torch.float32), fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(packed.to(device)).cpu(), expected)


def test_bad_arguments_are_explained():
    packed, _ = sample("Q4_K")
    with pytest.raises(ValueError, match="not a GGML block type"):
        decode(packed, "Q4_K_M", torch.float32)
    with pytest.raises(ValueError, match="whole blocks of 210 bytes"):
        decode(packed, "Q6_K", torch.float32)
    with pytest.raises(ValueError, match="each of 5 rows"):
        decode_to_operand(packed, "Q4_K", torch.ones(4), *E4M3)


def test_obstacle_names_the_device_or_the_type():
    assert "cpu" in decode_obstacle("Q4_K", "cpu")
    assert triton is None or "TQ1_0" in decode_obstacle("TQ1_0", "cuda")


@pytest.mark.parametrize("ggml_type", FORMATS)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_block_has_finite_scales_if_gguf_decodes_it_to_finite_values(ggml_type):
    blocks = torch.randint(0, 256, (200, 1, FORMATS[ggml_type].block_bytes), dtype=torch.uint8)
    expected = np.isfinite(dequantize(blocks[:, 0], ggml_type)).all(1).tolist()
    assert [has_finite_scales(block, ggml_type) for block in blocks] == expected
