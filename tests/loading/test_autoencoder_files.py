"""VAE files in their published names, compared tensor by tensor."""

import json
import re

import diffusers
import pytest
import torch

from diffusers_omni_quant import INT8Config, pipeline_config
from diffusers_omni_quant.reporting.preview import describe_file
from tests.support.published import config_only, formats, write_safetensors
from tests.support.recorded import Layout, assert_same, packed, small

KL = {"block_out_channels": (8, 16, 16), "norm_num_groups": 2, "layers_per_block": 1, "latent_channels": 4}
KL |= {"down_block_types": ("DownEncoderBlock2D",) * 3, "up_block_types": ("UpDecoderBlock2D",) * 3}
LDM_ENCODER = {
    r"down_blocks\.(.)\.resnets": r"down.\1.block",
    r"down_blocks\.(.)\.downsamplers\.0": r"down.\1.downsample",
}
LDM_ENCODER |= {"conv_shortcut": "nin_shortcut"}
LDM = Layout(
    LDM_ENCODER
    | {f"up_blocks.{old}": f"up.{new}" for old, new in ("02", "11", "20")}
    | {r"(up\..)\.resnets": r"\1.block", "upsamplers.0": "upsample", "conv_norm_out": "norm_out"}
    | {
        "mid_block.resnets.0": "mid.block_1",
        "mid_block.resnets.1": "mid.block_2",
        "mid_block.attentions.0": "mid.attn_1",
    }
    | {"group_norm": "norm", "to_out.0": "proj_out", "to_([qkv])": r"\1"}
)

WAN = {"base_dim": 4, "z_dim": 4}
WAN_SHARED = {r"\.norm1\.": ".residual.0.", r"\.conv1\.": ".residual.2.", r"\.norm2\.": ".residual.3."}
WAN_SHARED |= {r"\.conv2\.": ".residual.6.", "conv_shortcut": "shortcut", "conv_in": "conv1", "^quant_conv": "conv1"}
WAN_SHARED |= {"post_quant_conv": "conv2", "norm_out": "head.0", "conv_out": "head.2"}
WAN_SHARED |= {
    "mid_block.resnets.0": "middle.0",
    "mid_block.attentions.0": "middle.1",
    "mid_block.resnets.1": "middle.2",
}
LEVELS = [
    f"up_blocks.{level}.{part}"
    for level in range(4)
    for part in ("resnets.0", "resnets.1", "resnets.2", "upsamplers.0")
]
WAN21 = Layout(WAN_SHARED | {"down_blocks": "downsamples"} | {name: f"upsamples.{n}" for n, name in enumerate(LEVELS)})
WAN22 = Layout(
    WAN_SHARED
    | {r"(down|up)_blocks\.(.)\.resnets": r"\1samples.\2.\1samples"}
    | {
        r"down_blocks\.(.)\.downsampler": r"downsamples.\1.downsamples.2",
        r"up_blocks\.(.)\.upsampler": r"upsamples.\1.upsamples.3",
    }
)

STATISTICS = {"latents_(mean|std)": r"per_channel_statistics.\1-of-means"}
LTX2 = {"latent_channels": 4, "block_out_channels": (16, 32, 64, 128), "layers_per_block": (1,) * 5}
LTX20 = LTX2 | {"decoder_block_out_channels": (16, 32, 64), "decoder_layers_per_block": (1,) * 4}
LTX23 = LTX2 | {"decoder_block_out_channels": (8, 16, 32, 64), "decoder_layers_per_block": (1,) * 5}
LTX23 |= {
    "decoder_spatio_temporal_scaling": (True,) * 4,
    "decoder_inject_noise": (False,) * 5,
    "upsample_factor": (2,) * 4,
}
LTX23 |= {"upsample_type": ("spatiotemporal",) * 4, "upsample_residual": (True,) * 4}
DOWN = [f"down_blocks.{level}.{part}" for level in range(4) for part in ("resnets", "downsamplers.0")]
UP = [f"up_blocks.{level}.{part}" for level in range(4) for part in ("upsamplers.0", "resnets")]
LTX = Layout(
    {
        f"{half}.{old}": f"{half}.{way}_BLOCKS.{index}" + (".res_blocks" if old.endswith("resnets") else "")
        for half, way, parts in (
            ("encoder", "down", [*DOWN, "mid_block.resnets"]),
            ("decoder", "up", ["mid_block.resnets", *UP]),
        )
        for index, old in enumerate(parts)
    }
    | {"BLOCKS": "blocks"}
    | STATISTICS
)

H3 = {"block_out_channels": (8, 16), "layers_per_block": 1, "norm_num_groups": 2, "decoder_num_layers": 1}
H3 |= {"spatial_downsample_factors": (2, 2), "temporal_downsample_factors": (2, 2)}
H3 |= {"decoder_num_attention_heads": 2, "decoder_attention_head_dim": 32}
H3_NAMES = LDM_ENCODER | {"proj_in": "x_embedder", "to_out.0": "to_out", "net.0.proj": "w1", "net.2": "w2"}
H3_NAMES |= {r"to_([qkv])\.": r"to_qkv@\1."}
H3_AUDIO = {"encoder_dim": 4, "encoder_rates": (2,), "latent_dim": 32, "latent_channels": 8, "decoder_dim": 8}
H3_AUDIO |= {"decoder_rates": (2,), "decoder_kernel_sizes": (4,), "num_attention_heads": 2}


def ldm(vae, **names):
    """Its attention is made of convolutions."""
    return {n: t[..., None, None] if t.ndim == 2 else t for n, t in LDM.but(names)(vae).items()}


def in_three_dimensions(vae):
    is_flat = re.compile(r"resample|middle\.1")
    return {
        n: t[:, :, None] if t.ndim == 4 and "weight" in n and not is_flat.search(n) else t
        for n, t in WAN22(vae).items()
    }


def h3(vae):
    """Each head's q, k and v lie together."""
    tensors = Layout(H3_NAMES, swapped=r"\.w1\.")(vae)
    return {
        n: t.unflatten(0, (3, 2, 32)).transpose(0, 1).flatten(0, 2) if "qkv" in n else t for n, t in tensors.items()
    }


class VaePipeline(diffusers.DiffusionPipeline):
    def __init__(self, vae):
        self.register_modules(vae=vae)


def read(vae, tensors, folder):
    """The pipeline's folder has no weights."""
    path, base = write_safetensors(folder / "vae.safetensors", tensors), config_only(vae, folder / "base/vae").parent
    index = {"_class_name": "VaePipeline", "vae": ["diffusers", type(vae).__name__]}
    (base / "model_index.json").write_text(json.dumps(index))
    loaded = VaePipeline.from_pretrained(base, quantization_config=pipeline_config({"vae": str(path)})).vae
    assert type(loaded) is type(vae) and "quantization_config" not in loaded.config
    return loaded.state_dict(), describe_file(path)["family"]


FILES = {
    "FLUX.1": ("AutoencoderKL", KL | {"use_quant_conv": False, "use_post_quant_conv": False}, ldm),
    "Stable Diffusion": ("AutoencoderKL", KL, lambda vae: ldm(vae, **{"^": "first_stage_model."})),
    "FLUX.2": ("AutoencoderKLFlux2", KL, lambda vae: ldm(vae, **{"^quant": "encoder.quant", "^post": "decoder.post"})),
    "FLUX.2, own names": ("AutoencoderKLFlux2", KL, Layout()),
    "Wan, 2.1": ("AutoencoderKLWan", WAN, WAN21),
    "Wan, 2.2": ("AutoencoderKLWan", WAN | {"is_residual": True}, WAN22),
    "Qwen-Image": ("AutoencoderKLQwenImage", WAN, WAN21),
    "Qwen-Image, 2.1": ("AutoencoderKLQwenImage21", WAN | {"decoder_base_dim": 4}, in_three_dimensions),
    "LTX-2": (
        "AutoencoderKLLTX2Video",
        LTX20,
        lambda vae: LTX(vae) | {"per_channel_statistics.channel": torch.ones(4)},
    ),
    "LTX-2, 2.3 in one file": ("AutoencoderKLLTX2Video", LTX23, LTX.but({"^": "vae."})),
    "LTX-2 audio": ("AutoencoderKLLTX2Audio", {"base_channels": 8}, Layout(STATISTICS | {"^": "audio_vae."})),
    "MiniMax-H3": (
        "AutoencoderKLMiniMaxH3",
        H3,
        lambda vae: h3(vae) | {"decoder.mask_token": torch.ones(1, 1, 64), "latents_std": torch.ones(24)},
    ),
    "MiniMax-H3 audio": ("AutoencoderKLMiniMaxH3Audio", H3_AUDIO, Layout()),
}


@pytest.mark.parametrize("name", FILES)
def test_every_tensor_is_the_dense_twin_s(name, tmp_path):
    kind, sizes, published = FILES[name]
    vae = small(kind, **sizes)
    found, family = read(vae, published(vae), tmp_path)
    assert_same(found, vae.state_dict())
    assert name.partition(",")[0] in family


@pytest.mark.parametrize("name", ["FLUX.1", "Wan, 2.1", "LTX-2"])
def test_the_tables_here_agree_with_diffusers_converters(name, tmp_path):
    kind, sizes, published = FILES[name]
    vae = small(kind, **sizes)
    theirs = getattr(diffusers, kind).from_single_file(published(vae), config=str(config_only(vae, tmp_path)))
    assert_same(theirs.state_dict(), vae.state_dict())


def test_weights_whose_norm_was_folded_in_give_the_same_sound(tmp_path):
    vae, folded = (small("AutoencoderKLMiniMaxH3Audio", **H3_AUDIO) for _ in range(2))
    folded.decoder.conv_pre.weight_g[0] = 0
    for module in folded.modules():
        if hasattr(module, "weight_g"):
            torch.nn.utils.remove_weight_norm(module)
    vae.load_state_dict(read(vae, Layout()(folded), tmp_path)[0])
    latents = torch.randn(1, 8, 6)
    torch.testing.assert_close(vae.decode(latents).sample, folded.decode(latents).sample)


def test_minimax_h3_s_int8_decoder_stays_packed(tmp_path):
    vae = small("AutoencoderKLMiniMaxH3", **H3)
    if "decoder" in vae._keep_in_fp32_modules:
        pytest.skip("this diffusers keeps the decoder in float32")
    stored, _, values = packed(h3(vae), "INT8_R64", "transformer_blocks")
    config = INT8Config(weights=write_safetensors(tmp_path / "vae.safetensors", stored))
    loaded = type(vae).from_pretrained(config_only(vae, tmp_path / "base"), quantization_config=config)
    assert len(formats(loaded)) == 6
    latents = torch.randn(1, 24, 7, 2, 2)
    video = loaded.decode(latents).sample
    assert_same(h3(loaded.dequantize()), values)
    torch.testing.assert_close(video, loaded.decode(latents).sample, rtol=0, atol=0.02)
