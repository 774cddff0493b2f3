"""Whatever changes a placed model's weights, it gives what the resident one gives after the same change."""

import diffusers
import pytest
import torch
import transformers

from diffusers_omni_quant import fit, miniature, quantize, report
from tests.compatibility.subjects import draw, lora_weights, prefixed

from .support import assert_same, load, streamed, tight

pytestmark = pytest.mark.filterwarnings("ignore:vae does not fit")


def test_quantizing_and_dequantizing_keep_the_placement_and_its_folder(device, tmp_path):
    resident, pipeline = load(None).to(device), load(None)
    fit(pipeline, tight(pipeline) | {"cpu": 0}, tmp_path)
    for each in (resident, pipeline):
        quantize(each, "int8")
    assert_same(resident, pipeline)
    for each in (resident, pipeline):
        each.transformer.dequantize()
    assert_same(resident, pipeline)
    assert streamed(pipeline)


def test_a_refused_quantize_changes_nothing():
    pipeline = load(None, device_map="auto", max_memory=tight(load(None)) | {"cpu": 500_000}, dtype=torch.bfloat16)
    before = report(pipeline).to_dict()
    with pytest.raises(ValueError, match="CPU memory"):
        quantize(pipeline, "int8")
    assert report(pipeline).to_dict() == before and streamed(pipeline)


@pytest.mark.parametrize("room", [1, 2])
def test_disabling_a_fused_adapter_which_peft_unmerges_during_the_call(device, room):
    weights = prefixed("transformer", lora_weights(load().transformer))
    resident, pipeline = load(None).to(device), load(None)
    fit(pipeline, {0: tight(pipeline)[0] * room})
    for each in (resident, pipeline):
        each.load_lora_weights(dict(weights))
        each.fuse_lora()
        each.disable_lora()
    for _ in range(2):
        assert_same(resident, pipeline)


def _through_data(model):
    for parameter in model.parameters():
        parameter.data *= 1.01


def _into_a_block(model):
    block = model.single_transformer_blocks[0]
    block.load_state_dict({name: -tensor for name, tensor in block.state_dict().items()})


@pytest.mark.parametrize(
    "change", [_through_data, _into_a_block, lambda model: model.fuse_qkv_projections() or _through_data(model)]
)
def test_changes_by_hand_reach_weights_that_have_two_copies(card, device, change):
    resident, pipeline, other = load(None).to(device), load(None), load(None)
    card.free = report(pipeline).to_dict()["bytes"] * 5 // 4
    for each in (pipeline, other, pipeline):
        draw(each if each is pipeline and card.uploaded else fit(each))
    before = draw(resident)
    for each in (resident, pipeline):
        change(each.transformer)
    draw(other)
    assert not torch.equal(assert_same(resident, pipeline), before)


def test_a_change_between_two_steps_reaches_the_blocks_that_were_fetched_ahead(device):
    def change(pipeline, step, timestep, tensors):
        for parameter in pipeline.transformer.parameters():
            parameter.mul_(1.1)
        return tensors

    resident, pipeline = load(None).to(device), load(None)
    assert_same(resident, fit(pipeline, tight(pipeline)), callback_on_step_end=change)


def test_data_that_is_swapped_out_and_back_comes_back_whole(device):
    resident, pipeline = load(None).to(device), load(None)
    fit(pipeline, tight(pipeline))
    kept = [(parameter, parameter.data) for parameter in pipeline.transformer.parameters()]
    for parameter, data in kept:
        parameter.data = data * 1.1
    changed = draw(pipeline)
    for parameter, data in kept:
        parameter.data = data
    assert not torch.equal(assert_same(resident, pipeline), changed)


def test_a_cast_keeps_the_placement(device):
    resident, pipeline = load().to(device), load()
    draw(fit(pipeline, tight(pipeline)))
    assert_same(resident.to(torch.bfloat16), pipeline.to(torch.bfloat16))
    assert streamed(pipeline)


def sdxl():
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    clip = transformers.CLIPTextConfig(**sizes, projection_dim=32, vocab_size=512)
    unet = diffusers.UNet2DConditionModel(
        block_out_channels=(32, 64),
        layers_per_block=1,
        sample_size=8,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        addition_embed_type="text_time",
        addition_time_embed_dim=8,
        projection_class_embeddings_input_dim=80,
        cross_attention_dim=64,
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(miniature.PATH / "tokenizer", model_max_length=16)
    encoders = transformers.CLIPTextModel(clip).eval(), transformers.CLIPTextModelWithProjection(clip).eval()
    vae, scheduler = diffusers.AutoencoderKL(block_out_channels=(32,)), diffusers.EulerDiscreteScheduler()
    return diffusers.StableDiffusionXLPipeline(vae, *encoders, tokenizer, tokenizer, unet, scheduler).to(torch.float16)


def test_moves_and_casts_that_diffusers_makes_keep_the_pipeline_placed(device):
    """Its loader moves the text encoder, and each call casts a float16 VAE to float32 and back."""
    resident, pipeline = sdxl().to(device), sdxl()
    fit(pipeline, {0: tight(pipeline)[0] + 200_000})
    weights = {
        f"{component}.{name}.lora_{kind}.weight": torch.randn(shape) / 8
        for component, where in (("text_encoder", "_proj"), ("unet", "attn1.to_q"))
        for name, layer in getattr(resident, component).named_modules()
        if isinstance(layer, torch.nn.Linear) and where in name
        for kind, shape in (("A", (4, layer.in_features)), ("B", (layer.out_features, 4)))
    }
    pictures = []
    for each in (resident, pipeline):
        each.load_lora_weights(dict(weights))
        settings = {"num_inference_steps": 1, "guidance_scale": 1, "output_type": "pt"}
        pictures.append(each("a", generator=torch.Generator().manual_seed(0), **settings).images)
    assert torch.equal(*pictures) and all(streamed(pipeline, name) for name in ("unet", "text_encoder"))
