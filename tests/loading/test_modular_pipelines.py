"""The families that have only a modular pipeline, from their folders to their output."""

import types

import diffusers
import pytest
import torch
import transformers

from diffusers_omni_quant import INT8Config, pipeline_config, report
from tests.loading.test_newer_pipelines import qwen3_vl, transformer
from tests.support.models import relative_error
from tests.support.pipelines import build_pipeline, tokenizer
from tests.support.published import config_only, write_safetensors

pytestmark = pytest.mark.filterwarnings("ignore:.*stays unquantized")
THIN = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 1, "num_key_value_heads": 1}


def encoder(layers):
    return transformers.Qwen3VLForConditionalGeneration(qwen3_vl(THIN | {"num_hidden_layers": layers}))


def flux3():
    parts = {"transformer": transformer("flux3", joint_attention_dim=128), "text_encoder": encoder(3)}
    parts |= {"vae": build_pipeline("klein").vae, "tokenizer": tokenizer()}
    blocks = diffusers.Flux3AutoBlocks()
    blocks.sub_blocks.pop("prompt_upsampler")  # A language model of its own, which only rewrites the prompt.
    return blocks, parts, {"text_encoder_out_layers": (1, 2), "negative_prompt": "blur", "output": "images"}


def minimax_h3():
    parts = {"transformer": transformer("minimax_h3"), "text_encoder": encoder(52), "tokenizer": tokenizer()}
    parts["vae"] = diffusers.AutoencoderKLMiniMaxH3(
        block_out_channels=(4,) * 6,
        layers_per_block=1,
        norm_num_groups=2,
        decoder_num_layers=1,
        decoder_num_attention_heads=1,
    )
    parts["audio_vae"] = diffusers.AutoencoderKLMiniMaxH3Audio(
        encoder_dim=2,
        latent_dim=64,
        num_attention_heads=2,
        decoder_dim=128,
        resblock_kernel_sizes=(3,),
        resblock_dilation_sizes=((1,),),
        latents_mean=[0.0] * 32,
        latents_std=[1.0] * 32,
    )
    parts |= {"scheduler": diffusers.MiniMaxH3Scheduler(), "audio_scheduler": diffusers.MiniMaxH3Scheduler()}
    return diffusers.MiniMaxH3Blocks(), parts, {"num_frames": 124, "output": "videos"}


@pytest.mark.parametrize("make", [flux3, minimax_h3])
def test_it_draws_nearly_what_its_dense_twin_does(make, fast_paths, device, tmp_path):
    def output():
        noise, sizes = torch.Generator().manual_seed(0), {"height": 32, "width": 32, "num_inference_steps": 2}
        return pipe(prompt="a red fox", generator=noise, output_type="pt", **sizes | call)

    blocks, parts, call = make()
    source = blocks.init_pipeline()
    source.update_components(**parts)
    source.save_pretrained(str(tmp_path), overwrite_modular_index=True)
    pipe = blocks.init_pipeline(str(tmp_path))
    pipe.load_components(
        list(parts),
        quantization_config=pipeline_config({"transformer": INT8Config(), "text_encoder": INT8Config(trim=True)}),
    )
    # Qwen3-VL's processor needs torchvision, and this is all that a prompt without pictures asks of it.
    pipe.tokenizer.tokenizer = tokenizer()
    pipe.processor = types.SimpleNamespace(create_mm_token_type_ids=lambda batch: [[0] * len(ids) for ids in batch])
    pipe.to(device)
    actual, components = output(), report(pipe).components
    assert type(pipe).__name__ in ("Flux3ModularPipeline", "MiniMaxH3ModularPipeline")
    assert {name for name, each in components.items() if each.method} == {"transformer", "text_encoder"}
    assert {block.fused for block in components["transformer"].blocks} == {True}
    assert sum(bool(list(layer.parameters())) for layer in pipe.text_encoder.model.language_model.layers) <= 50
    pipe.transformer.dequantize()
    pipe.text_encoder.dequantize()
    assert 0 < relative_error(actual, output()) < 0.02


def test_a_qwen3_vl_file_may_end_with_the_last_layer_that_is_read(tmp_path):
    model, tokens = encoder(4).eval(), torch.arange(20, 30)[None]
    unread = ("layers.2.", "layers.3.", "language_model.norm", "lm_head")
    tensors = {
        name.replace("model.visual", "visual").replace("language_model.", ""): tensor
        for name, tensor in model.state_dict().items()
        if not any(part in name for part in unread)
    }
    config = INT8Config(weights=write_safetensors(tmp_path / "model.safetensors", tensors))
    actual = type(model).from_pretrained(config_only(model, tmp_path / "base"), quantization_config=config)
    states, expected = (each.model(tokens, output_hidden_states=True).hidden_states for each in (actual, model))
    assert relative_error(states[2], expected[2]) < 0.02
    with pytest.raises(RuntimeError, match=r"not in model\.safetensors"):
        states[3].sum()
