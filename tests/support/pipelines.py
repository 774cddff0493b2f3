"""Each family's real pipeline class around the small models, with a tokenizer that needs no download."""

import string

import diffusers
import PIL.Image
import pytest
import tokenizers
import torch
import transformers

from tests.support.models import build

_SPECIAL = ("<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>", "<|image_pad|>", "<|video_pad|>")
_SPECIAL += ("<|vision_start|>", "<|vision_end|>")
_TEMPLATE = (
    "{% for m in messages[-1:] %}{% if m.content is string %}{{ m.content }}"
    "{% else %}{% for part in m.content %}{{ part.text }}{% endfor %}{% endif %}{% endfor %}"
)
_THIN = {"num_attention_heads": 2, "num_key_value_heads": 1, "hidden_size": 64, "intermediate_size": 64}


def tokenizer():
    """One token per character, so that prompts are longer than the template that Qwen-Image cuts off."""
    vocabulary = {token: index for index, token in enumerate((*_SPECIAL, *string.printable))}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="<unk>"))
    backend.add_special_tokens(list(_SPECIAL))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="</s>", pad_token="</s>", model_max_length=24, chat_template=_TEMPLATE
    )


def _vae(kind=diffusers.AutoencoderKL, latent_channels=16, **settings):
    return kind(
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        block_out_channels=(8, 8),
        layers_per_block=1,
        norm_num_groups=2,
        latent_channels=latent_channels,
        **settings,
    )


def _flux2(kind, family, layers):
    return kind(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=_vae(diffusers.AutoencoderKLFlux2, 32),
        text_encoder=build(family, **_THIN, head_dim=32, num_hidden_layers=layers),
        tokenizer=tokenizer(),
        transformer=build("flux2", joint_attention_dim=192, num_layers=1, guidance_embeds=family == "mistral3"),
    )


def _flux1():
    clip = transformers.CLIPTextConfig(
        hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2, vocab_size=512, eos_token_id=2
    )
    return diffusers.FluxPipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=_vae(shift_factor=0.1),
        text_encoder=transformers.CLIPTextModel(clip),
        tokenizer=tokenizer(),
        text_encoder_2=build("t5"),
        tokenizer_2=tokenizer(),
        transformer=build("flux1"),
    )


def _qwen_image(kind, vae=None, **changes):
    parts = {}
    if kind is not diffusers.QwenImagePipeline:
        pytest.importorskip("torchvision")
        parts["processor"] = transformers.Qwen2VLProcessor(
            image_processor=transformers.Qwen2VLImageProcessor(size={"shortest_edge": 56**2, "longest_edge": 56**2}),
            video_processor=transformers.Qwen2VLVideoProcessor(),
            tokenizer=tokenizer(),
        )
    return kind(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=diffusers.AutoencoderKLQwenImage(base_dim=2, dim_mult=[1, 1, 1, 1], num_res_blocks=1, **vae or {}),
        text_encoder=build("qwen2_5_vl", num_hidden_layers=2),
        tokenizer=tokenizer(),
        transformer=build("qwen_image", num_layers=1, **changes),
        **parts,
    )


def _z_image():
    return diffusers.ZImagePipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=_vae(shift_factor=0.1),
        text_encoder=build("qwen3").model,
        tokenizer=tokenizer(),
        transformer=build("z_image", n_layers=1),
    )


def _wan():
    return diffusers.WanPipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=diffusers.AutoencoderKLWan(base_dim=2, dim_mult=[1, 1, 1, 1], num_res_blocks=1),
        text_encoder=build("umt5"),
        tokenizer=tokenizer(),
        transformer=build("wan", num_layers=1),
        transformer_2=build("wan", num_layers=2),
        boundary_ratio=0.5,
    )


def ltx2():
    """It makes video with sound."""
    from diffusers.pipelines.ltx2 import LTX2TextConnectors, LTX2Vocoder

    torch.manual_seed(0)
    gemma = transformers.Gemma3Config(
        text_config={**_THIN, "head_dim": 32, "num_hidden_layers": 1, "vocab_size": 128},
        vision_config={"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1},
    )
    connector = {"num_attention_heads": 2, "attention_head_dim": 32, "num_layers": 1, "num_learnable_registers": None}
    return diffusers.LTX2Pipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        text_encoder=transformers.Gemma3ForConditionalGeneration(gemma),
        tokenizer=tokenizer(),
        connectors=LTX2TextConnectors(
            caption_channels=64,
            text_proj_in_factor=2,
            **{f"{kind}_connector_{key}": value for kind in ("video", "audio") for key, value in connector.items()},
        ),
        transformer=diffusers.LTX2VideoTransformer3DModel(
            **dict.fromkeys(("in_channels", "out_channels", "audio_in_channels", "audio_out_channels"), 4),
            **dict.fromkeys(("cross_attention_dim", "audio_cross_attention_dim", "caption_channels"), 64),
            **dict.fromkeys(("attention_head_dim", "audio_attention_head_dim"), 32),
            **dict.fromkeys(("num_attention_heads", "audio_num_attention_heads"), 2),
            num_layers=1,
        ),
        vae=diffusers.AutoencoderKLLTX2Video(
            **dict.fromkeys(("block_out_channels", "decoder_block_out_channels"), (8,)),
            **dict.fromkeys(("spatio_temporal_scaling", "decoder_spatio_temporal_scaling"), (True,)),
            **dict.fromkeys(("layers_per_block", "decoder_layers_per_block"), (1, 1)),
            latent_channels=4,
            downsample_type=("spatiotemporal",),
            upsample_residual=(False,),
            upsample_factor=(1,),
        ),
        audio_vae=diffusers.AutoencoderKLLTX2Audio(
            base_channels=4, ch_mult=(1,), num_res_blocks=1, resolution=32, latent_channels=2, mel_bins=8
        ),
        vocoder=LTX2Vocoder(
            in_channels=16,
            hidden_channels=32,
            upsample_kernel_sizes=[4, 4],
            upsample_factors=[2, 2],
            resnet_kernel_sizes=[3],
            resnet_dilations=[[1, 3, 5]],
            output_sampling_rate=22050,
        ),
    )


_QWEN = {"transformer": "qwen_image", "text_encoder": "qwen2_5_vl"}
_LAYERED = {"vae": {"input_channels": 4}, "use_additional_t_cond": True, "use_layer3d_rope": True}

# How to make each pipeline, and the family of each component that is published as GGUF.
PIPELINES = {
    "flux2": (
        lambda: _flux2(diffusers.Flux2Pipeline, "mistral3", 32),
        {"transformer": "flux2", "text_encoder": "mistral3"},
    ),
    "klein": (
        lambda: _flux2(diffusers.Flux2KleinPipeline, "qwen3", 29),
        {"transformer": "flux2", "text_encoder": "qwen3"},
    ),
    "flux1": (_flux1, {"transformer": "flux1", "text_encoder_2": "t5"}),
    "qwen_image": (lambda: _qwen_image(diffusers.QwenImagePipeline), _QWEN),
    "edit": (lambda: _qwen_image(diffusers.QwenImageEditPipeline), _QWEN),
    "edit_plus": (lambda: _qwen_image(diffusers.QwenImageEditPlusPipeline, zero_cond_t=True), _QWEN),
    "layered": (lambda: _qwen_image(diffusers.QwenImageLayeredPipeline, **_LAYERED), _QWEN),
    "z_image": (_z_image, {"transformer": "z_image", "text_encoder": "qwen3"}),
    "wan": (_wan, {"transformer": "wan", "transformer_2": "wan", "text_encoder": "umt5"}),
}


def build_pipeline(name):
    torch.manual_seed(0)
    return PIPELINES[name][0]()


def picture(pipeline, prompt="a red circle on blue", **changes):
    """Two steps at a small size, as a tensor."""
    kind = type(pipeline).__name__
    arguments = {"prompt": prompt, "num_inference_steps": 2, "output_type": "pt", "max_sequence_length": 32}
    if "Edit" in kind or "Layered" in kind:
        arguments["image"] = PIL.Image.radial_gradient("L").convert("RGBA" if "Layered" in kind else "RGB")
    arguments |= {"layers": 1} if "Layered" in kind else {"height": 32, "width": 32}
    if "Qwen" in kind:  # The prompt comes after a long template.
        arguments["max_sequence_length"] = 512
    if "Wan" in kind:
        arguments["num_frames"] = 5
    pipeline.set_progress_bar_config(disable=True)
    with pytest.MonkeyPatch.context() as patch:
        if "image" in arguments:  # These pipelines scale any input up to about a megapixel.
            sides = (32, 32, None) if kind == "QwenImageEditPipeline" else (32, 32)
            patch.setattr(f"{type(pipeline).__module__}.calculate_dimensions", lambda area, ratio: sides)
        output = pipeline(generator=torch.Generator().manual_seed(0), **arguments | changes)[0]
    while isinstance(output, list):
        output = output[0]
    return output.float().cpu()
