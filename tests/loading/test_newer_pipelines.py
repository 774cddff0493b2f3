"""More pipeline classes, from their folders to their output, on fused blocks and 8-bit products."""

import diffusers
import PIL.Image
import pytest
import torch
import transformers

from diffusers_omni_quant import pipeline_config, report
from tests.fusion import families
from tests.support.models import DECODER, HUNYUAN_VIDEO15, build, relative_error
from tests.support.pipelines import build_pipeline, ltx2, tokenizer
from tests.support.single_files import ANIMATE

SHORT = {"max_sequence_length": 16}
FRAME = PIL.Image.radial_gradient("L").convert("RGB").resize((32, 32))
CLIP = [FRAME] * 5


def scheduler():
    return diffusers.FlowMatchEulerDiscreteScheduler()


def transformer(case, **changes):
    name, config, _ = families.CASES[case]
    if not hasattr(diffusers, name):
        pytest.skip(f"this diffusers has no {name}")
    return getattr(diffusers, name)(**config | changes)


def chroma():
    parts = transformer("chroma", joint_attention_dim=256), build_pipeline("flux1").vae
    return diffusers.ChromaPipeline(scheduler(), parts[1], build("t5"), tokenizer(), parts[0])


def vace():
    parts = build_pipeline("wan").components | {"transformer": transformer("vace", text_dim=256), "transformer_2": None}
    return diffusers.WanVACEPipeline(**parts)


def animate():
    vision = transformers.CLIPVisionConfig(
        hidden_size=32, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2, image_size=32, patch_size=16
    )
    sizes = ANIMATE | families.WAN | {"text_dim": 256, "added_kv_proj_dim": 256, "motion_encoder_size": 16}
    parts = build_pipeline("wan")
    return diffusers.WanAnimatePipeline(
        parts.tokenizer,
        parts.text_encoder,
        parts.vae,
        parts.scheduler,
        transformers.CLIPImageProcessor(size=32, crop_size=32),
        transformers.CLIPVisionModel(vision),
        diffusers.WanAnimateTransformer3DModel(**sizes),
    )


def qwen3_vl(text=None, **ids):
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [8, 12, 12]}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 256}
    return transformers.Qwen3VLConfig(
        text_config=DECODER | {"head_dim": 64, "num_hidden_layers": 2, "rope_parameters": rope} | (text or {}),
        vision_config=vision | {"deepstack_visual_indexes": []},
        **ids,
    )


def krea2():
    parts = transformers.Qwen3VLModel(qwen3_vl()), tokenizer(), transformer("krea2", text_hidden_dim=256)
    return diffusers.Krea2Pipeline(scheduler(), build_pipeline("qwen_image").vae, *parts, [1, 2])


def qwen_image21():
    pytest.importorskip("torchvision")
    denoiser, ids = transformer("qwen_image21", context_in_dim=256), {"image_token_id": 5, "video_token_id": 6}
    processor = transformers.Qwen3VLProcessor(
        transformers.Qwen2VLImageProcessor(),
        tokenizer(),
        transformers.Qwen3VLVideoProcessor(),
        tokenizer().chat_template,
    )
    encoder = transformers.Qwen3VLForConditionalGeneration(qwen3_vl(**ids))
    vae = diffusers.AutoencoderKLQwenImage21(base_dim=2, decoder_base_dim=2, num_res_blocks=1)
    return diffusers.QwenImage21Pipeline(scheduler(), vae, encoder, processor, denoiser)


def hunyuan_video15():
    return diffusers.HunyuanVideo15Pipeline(
        text_encoder=build("qwen2_5_vl").model.language_model,
        tokenizer=tokenizer(),
        transformer=diffusers.HunyuanVideo15Transformer3DModel(**HUNYUAN_VIDEO15),
        vae=diffusers.AutoencoderKLHunyuanVideo15(
            latent_channels=4,
            block_out_channels=(16, 16),
            layers_per_block=1,
            spatial_compression_ratio=2,
            temporal_compression_ratio=2,
        ),
        scheduler=scheduler(),
        text_encoder_2=build("t5"),
        tokenizer_2=tokenizer(),
        guider=diffusers.ClassifierFreeGuidance(1.0),
    )


def sdxl():
    clip = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.CLIPTextConfig(**clip, vocab_size=512, eos_token_id=2, projection_dim=32)
    unet = diffusers.UNet2DConditionModel(
        in_channels=16,
        out_channels=16,
        sample_size=16,
        block_out_channels=(32, 64),
        layers_per_block=1,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        use_linear_projection=True,
        cross_attention_dim=128,
        addition_embed_type="text_time",
        addition_time_embed_dim=8,
        projection_class_embeddings_input_dim=80,
    )
    encoders = transformers.CLIPTextModel(config), transformers.CLIPTextModelWithProjection(config)
    vae, tokenizers = build_pipeline("flux1").vae, (tokenizer(), tokenizer())
    return diffusers.StableDiffusionXLPipeline(vae, *encoders, *tokenizers, unet, diffusers.EulerDiscreteScheduler())


@pytest.mark.filterwarnings("ignore:.*stays unquantized")
@pytest.mark.parametrize(
    ("make", "call", "fused"),
    [
        (chroma, SHORT, {True}),
        (vace, SHORT | {"num_frames": 5}, {True}),
        (animate, {"image": FRAME, "pose_video": CLIP, "face_video": CLIP, "segment_frame_length": 5}, {True}),
        (krea2, SHORT, {True}),
        (qwen_image21, {}, {True}),
        (ltx2, SHORT | {"num_frames": 5}, {True}),
        (hunyuan_video15, {"num_frames": 1}, {False}),
        (sdxl, {}, {True, False}),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_it_draws_nearly_what_its_dense_twin_does(make, call, fused, fast_paths, device, tmp_path):
    def output():
        noise, sizes = torch.Generator().manual_seed(0), {"height": 32, "width": 32, "num_inference_steps": 2}
        return pipe(prompt="a red fox", generator=noise, output_type="pt", **sizes | call)[0]

    make().save_pretrained(tmp_path)
    pipe = diffusers.DiffusionPipeline.from_pretrained(tmp_path, quantization_config=pipeline_config("int8")).to(device)
    actual, components = output(), report(pipe).components
    denoiser = components.get("transformer") or components["unet"]
    assert (denoiser.method, components["text_encoder"].method) == ("omni_int8", "omni_int8")
    assert {block.fused for block in denoiser.blocks} == fused
    for name in (name for name, component in components.items() if component.method):
        getattr(pipe, name).dequantize()
    assert 0 < relative_error(actual, output()) < 0.02
