import gguf
import numpy as np
import pytest
import torch
from huggingface_hub import hf_hub_download
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open

from diffusers_omni_quant.ggml import ENCODABLE, encode, encoding
from tests.support.gguf_files import dequantize

every_type = pytest.mark.parametrize("ggml_type", ENCODABLE)

# Mean relative error of llama.cpp build 9222, with no importance matrix, on flan-t5-small's encoder wi_0 and wi_1.
LLAMA_CPP_ERRORS = {
    **{"Q4_0": 0.08665, "Q4_1": 0.07864, "Q5_0": 0.04310, "Q5_1": 0.03804, "Q8_0": 0.00540},
    **{"Q2_K": 0.29778, "Q3_K": 0.15167, "Q4_K": 0.07176, "Q5_K": 0.03632, "Q6_K": 0.01786},
}


def round_trip(weight, ggml_type):
    return torch.from_numpy(dequantize(encode(weight, ggml_type).cpu(), ggml_type))


def relative_error(approximation, weight):
    weight = weight.cpu().double()
    return ((approximation - weight).norm() / weight.norm()).item()


@pytest.fixture(scope="module")
def trained_weights():
    with safe_open(hf_hub_download("google/flan-t5-small", "model.safetensors"), "pt") as file:
        names = [name for name in list(file.keys()) if name.startswith("encoder.") and ".wi_" in name]
        return torch.stack([file.get_tensor(name) for name in names])


@pytest.mark.download
@every_type
def test_beats_llama_cpp_on_trained_weights(ggml_type, trained_weights, device):
    errors = [relative_error(round_trip(weight.to(device), ggml_type), weight) for weight in trained_weights]
    assert np.mean(errors) < 0.98 * LLAMA_CPP_ERRORS[ggml_type]


@every_type
def test_normal_weights_are_no_harder_than_trained_ones(ggml_type, device):
    weight = 0.02 * torch.randn(64, 1024).to(device)
    assert relative_error(round_trip(weight, ggml_type), weight) < LLAMA_CPP_ERRORS[ggml_type]


@pytest.mark.parametrize("ggml_type", ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0"])
@given(seed=st.integers(0, 2**16), power=st.sampled_from([1, 3]), mean=st.sampled_from([0, 1, -10]))
def test_beats_the_encoders_of_gguf(ggml_type, seed, power, mean):
    weight = np.random.default_rng(seed).standard_normal((4, 256), np.float32) ** power + mean
    theirs = dequantize(gguf.quants.quantize(weight, gguf.GGMLQuantizationType[ggml_type]), ggml_type)
    weight, theirs = torch.from_numpy(weight), torch.from_numpy(theirs)
    assert relative_error(round_trip(weight, ggml_type), weight) <= relative_error(theirs, weight)


@every_type
def test_zero_and_constant_blocks(ggml_type, device):
    constants = torch.tensor([0.0, 1e-2, -1e-2, 0.37, -0.37, 1.0, -5.0, 3000.0])
    weight = constants[:, None].expand(-1, 256)
    torch.testing.assert_close(round_trip(weight.to(device), ggml_type), weight, rtol=1e-2, atol=0)


@every_type
@given(exponents=st.lists(st.integers(-46, 37), min_size=1, max_size=8), seed=st.integers(0, 2**16))
def test_huge_and_tiny_blocks_stay_finite_and_no_worse_than_zero(ggml_type, exponents, seed):
    rng = np.random.default_rng(seed)
    sizes = np.concatenate([np.repeat(exponents, 8), rng.choice(exponents, 8)])  # Even blocks, then a mixed one.
    weight = torch.from_numpy(rng.standard_normal((len(sizes), 32)) * 10.0 ** sizes[:, None]).float().view(-1, 256)
    decoded = round_trip(weight, ggml_type).double()
    assert decoded.isfinite().all()
    assert ((decoded - weight).norm(dim=1) <= weight.double().norm(dim=1) * (1 + 1e-6)).all()


@every_type
@pytest.mark.parametrize("size", [1e-4, 1e4])
def test_small_and_large_weights_keep_their_precision(ggml_type, size):
    weight = size * torch.randn(16, 256)
    assert relative_error(round_trip(weight, ggml_type), weight) < 2 * LLAMA_CPP_ERRORS[ggml_type]


@pytest.mark.parametrize("ggml_type", ["Q4_K", "Q6_K"])
def test_layout_dtype_and_chunking_do_not_matter(ggml_type, monkeypatch):
    weight = torch.nn.Parameter(torch.randn(512, 9).bfloat16())
    before, expected = weight.clone(), encode(weight.T.float().contiguous(), ggml_type)
    assert torch.equal(encode(weight.T, ggml_type), expected)
    assert torch.equal(weight, before)
    assert encode(weight.T[:0], ggml_type).shape == (0, expected.shape[1])

    monkeypatch.setattr(encoding, "CPU_CHUNK", 1024)  # The order of sums may change, and with it a near tie.
    whole = relative_error(torch.from_numpy(dequantize(expected, ggml_type)), weight.T)
    assert relative_error(round_trip(weight.T, ggml_type), weight.T) == pytest.approx(whole, rel=1e-2)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_non_finite_weights_are_refused(value, device):
    weight = torch.randn(4, 256, device=device)
    weight[2, 7] = value
    with pytest.raises(ValueError, match="NaN or infinite"):
        encode(weight, "Q4_K")


def test_bad_arguments_are_explained():
    with pytest.raises(ValueError, match="no encoder for 'IQ2_XS'"):
        encode(torch.ones(1, 256), "IQ2_XS")
    with pytest.raises(ValueError, match="Rows of 96 weights"):
        encode(torch.ones(8, 96), "Q4_K")
    with pytest.raises(ValueError, match="matrix of floats"):
        encode(torch.ones(256), "Q4_K")
