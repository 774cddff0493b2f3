"""The real architectures at small sizes, with random weights."""

import diffusers
import torch
import transformers

from tests.support.exact import relative_error as relative_error

DECODER = {
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 512,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 2,
}
T5 = {
    "d_model": 256,
    "d_ff": 512,
    "d_kv": 64,
    "num_heads": 4,
    "num_layers": 2,
    "vocab_size": 512,
    "feed_forward_proj": "gated-gelu",
}
HEADS = {"attention_head_dim": 128, "num_attention_heads": 2}
HUNYUAN_VIDEO15 = HEADS | {"num_layers": 1, "num_refiner_layers": 1, "in_channels": 9, "out_channels": 4}
HUNYUAN_VIDEO15 |= {"text_embed_dim": 256, "text_embed_2_dim": 256, "image_embed_dim": 32}


def mistral3(**text):
    config = transformers.Mistral3Config(
        text_config={"model_type": "mistral", **DECODER, "head_dim": 128, "sliding_window": None, **text},
        vision_config={
            "model_type": "pixtral",
            "hidden_size": 32,
            "intermediate_size": 64,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
            "head_dim": 16,
            "image_size": 56,
            "patch_size": 14,
        },
        tie_word_embeddings=False,
    )
    return transformers.Mistral3ForConditionalGeneration(config)


def qwen2_5_vl(**text):
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [8, 12, 12]}
    config = transformers.Qwen2_5_VLConfig(
        text_config={**DECODER, "rope_parameters": rope, **text},
        vision_config={
            "depth": 2,
            "hidden_size": 64,
            "intermediate_size": 108,
            "num_heads": 2,
            "out_hidden_size": 256,
            "fullatt_block_indexes": [1],
        },
        image_token_id=5,
        video_token_id=6,
        vision_start_token_id=7,
        vision_end_token_id=8,
        tie_word_embeddings=False,
    )
    return transformers.Qwen2_5_VLForConditionalGeneration(config)


def _with(make, **defaults):
    return lambda **changes: make(**defaults | changes)


TRANSFORMERS = {
    "flux2": _with(
        diffusers.Flux2Transformer2DModel, **HEADS, num_layers=2, num_single_layers=2, joint_attention_dim=768
    ),
    "flux1": _with(
        diffusers.FluxTransformer2DModel,
        **HEADS,
        num_layers=1,
        num_single_layers=1,
        joint_attention_dim=256,
        pooled_projection_dim=32,
        guidance_embeds=True,
    ),
    "qwen_image": _with(diffusers.QwenImageTransformer2DModel, **HEADS, num_layers=2, joint_attention_dim=256),
    "z_image": _with(
        diffusers.ZImageTransformer2DModel,
        dim=384,
        n_heads=3,
        n_kv_heads=3,
        n_layers=2,
        n_refiner_layers=1,
        cap_feat_dim=256,
    ),
    "wan": _with(diffusers.WanTransformer3DModel, **HEADS, num_layers=2, text_dim=256, ffn_dim=512),
}
ENCODERS = {
    "mistral3": mistral3,
    "qwen3": _with(
        lambda **c: transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**c)),
        **DECODER,
        head_dim=128,
        tie_word_embeddings=True,
    ),
    "qwen2_5_vl": qwen2_5_vl,
    "t5": _with(lambda **c: transformers.T5EncoderModel(transformers.T5Config(**c)), **T5),
    "umt5": _with(lambda **c: transformers.UMT5EncoderModel(transformers.UMT5Config(**c)), **T5),
}


def build(name, **changes):
    """Vectors are random too: norms that are all ones would hide a swapped tensor."""
    torch.manual_seed(0)
    model = (TRANSFORMERS | ENCODERS)[name](**changes).eval()
    with torch.no_grad():
        for key, parameter in model.named_parameters():
            if key.endswith("pad_token"):
                parameter.normal_()
            elif parameter.ndim == 1:
                parameter.add_(torch.randn_like(parameter), alpha=0.1)
    return model


def inputs(name, device="cpu", dtype=torch.float32, batch=2, side=4):
    generator = torch.Generator().manual_seed(1)

    def normal(*shape):
        return torch.randn(shape, generator=generator).to(device, dtype)

    def integers(low, high, *shape):
        return torch.randint(low, high, shape, generator=generator).to(device)

    time, tokens = torch.linspace(0.3, 0.8, batch).to(device, dtype), side * side
    if name in ENCODERS:
        return {"input_ids": integers(20, 500, batch, tokens), "output_hidden_states": True}
    if name in ("flux1", "flux2"):
        width, text, axes = (64, 256, 3) if name == "flux1" else (128, 768, 4)
        return {
            "hidden_states": normal(batch, tokens, width),
            "encoder_hidden_states": normal(batch, 6, text),
            "timestep": time,
            "guidance": time + 1,
            "img_ids": integers(0, 16, tokens, axes),
            "txt_ids": integers(0, 16, 6, axes),
            **({"pooled_projections": normal(batch, 32)} if name == "flux1" else {}),
        }
    if name == "qwen_image":
        return {
            "hidden_states": normal(batch, tokens, 64),
            "encoder_hidden_states": normal(batch, 6, 256),
            "encoder_hidden_states_mask": (torch.arange(6) < 6 - torch.arange(batch)[:, None] % 5).to(device),
            "timestep": time,
            "img_shapes": [[(1, side, side)]] * batch,
        }
    if name == "z_image":
        captions = [normal(6 + 32 * index, 256) for index in range(batch)]
        return {"x": list(normal(batch, 16, 1, 2 * side, 2 * side)), "t": time, "cap_feats": captions}
    return {
        "hidden_states": normal(batch, 16, 1, 2 * side, 2 * side),
        "timestep": time,
        "encoder_hidden_states": normal(batch, 6, 256),
    }


def main_output(output):
    if getattr(output, "hidden_states", None) is not None:
        return output.hidden_states[-1]
    return torch.stack(output[0]) if isinstance(output[0], list) else output[0]


@torch.no_grad()
def run(model, name, device="cpu", dtype=torch.float32, **sizes):
    return main_output(model(**inputs(name, device, dtype, **sizes)))
