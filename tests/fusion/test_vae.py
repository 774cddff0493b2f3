"""A fused VAE against the stock one, and against float64."""

import copy
import io
import pickle

import diffusers
import pytest
import torch
from accelerate import cpu_offload

from diffusers_omni_quant import pipeline_config, quantize, report
from diffusers_omni_quant.fusion import block_forwards, guard
from diffusers_omni_quant.fusion.vae import fuse_vae, unfuse_vae
from tests.support.exact import relative_error
from tests.support.shallow import SHALLOW

pytestmark = pytest.mark.usefixtures("fast_paths")

PICTURES = {
    "block_out_channels": (16, 32),
    "down_block_types": ("DownEncoderBlock2D",) * 2,
    "up_block_types": ("UpDecoderBlock2D",) * 2,
    "layers_per_block": 1,
    "norm_num_groups": 4,
    "sample_size": 16,
}
WAN = {"base_dim": 12, "z_dim": 4, "dim_mult": [1, 2, 2], "num_res_blocks": 1, "temperal_downsample": [True, True]}
RESIDUAL = WAN | {"is_residual": True, "decoder_base_dim": 12, "scale_factor_spatial": 4}
LTX = {
    "latent_channels": 8,
    "block_out_channels": (16, 16),
    "down_block_types": ("LTX2VideoDownBlock3D",) * 2,
    "decoder_block_out_channels": (16, 32),
    "layers_per_block": (1, 1, 1),
    "decoder_layers_per_block": (1, 1, 1),
    "spatio_temporal_scaling": (True, True),
    "decoder_spatio_temporal_scaling": (True, True),
    "decoder_inject_noise": (False,) * 3,
    "downsample_type": ("spatiotemporal",) * 2,
    "upsample_type": ("spatiotemporal",) * 2,
    "upsample_residual": (True, True),
    "upsample_factor": (2, 2),
    "patch_size": 1,
    "decoder_causal": False,
}
H3 = {"block_out_channels": (8, 16), "layers_per_block": 1, "norm_num_groups": 4, "latent_channels": 4}
H3 |= {"spatial_downsample_factors": (2, 2), "temporal_downsample_factors": (2, 2)}
H3 |= {"decoder_num_layers": 2, "decoder_num_attention_heads": 2}
# Each case's class, its config, and the shape of a picture or a video between its channels and its rows.
CASES = {
    "kl": ("AutoencoderKL", PICTURES, ()),
    "flux2": ("AutoencoderKLFlux2", PICTURES, ()),
    "qwen_image": ("AutoencoderKLQwenImage", WAN, (1,)),
    "qwen_image21": ("AutoencoderKLQwenImage21", RESIDUAL | {"in_channels": 3, "out_channels": 3}, (1,)),
    "wan": ("AutoencoderKLWan", WAN | {"scale_factor_spatial": 4}, (13,)),
    "wan22": ("AutoencoderKLWan", RESIDUAL, (9,)),
    "ltx2": ("AutoencoderKLLTX2Video", LTX, (5,)),
    "ltx2_picture": ("AutoencoderKLLTX2Video", LTX | {"decoder_spatial_padding_mode": "zeros"}, (1,)),
    "minimax_h3": ("AutoencoderKLMiniMaxH3", H3, (22,)),
}


@pytest.fixture(autouse=True)
def _exact_float32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def build(case, device):
    """A stock VAE whose norms and gates are not the identity, and a picture for it."""
    class_name, config, frames = CASES[case]
    if not hasattr(diffusers, class_name):
        pytest.skip(f"this diffusers has no {class_name}")
    vae = getattr(diffusers, class_name)(**config).eval()
    for parameter in vae.parameters():
        if parameter.numel() == len(parameter):
            parameter.data += 0.3 * torch.randn_like(parameter)
    return vae.to(device), torch.randn(2, 3, *frames, 24, 20, device=device)


def fused(vae):
    vae = copy.deepcopy(vae)
    fuse_vae(vae)
    return vae


@torch.no_grad()
def both_ways(vae, picture, latents=None):
    dtype = next(vae.parameters()).dtype
    encoded = vae.encode(picture.to(dtype)).latent_dist.mode()
    return encoded, vae.decode((encoded if latents is None else latents).to(dtype)).sample


def obstacles(vae):
    return {block.note for block in report(vae).components["model"].blocks if not block.fused}


def assert_same(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        assert relative_error(ours, theirs) < 2e-5
        assert ours[0, 0].is_contiguous() or ours.stride() == theirs.stride()


@pytest.mark.parametrize("case", CASES)
def test_it_encodes_and_decodes_as_the_stock_one(case, device):
    stock, picture = build(case, device)
    vae = fused(stock)
    assert_same(both_ways(vae, picture), both_ways(stock, picture))
    assert obstacles(vae) == set()
    assert all(forward.agreed is None for forward in block_forwards(vae).values())
    assert "fused" in str(report(vae))


@pytest.mark.parametrize("case", ["kl", "qwen_image", "wan22"])
def test_in_tiles(case, device):
    stock, picture = build(case, device)
    stock.enable_tiling(*(() if case == "kl" else (16, 16, 12, 12)))
    assert_same(both_ways(fused(stock), picture[:1]), both_ways(stock, picture[:1]))


@pytest.mark.parametrize("case", ["flux2", "qwen_image", "wan", "ltx2", "minimax_h3"])
def test_in_bfloat16_it_is_as_close_to_float32_as_the_stock_one(case, device):
    stock, picture = build(case, device)
    stock, picture = torch.nn.Module.to(stock, torch.bfloat16), picture[:1].bfloat16()
    latents = both_ways(stock, picture)[0]
    exact = both_ways(torch.nn.Module.float(copy.deepcopy(stock)), picture, latents)
    results = both_ways(fused(stock), picture, latents), both_ways(stock, picture, latents)
    for ours, theirs, expected in zip(*results, exact, strict=True):
        assert relative_error(ours, expected) < 1.1 * relative_error(theirs, expected)  # So few values vary by as much.


def test_copies_and_saved_files_hold_their_own_weights(device, tmp_path):
    stock, picture = build("qwen_image", device)
    vae, expected = fused(stock), both_ways(stock, picture)
    both_ways(vae, picture)
    vae.save_pretrained(tmp_path)
    copies = [copy.deepcopy(vae), pickle.load(io.BytesIO(pickle.dumps(vae)))]
    for parameter in vae.parameters():
        parameter.data.zero_()
    for each in (*copies, type(vae).from_pretrained(tmp_path).to(device)):
        assert_same(both_ways(each, picture), expected)
    assert all(block_forwards(each) and not obstacles(each) for each in copies)


def test_it_trains_as_the_stock_one_and_then_runs_the_new_weights(device):
    stock, picture = build("kl", device)
    vae = fused(stock)
    both_ways(vae, picture)
    for each in (stock, vae):
        each(picture).sample.square().mean().backward()
        torch.optim.SGD(each.parameters(), 0.1).step()
    assert obstacles(vae) == {"gradients are enabled"}
    assert_same(both_ways(vae, picture), both_ways(stock, picture))


@pytest.mark.parametrize("order", ["before", "after"])
@pytest.mark.parametrize("offload", ["sequential", "leaf_level", "block_level"])
def test_offloaded(offload, order, device, offloading):
    vae, picture = build("wan", device)
    picture = picture[:1, :, :5]
    expected = both_ways(vae, picture)
    if order == "after":
        fuse_vae(vae)
    if offload == "sequential":
        cpu_offload(vae, device)
    else:
        vae.enable_group_offload(device, offload_type=offload, num_blocks_per_group=1)
    if order == "before":
        fuse_vae(vae)
    assert_same(both_ways(vae, picture), expected)
    unfuse_vae(vae)
    assert_same(both_ways(vae, picture), expected)


def test_a_seamless_texture_keeps_its_padding(device):
    stock, picture = build("kl", device)
    vae = fused(stock)
    for module in (*stock.modules(), *vae.modules()):
        if isinstance(module, torch.nn.Conv2d):
            module.padding_mode = "circular"
    assert_same(both_ways(vae, picture), both_ways(stock, picture))
    assert obstacles(vae) == {"a convolution's padding is neither zeros nor a mirror"}


def test_an_unknown_release_is_checked_and_its_frame_cache_kept(device, monkeypatch):
    monkeypatch.setattr(guard, "fingerprint", lambda *args: "new")
    stock, picture = build("wan", device)
    vae = fused(stock)
    assert_same(both_ways(vae, picture[:1]), both_ways(stock, picture[:1]))
    assert obstacles(vae) == set()


def test_undoing_leaves_nothing_and_other_classes_are_left_alone(device):
    stock, _ = build("kl", device)
    vae, other = fused(fused(stock)), diffusers.AutoencoderTiny()
    unfuse_vae(vae)
    fuse_vae(other)
    assert [set(vars(each)) for each in vae.modules()] == [set(vars(each)) for each in stock.modules()]
    assert not block_forwards(other)


def is_fused(pipe):
    return bool(report(pipe).components["vae"].blocks)


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ("int8", True),
        ({"transformer": "Q8_0"}, True),
        ({"default": "int8", "vae": None}, False),
        ({"method": "int8", "fused": False}, False),
        ({"text_encoder": "int8"}, False),
    ],
)
def test_it_follows_the_denoiser_in_a_load_in_place_and_in_a_saved_folder(spec, expected, tmp_path):
    load = diffusers.DiffusionPipeline.from_pretrained
    dense = load(SHALLOW)
    assert not is_fused(dense)
    loaded = load(SHALLOW, quantization_config=pipeline_config(spec))
    loaded.save_pretrained(tmp_path)
    assert [is_fused(each) for each in (loaded, quantize(dense, spec), load(tmp_path))] == [expected] * 3


def test_a_shared_vae_follows_the_last_settings():
    vae = diffusers.AutoencoderKLFlux2.from_pretrained(SHALLOW / "vae")
    unfused = {"transformer": {"method": "int8", "fused": False}}
    for spec in ({"transformer": "int8", "vae": None}, {"transformer": "int8"}, unfused):
        options = {"vae": vae, "text_encoder": None, "quantization_config": pipeline_config(spec)}
        pipeline = diffusers.Flux2Pipeline.from_pretrained(SHALLOW, **options)
        assert is_fused(pipeline) == (spec == {"transformer": "int8"})


def test_it_follows_a_denoiser_that_is_passed_in():
    load = diffusers.DiffusionPipeline.from_pretrained
    assert is_fused(load(SHALLOW, transformer=quantize(load(SHALLOW).transformer, "int8")))
