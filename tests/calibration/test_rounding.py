"""Rounding with error feedback, read back by the `gguf` package and judged in float64."""

import gguf
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from diffusers_omni_quant import ggml
from diffusers_omni_quant.calibration.moments import Moments
from diffusers_omni_quant.calibration.rounding import calibrated


def moments(x):
    gathered = Moments(x.shape[1], x.device)
    gathered.add(x)
    return gathered


def row_errors(weight, packed, kind, x):
    values = torch.from_numpy(gguf.quants.dequantize(packed.numpy(), gguf.GGMLQuantizationType[kind]))
    assert torch.equal(values, ggml.decode(packed, kind, torch.float32))
    return (torch.nn.functional.normalize(x.double(), dim=1) @ (values - weight).double().T).square().sum(0)


def correlated(tokens, columns=256):
    mixing = torch.randn(columns, columns, generator=torch.Generator().manual_seed(0))
    return torch.randn(tokens, columns) / torch.arange(1, columns + 1) ** 0.7 @ mixing


@pytest.mark.parametrize("kind", ggml.ENCODABLE)
def test_every_type_gains_on_inputs_that_it_never_saw(kind):
    weight, unseen = torch.randn(24, 256) * 0.05, correlated(500)
    packed, note = calibrated(weight, kind, moments(correlated(2000)))
    ours, plain = (row_errors(weight, each, kind, unseen).sum() for each in (packed, ggml.encode(weight, kind)))
    assert not note and ours < 0.6 * plain


@given(st.sampled_from(ggml.ENCODABLE), st.sampled_from([1, 3, 256]), st.integers(32, 300), st.integers(0, 2**16))
def test_no_row_is_worse_than_plain_on_its_own_inputs(kind, rank, tokens, seed):
    torch.manual_seed(seed)
    weight = torch.randn(6, 256) * torch.tensor([0, 1e-6, 0.02, 0.02, 1, 30])[:, None]
    x = torch.randn(tokens, rank) @ torch.randn(rank, 256) * (torch.rand(256) > 0.2) * torch.randn(256).exp()
    packed, _ = calibrated(weight, kind, moments(x))
    ours, plain = (row_errors(weight, each, kind, x) for each in (packed, ggml.encode(weight, kind)))
    assert (ours <= plain * 1.001).all()


@pytest.mark.parametrize(
    ("x", "cause"),
    [
        (torch.ones(0, 256), "no input"),
        (torch.ones(5, 256), "too little"),
        (torch.zeros(99, 256), "all zero"),
        (torch.full((99, 256), torch.inf), "not finite"),
    ],
)
def test_inputs_that_tell_nothing_give_plain_rounding_and_a_note(x, cause):
    packed, note = calibrated(weight := torch.randn(4, 256), "Q4_K", moments(x))
    assert torch.equal(packed, ggml.encode(weight, "Q4_K")) and cause in note


def test_a_huge_token_counts_as_one():
    x = correlated(100)
    expected = moments(x).total
    x[0] *= 1000
    assert torch.allclose(moments(x).total, expected, atol=1e-5)
