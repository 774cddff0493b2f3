"""HunyuanVideo 1.5, in Tencent's names and in those that ComfyUI saves."""

from ._flux import DOUBLE, SHARED_RULES
from .family import Family, rules

_IMAGE = ("attn.to_q", "attn.to_k", "attn.to_v")
_TEXT = ("attn.add_q_proj", "attn.add_k_proj", "attn.add_v_proj")
_REFINER = ("txt_in.individual_token_refiner.blocks.#.", "context_embedder.token_refiner.refiner_blocks.#.")
# Each embedder's name in the model, and Tencent's names for its two layers.
_EMBEDDERS = {
    "time_in": ("time_embed.timestep_embedder", "mlp.0", "mlp.2"),
    "time_r_in": ("time_embed.timestep_embedder_r", "mlp.0", "mlp.2"),
    "txt_in.t_embedder": ("context_embedder.time_text_embed.timestep_embedder", "mlp.0", "mlp.2"),
    "txt_in.c_embedder": ("context_embedder.time_text_embed.text_embedder", "linear_1", "linear_2"),
}


def _feed_forward(old: str, new: str) -> dict[str, str]:
    return {
        f"{old}.{name}": f"{new}.net.{part}" for part, *names in (("0.proj", "fc1", 0), (2, "fc2", 2)) for name in names
    }


FAMILY = Family(
    name="HunyuanVideo 1.5",
    models=("HunyuanVideo15Transformer3DModel",),
    markers=(
        ("byt5_in.fc1.weight", "vision_in.proj.1.weight", "cond_type_embedding.weight"),
        ("context_embedder_2.linear_3.weight", "image_embedder.norm_in.weight", "cond_type_embed.weight"),
    ),
    rules=(
        *rules(
            {
                f"{old}.{layer}": f"{new}.linear_{number}"
                for old, (new, *layers) in _EMBEDDERS.items()
                for pair in (layers, ("in_layer", "out_layer"))
                for number, layer in enumerate(pair, 1)
            }
        ),
        *rules(
            {
                "img_in.proj": "x_embedder.proj",
                "txt_in.input_embedder": "context_embedder.proj_in",
                "cond_type_embedding": "cond_type_embed",
                "byt5_in.layernorm": "context_embedder_2.norm",
                **{f"byt5_in.fc{number}": f"context_embedder_2.linear_{number}" for number in (1, 2, 3)},
                "vision_in.proj.0": "image_embedder.norm_in",
                "vision_in.proj.1": "image_embedder.linear_1",
                "vision_in.proj.3": "image_embedder.linear_2",
                "vision_in.proj.4": "image_embedder.norm_out",
            }
        ),
        *rules(
            {
                "norm1": "norm1",
                "norm2": "norm2",
                "adaLN_modulation.1": "norm_out.linear",
                **{f"self_attn{joint}qkv": _IMAGE for joint in "_."},
                **{f"self_attn{joint}proj": "attn.to_out.0" for joint in "_."},
                **_feed_forward("mlp", "ff"),
            },
            *_REFINER,
        ),
        *rules(
            {
                "img_attn_qkv": _IMAGE,
                "txt_attn_qkv": _TEXT,
                **{f"img_attn_{part}": name for part, name in zip("qkv", _IMAGE, strict=True)},
                **{f"txt_attn_{part}": name for part, name in zip("qkv", _TEXT, strict=True)},
                **{f"img_attn_{part}_norm": f"attn.norm_{part}" for part in "qk"},
                **{f"txt_attn_{part}_norm": f"attn.norm_added_{part}" for part in "qk"},
                "img_attn_proj": "attn.to_out.0",
                "txt_attn_proj": "attn.to_add_out",
                **{f"img_mod.{name}": "norm1.linear" for name in ("linear", "lin")},
                **{f"txt_mod.{name}": "norm1_context.linear" for name in ("linear", "lin")},
                **_feed_forward("img_mlp", "ff"),
                **_feed_forward("txt_mlp", "ff_context"),
            },
            *DOUBLE,
        ),
        *SHARED_RULES,  # ComfyUI gives the attention FLUX's names.
    ),
    bases={
        f"hunyuanvideo-community/HunyuanVideo-1.5-Diffusers-{height}p_{task}": {}
        for height in (480, 720)
        for task in ("t2v", "i2v")
    },
    architecture="hyvid",
    reshaped=("x_embedder.proj.weight",),
)
