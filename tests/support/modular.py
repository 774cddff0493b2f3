"""Small modular pipelines. Each maker gives the blocks, the components and the arguments of a call."""

import diffusers
import torch
import transformers

from diffusers_omni_quant import miniature
from tests.loading.test_newer_pipelines import qwen3_vl, scheduler, transformer
from tests.support.models import build
from tests.support.pipelines import build_pipeline, tokenizer
from tests.support.recorded import ANIMA_SIZES, CONDITIONER_SIZES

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
    return diffusers.MiniMaxH3Blocks(), parts | {"processor": tokenizer()}, {"num_frames": 124, "output": "videos"}


def anima():
    parts = {"vae": build_pipeline("qwen_image").vae, "scheduler": scheduler()}
    parts |= {"text_encoder": build("qwen3", **THIN, num_hidden_layers=1).model}
    sizes = ANIMA_SIZES | {"concat_padding_mask": False}  # The mask needs torchvision.
    parts |= {"transformer": diffusers.CosmosTransformer3DModel(**sizes)}
    parts |= {"text_conditioner": diffusers.AnimaTextConditioner(**CONDITIONER_SIZES)}
    return diffusers.AnimaAutoBlocks(), parts | {"tokenizer": tokenizer(), "t5_tokenizer": tokenizer()}, {}


def trained():
    """The miniature, as a modular pipeline."""
    parts = diffusers.DiffusionPipeline.from_pretrained(miniature.PATH).components
    return diffusers.Flux2AutoBlocks(), parts, {}


def save(make, folder, without=()):
    torch.manual_seed(0)
    blocks, parts, call = make()
    source = blocks.init_pipeline()
    source.update_components(**{name: part for name, part in parts.items() if name not in without})
    source.save_pretrained(str(folder), overwrite_modular_index=True)
    return blocks, parts, call


def stand_in_for_processors(monkeypatch):
    """Qwen3-VL's processor needs torchvision. A prompt without pictures asks no more of it than a tokenizer can do."""
    kind = transformers.PreTrainedTokenizerFast
    monkeypatch.setattr(kind, "tokenizer", property(lambda self: self), raising=False)
    monkeypatch.setattr(kind, "create_mm_token_type_ids", lambda _, batch: [[0] * len(ids) for ids in batch], False)
