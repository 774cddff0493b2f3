"""Small models of the families whose blocks are tested in their place in the model, with each form that they take."""

import diffusers
import pytest
import torch

from examples.benchmarks.random_calls import Sizes, call_for

HEADS = {"attention_head_dim": 128, "num_attention_heads": 2, "num_layers": 2}
FLUX = HEADS | {"num_single_layers": 2, "joint_attention_dim": 64}
WAN = HEADS | {"text_dim": 64, "ffn_dim": 512}
LTX = HEADS | {"cross_attention_dim": 256, "caption_channels": 64}
LTX |= {"audio_num_attention_heads": 2, "audio_cross_attention_dim": 128}
KREA = HEADS | {"num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 256, "num_text_layers": 2}
KREA |= {"text_hidden_dim": 64, "text_num_attention_heads": 2, "text_num_key_value_heads": 2}
KREA |= {"text_intermediate_size": 64, "num_layerwise_text_blocks": 1, "num_refiner_text_blocks": 1}
MINIMAX = HEADS | {"hidden_size": 192, "num_refiner_layers": 1, "ffn_dim": 256, "text_dim": 64}
MINIMAX |= {"time_embed_hidden_dim": 64, "time_embed_dim": 64}


def padding(sizes, following=0):
    """The first prompt is two tokens short."""
    mask = torch.ones(sizes.batch, sizes.text + following, dtype=torch.bool, device=sizes.device)
    mask[0, sizes.text - 2 : sizes.text] = False
    return mask


def reference_picture_in_the_prompt(sizes):
    slots = torch.tensor([0, 0, 1, 0, 0, 0] + [1] * (sizes.grid**2 // 4), dtype=torch.bool, device=sizes.device)
    return {
        "hidden_states": sizes.normal(4 + sizes.grid**2, 64),
        "img_shapes": [[(1, 2, 2), (1, sizes.grid, sizes.grid)]] * sizes.batch,
        "img_mask": slots.expand(sizes.batch, -1),
        "encoder_hidden_states_mask": padding(sizes),
    }


def ltx_masks(sizes):
    return {"encoder_attention_mask": padding(sizes), "audio_encoder_attention_mask": padding(sizes)}


def token_times(sizes):
    return {"timestep": sizes.normal(sizes.frames * sizes.grid**2).abs() * 500}


# Each case's class, its config, and the arguments that differ from a plain call.
CASES = {
    "flux1": ("FluxTransformer2DModel", FLUX | {"pooled_projection_dim": 32}, None),
    "chroma": (
        "ChromaTransformer2DModel",
        FLUX | {"approximator_hidden_dim": 64, "approximator_layers": 1},
        lambda sizes: {"attention_mask": padding(sizes, sizes.grid**2)},
    ),
    "flux3": (
        "Flux3Transformer2DModel",
        FLUX | {"num_layers": 1},
        lambda sizes: {"image_cond_hidden_states": sizes.normal(5, 128), "image_cond_ids": sizes.integers(9, 5, 4)},
    ),
    "krea2": ("Krea2Transformer2DModel", KREA, lambda sizes: {"encoder_attention_mask": padding(sizes)}),
    "qwen_image21": ("QwenImage21Transformer2DModel", HEADS | {"context_in_dim": 64}, reference_picture_in_the_prompt),
    "wan": ("WanTransformer3DModel", WAN, None),
    "wan by token": ("WanTransformer3DModel", WAN | {"cross_attn_norm": False}, token_times),
    "wan from a picture": (
        "WanTransformer3DModel",
        WAN | {"image_dim": 32, "added_kv_proj_dim": 256},
        lambda sizes: {
            "encoder_hidden_states": sizes.normal(512, 64),
            "encoder_hidden_states_image": sizes.normal(7, 32),
        },
    ),
    "vace": ("WanVACETransformer3DModel", WAN | {"vace_layers": [0, 1]}, None),
    "minimax_h3": ("MiniMaxH3Transformer3DModel", MINIMAX, None),
    "ltx2": ("LTX2VideoTransformer3DModel", LTX, ltx_masks),
    "ltx2.3": (
        "LTX2VideoTransformer3DModel",
        LTX
        | {"rope_type": "split"}
        | dict.fromkeys(
            ("gated_attn", "audio_gated_attn", "cross_attn_mod", "audio_cross_attn_mod", "perturbed_attn"), True
        ),
        lambda sizes: token_times(sizes) | {"audio_timestep": sizes.time()},
    ),
}


def build(case):
    """Modulation tables and norms start at zero or one, which would hide a swapped row."""
    name, config, _ = CASES[case]
    if not hasattr(diffusers, name):
        pytest.skip(f"this diffusers has no {name}")
    torch.manual_seed(0)
    model = getattr(diffusers, name)(**config).eval().requires_grad_(False)
    for key, parameter in model.named_parameters():
        if parameter.ndim == 1 or "table" in key:
            parameter.add_(torch.randn_like(parameter), alpha=0.3)
        elif "modulation" in key or "adaln" in key or ("norm" in key and ".linear" in key):
            parameter.mul_(4)
    return model


def call(case, model, device, dtype=torch.float32):
    torch.manual_seed(1)
    sizes, changes = Sizes(2, 4, 6, 2, device, dtype), CASES[case][2]
    return call_for(model, sizes) | (changes(sizes) if changes else {}) | {"return_dict": False}
