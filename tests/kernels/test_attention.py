"""8-bit attention, as a kernel and as its torch reference, against torch's attention in float64."""

import pytest
import torch
from torch.nn import functional

from diffusers_omni_quant.kernels import tiles
from diffusers_omni_quant.kernels.attention import int8_attention
from tests.support.exact import assert_like_attention, relative_error

E4M3 = torch.float8_e4m3fn
value_dtypes = pytest.mark.parametrize("value_dtype", [E4M3, torch.float16], ids=["e4m3", "float16"])


@pytest.fixture(
    params=[
        "reference",
        pytest.param("portable", marks=pytest.mark.kernel),
        pytest.param("own", marks=pytest.mark.gpu),
    ]
)
def attend(request, monkeypatch):
    if request.param == "portable":
        monkeypatch.setattr(tiles, "is_hopper", lambda device: False)
    return int8_attention.reference if request.param == "reference" else int8_attention.kernel


@pytest.fixture
def tensors(device):
    """Slices of larger tensors, as a joined projection gives them."""

    def make(queries, keys, size=128, batch=1, heads=1, key_heads=1, dtype=torch.bfloat16):
        shapes = (queries, heads), (keys, key_heads), (keys, key_heads)
        return [torch.randn(batch, n + 1, count + 1, size, device=device).to(dtype)[:, 1:, 1:] for n, count in shapes]

    return make


@value_dtypes
@pytest.mark.parametrize(("queries", "keys", "size"), [(1, 1, 64), (130, 65, 64), (5, 200, 128), (200, 700, 128)])
def test_any_length_with_batches_and_grouped_keys(attend, tensors, value_dtype, queries, keys, size):
    query, key, value = tensors(queries, keys, size, batch=2, heads=4, key_heads=2)
    out = attend(query, key, value, None, value_dtype)
    assert (out.shape, out.dtype, out.is_contiguous()) == (query.shape, query.dtype, True)
    assert_like_attention(out, query, key, value)


@value_dtypes
def test_masked_keys_count_for_nothing(attend, tensors, device, value_dtype):
    query, key, value = tensors(9, 300, batch=3)
    mask = torch.ones(3, 300, dtype=torch.bool, device=device)
    mask[0, :150], mask[1, 70:], mask[2] = False, False, False
    out = attend(query, key, value, mask, value_dtype)
    assert_like_attention(out[:2], query[:2], key[:2], value[:2], mask[:2, None, None])
    assert not out[2].any()


@value_dtypes
def test_what_masked_keys_hold_does_not_coarsen_the_others(attend, tensors, device, value_dtype):
    query, key, value = tensors(9, 300)
    mask = torch.arange(300, device=device)[None] < 100
    key[:, 100:], value[:, 100:] = 500, -500
    assert_like_attention(attend(query, key, value, mask, value_dtype), query, key, value, mask[:, None, None])


def offset_keys(query, key, value):
    key += 40 * torch.randn_like(key[:, :1])


def offset_values(query, key, value):
    value += 40 * torch.randn_like(value[:, :1])


def outlier_channels(query, key, value):
    query[..., 3::50] *= 6
    key[..., 7::50] *= 6
    value[..., 9::50] *= 100


def one_dominant_key(query, key, value):
    query += 1
    key[:, 77] = 0.7
    value[:, 77] *= 0.01  # As an attention sink has it, so that the other keys decide the result.


@value_dtypes
@pytest.mark.parametrize("change", [offset_keys, offset_values, outlier_channels, one_dominant_key])
def test_hard_inputs(attend, tensors, value_dtype, change):
    query, key, value = tensors(64, 700)
    change(query, key, value)
    assert_like_attention(attend(query, key, value, None, value_dtype), query, key, value)


def test_a_hundred_thousand_keys(tensors):
    """The kernel takes this on a GPU. Triton's interpreter would need a minute."""
    query, key, value = tensors(16, 100_000, size=64)
    assert_like_attention(int8_attention(query, key, value, None, E4M3), query, key, value)


@value_dtypes
@pytest.mark.parametrize(("dtype", "scale"), [(torch.bfloat16, 1e15), (torch.float16, 1e4), (torch.bfloat16, 0)])
def test_finite_wherever_torch_s_attention_is(attend, tensors, value_dtype, dtype, scale):
    query, key, value = (x * scale for x in tensors(8, 130, dtype=dtype))
    assert functional.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (query, key, value))).isfinite().all()
    assert attend(query, key, value, None, value_dtype).isfinite().all()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("which", range(3))
def test_a_nan_is_not_hidden(attend, tensors, which):
    inputs = tensors(3, 70)
    inputs[which][0, 1, 0, 5] = torch.nan
    assert attend(*inputs, None, E4M3).isnan().any()


@pytest.mark.gpu
@value_dtypes
def test_offsets_past_two_to_the_31(device, value_dtype):
    x = torch.randn(2**31 // (4096 * 1024) + 1, 1024, 32, 128, device=device, dtype=torch.bfloat16)
    whole, last = (int8_attention.kernel(part, part, part, None, value_dtype) for part in (x, x[-1:]))
    assert relative_error(whole[-1:], last) < 1e-3


@value_dtypes
def test_an_additive_mask_is_added(attend, tensors, device, value_dtype):
    query, key, value = tensors(70, 300, batch=2)
    mask = 5 + 2 * torch.randn(2, 300, device=device)
    mask[0, :130], mask[1, 200:], key[0, :130], value[1, 200:] = -10000, -torch.inf, 30, 500
    assert_like_attention(attend(query, key, value, mask, value_dtype), query, key, value, mask[:, None, None].double())


def test_each_query_takes_its_share_of_an_additive_mask(attend, tensors, device):
    query, key, value = tensors(200, 200, batch=2, heads=2)
    mask = (torch.rand(2, 200, device=device) < 0.5).to(query.dtype)
    pairs = (mask[:, None, None, :] * mask[:, None, :, None]).double()
    assert_like_attention(attend(query, key, value, mask, E4M3, mask), query, key, value, pairs)


@pytest.mark.parametrize("factor", [0, 1e-4, 1e4])
def test_blocks_of_very_different_values_share_a_tile(attend, tensors, factor):
    query, key, value = tensors(9, 256)
    value[:, 64:192] *= factor
    assert_like_attention(attend(query, key, value, None, E4M3), query, key, value)
