"""Sparse attention against its definition in float64, and against comfy-kitchen's."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from diffusers_omni_quant.kernels import tiles
from diffusers_omni_quant.kernels.attention import int8_attention, regroup, routing, sparse_attention
from diffusers_omni_quant.kernels.attention.directions import orthonormal
from tests.support.exact import assert_like_attention, relative_error

E4M3 = torch.float8_e4m3fn
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(
    params=[
        "reference",
        pytest.param("portable", marks=pytest.mark.kernel),
        pytest.param("own", marks=pytest.mark.gpu),
    ]
)
def attend(request, monkeypatch):
    """`sparse_attention`, by the references or by the kernels."""
    if request.param == "portable":
        monkeypatch.setattr(tiles, "is_hopper", lambda device: False)
    for operation in (int8_attention, regroup):
        monkeypatch.setattr(operation, "run", operation.reference if request.param == "reference" else operation.kernel)

    def attend(query, key, value, density, mask=None, video=None, factors=None, dtype=E4M3):
        video = torch.ones(1, query.shape[1], dtype=torch.bool, device=DEVICE) if video is None else video
        return sparse_attention(query, key, value, mask, dtype, factors, video, density)

    return attend


@pytest.fixture(params=["reference", pytest.param("kernel", marks=pytest.mark.kernel)])
def regrouped(request):
    return getattr(regroup, request.param)


def normal(*shape):
    return torch.randn(shape, device=DEVICE).bfloat16()


def in_runs(batch, tokens, heads, size=64, spread=0.6):
    """Each 64 tokens lie around a point of their own, so that no two blocks score nearly alike."""
    centres = normal(batch, -(-tokens // 64), heads, size).repeat_interleave(64, 1)[:, :tokens]
    return centres + spread * normal(batch, tokens, heads, size)


def by_definition(query, key, value, routed, density):
    """Of one head's [tokens, head size], whose first `routed` are video."""
    query, key, value, whole, outputs = query.double(), key.double(), value.double(), routed // 64, []
    key_means, value_means = (x[: 64 * whole].view(whole, 64, -1).mean(1) for x in (key, value))
    others = 2 * math.ceil(len(key) / 128) - whole
    for own, rows in enumerate(query.split(64)):
        best = (key_means @ rows.mean(0)).argsort(descending=True).tolist()
        best.sort(key=lambda block: abs(block - own) > 1)
        count = max(round(density * whole), 3)
        count = whole if own >= whole and routed < len(query) else count + (count + others) % 2
        exact = [token for block in best[:count] for token in range(64 * block, 64 * block + 64)]
        exact, skipped = [*exact, *range(64 * whole, len(key))], best[count:] * 64
        keys, values = torch.cat([key[exact], key_means[skipped]]), torch.cat([value[exact], value_means[skipped]])
        outputs.append((rows @ keys.T / key.shape[1] ** 0.5).softmax(1) @ values)
    return torch.cat(outputs)


@pytest.mark.parametrize(
    ("tokens", "routed", "before", "size", "dtype"),
    [(700, 700, 0, 128, E4M3), (830, 650, 70, 64, torch.float16)],
    ids=["video alone", "with text and cached keys"],
)
def test_chosen_blocks_are_exact_and_the_others_count_as_their_means(attend, tokens, routed, before, size, dtype):
    query = in_runs(1, tokens, 2, size) / 1.5
    key, value = in_runs(1, tokens + before, 1, size), normal(1, tokens + before, 1, size)
    order = torch.randperm(tokens, device=DEVICE)
    back = order.argsort()
    shuffled = [query[:, back], *(torch.cat([x[:, tokens:], x[:, back]], 1) for x in (key, value))]
    count = torch.tensor([routed], dtype=torch.int32, device=DEVICE)
    out = int8_attention(*shuffled, None, dtype, None, order.int()[None, None], count, 0.3)[0, order]
    for head in range(2):
        expected = by_definition(query[0, :, head], key[0, :, 0], value[0, :, 0], routed, 0.3)
        assert relative_error(out[:, head], expected) < (0.05 if dtype == E4M3 else 0.015)
        assert relative_error(by_definition(query[0, :, head], key[0, :, 0], value[0, :, 0], routed, 1), expected) > 0.1


def test_density_one_is_dense_attention(attend):
    query, key, value = normal(2, 330, 2, 64), normal(2, 330, 1, 64), normal(2, 330, 1, 64)
    out = attend(query, key, value, 1.0, video=torch.rand(2, 330, device=DEVICE) < 0.8)
    assert_like_attention(out, query, key, value)
    assert relative_error(out, int8_attention(query, key, value, None, E4M3)) < 0.06


@pytest.mark.parametrize("kind", ["boolean", "additive", "pairwise"])
def test_text_sees_everything_and_masked_keys_count_for_nothing(attend, kind):
    query, key, value = (normal(1, 720, 1, 64) for _ in range(3))
    places = torch.arange(720, device=DEVICE)[None]
    video, seen = places >= 80, (places < 30) | (places >= 100)
    mask = {"boolean": seen, "additive": seen.float().sub(1) * 1e4, "pairwise": seen.float()}[kind]
    factors = mask if kind == "pairwise" else None
    out = attend(query, key, value, 0.3, mask, video, factors)
    whole = mask[:, None, None] if kind == "boolean" else mask.double() * (1 if factors is None else mask[0, :80, None])
    assert_like_attention(out[:, :80], query[:, :80], key, value, whole)
    if factors is None:
        key[:, 30:100], value[:, 30:100] = 50, -500
        assert torch.equal(attend(query, key, value, 0.3, mask, video), out)


def test_regrouping_finds_the_keys_that_belong_together(attend):
    """Ten scattered clusters, which their own queries seek, and some of which are far apart where no query looks."""
    cluster = torch.randperm(640, device=DEVICE) // 64
    angles = cluster[:, None] * 0.2 - torch.tensor([0, math.pi / 2], device=DEVICE)
    query, key = normal(640, 64) / 50, normal(640, 64) / 20
    query[:, :2], key[:, :2], key[:, 9] = 20 * angles.cos(), 20 * angles.cos(), 30 * normal(640)
    query[:, 9] = 0
    query, key, value = (x[None, :, None] for x in (query, key, normal(640, 64)))
    out = attend(query, key, value, 0.3, dtype=torch.float16)
    expected = (query[0, :, 0].double() @ key[0, :, 0].double().T / 8).softmax(1) @ value[0, :, 0].double()
    assert relative_error(out[0, :, 0], expected) < 0.15
    assert relative_error(by_definition(query[0, :, 0], key[0, :, 0], value[0, :, 0], 640, 0.3), expected) > 0.5
    assert torch.equal(attend(query, key, value, 0.3, dtype=torch.float16), out)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("scale", [1, 0, 1e18, math.nan])
def test_an_order_holds_each_token_once_with_the_video_first(regrouped, scale):
    query, key = normal(3, 300, 2, 64), normal(3, 300, 1, 64) * scale
    video = torch.rand(3, 300, device=DEVICE) < torch.tensor([[0.7], [0], [1]], device=DEVICE)
    order = regrouped(query, key, video)[:, 0].long()
    assert torch.equal(order.sort().values, torch.arange(300, device=DEVICE).expand(3, -1))
    assert torch.equal(video.gather(1, order), video.sort(descending=True).values)


@pytest.mark.parametrize("form", ["reference", pytest.param("kernel", marks=pytest.mark.kernel)])
def test_directions_become_orthonormal_in_their_metric(form):
    vectors, root = torch.randn(2, 64, 16, device=DEVICE), torch.eye(64, device=DEVICE) + normal(64, 64) / 20
    expected = torch.linalg.qr((root @ vectors).cpu()).Q.to(DEVICE)
    duals = getattr(orthonormal, form)(vectors, root.T @ root @ vectors)
    assert relative_error(duals.abs(), (root.T @ expected).abs()) < 1e-3


@pytest.mark.kernel
def test_long_parts_are_halved_as_short_ones_are():
    cluster = torch.randperm(2240, device=DEVICE)[None] // 64
    query, key = normal(1, 2240, 1, 64), (cluster[..., None, None] + normal(1, 2240, 1, 64) / 20).bfloat16()
    blocks = cluster[0, regroup.kernel(query, key, cluster >= 0)[0, 0].long()].view(-1, 64)
    assert (blocks == blocks[:, :1]).all()


@pytest.mark.kernel
@settings(max_examples=8)
@given(st.integers(1, 400), st.integers(0, 40_000), st.floats(0.001, 1), st.floats(0, 1))
def test_the_lists_and_the_summaries_cover_each_block_once(count, before, density, share):
    blocks = 2 * math.ceil((count + before) / 128)
    scores = torch.randn(1, 1, math.ceil(count / 64), blocks, device=DEVICE).round(decimals=1) + 0.01  # With ties.
    routed = torch.tensor([int(share * count)], dtype=torch.int32, device=DEVICE)
    expected = routing.reference(scores, routed, count, density)[0, 0]
    _, lists, lengths, biases = routing.launch(scores, torch.empty(1, 1, count), routed, density)
    for exact, listed, length, own in zip(expected, lists[0, 0], lengths[0, 0], biases[0, 0], strict=True):
        assert listed[:length].view(torch.int16).tolist() == exact.nonzero()[:, 0].tolist()
        assert torch.equal(own[:blocks] == 6, ~exact) and own[blocks:].isneginf().all()


@pytest.mark.parametrize("scale", [0, 1e15])
def test_finite_wherever_torch_s_attention_is(attend, scale):
    assert attend(*(normal(1, 400, 1, 64) * scale for _ in range(3)), 0.2).isfinite().all()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("which", range(3))
def test_a_nan_is_not_hidden(attend, which):
    inputs = [normal(1, 400, 1, 64) for _ in range(3)]
    inputs[which][0, 1, 0, 5] = torch.nan
    assert attend(*inputs, 0.2).isnan().any()


def test_without_regrouping_it_agrees_with_comfy_kitchen(attend):
    """Neighbours are alike, so that both choose the same blocks. So are a block's queries, which share one score for a
    summary there, and have their own here."""
    sol_attn = pytest.importorskip("comfy_kitchen.backends.eager.sol_attn").sol_attn
    centres = normal(1, 22, 1, 128).unfold(1, 3, 1).sum(-1).repeat_interleave(64, 1) * 0.3
    query, key = (centres + spread * normal(1, 1280, 1, 128) for spread in (0.2, 1))
    value = in_runs(1, 1280, 1, 128)
    order, routed = torch.arange(1280, device=DEVICE).int()[None, None], torch.tensor([1280], device=DEVICE).int()
    out, expected = (
        int8_attention(query, key, value, None, E4M3, None, order, routed, 0.2),
        sol_attn(query, key, value, topk_ratio=0.2),
    )
    assert torch.cosine_similarity(out.flatten().double(), expected.flatten().double(), 0) >= 0.999


@pytest.mark.gpu
def test_a_long_call_never_waits_for_the_cpu_and_repeats_exactly():
    query, key, value = (normal(2, 20_000, 4, 128) for _ in range(3))
    arguments = query, key, value, None, E4M3, None, torch.arange(20_000, device=DEVICE)[None] > 300, 0.2
    first = sparse_attention(*arguments)
    torch.cuda.set_sync_debug_mode("error")
    try:
        again = sparse_attention(*arguments)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(again, first)
    assert_like_attention(first[:, :300], query[:, :300], key, value)
