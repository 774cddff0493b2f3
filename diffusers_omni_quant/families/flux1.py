"""FLUX.1 dev and schnell, and the models derived from them."""

from ._flux import DOUBLE, SHARED_RULES, SINGLE
from .family import Family, rules

_GUIDANCE = "time_text_embed.guidance_embedder.linear_1.weight"
_CHANNELS = {"dev": 64, "Krea-dev": 64, "Kontext-dev": 64, "Canny-dev": 128, "Depth-dev": 128, "Fill-dev": 384}

FAMILY = Family(
    name="FLUX.1",
    models=("FluxTransformer2DModel",),
    markers=(
        ("double_blocks.0.img_mod.lin.weight", "vector_in.in_layer.weight"),
        ("single_transformer_blocks.0.proj_mlp.weight", "time_text_embed.text_embedder.linear_1.weight"),
    ),
    rules=(
        *SHARED_RULES,
        *rules(
            {
                f"{old}_in.{side}_layer": f"time_text_embed.{new}_embedder.linear_{number}"
                for old, new in (("time", "timestep"), ("guidance", "guidance"), ("vector", "text"))
                for side, number in (("in", 1), ("out", 2))
            }
        ),
        *rules(
            {
                "img_mod.lin": "norm1.linear",
                "txt_mod.lin": "norm1_context.linear",
                "img_mlp.0": "ff.net.0.proj",
                "img_mlp.2": "ff.net.2",
                "txt_mlp.0": "ff_context.net.0.proj",
                "txt_mlp.2": "ff_context.net.2",
            },
            *DOUBLE,
        ),
        *rules(
            {
                "modulation.lin": "norm.linear",
                "linear1": ("attn.to_q", "attn.to_k", "attn.to_v", "proj_mlp"),
                "linear2": "proj_out",
            },
            *SINGLE,
        ),
    ),
    bases={
        **{
            f"black-forest-labs/FLUX.1-{name}": {_GUIDANCE: (), "x_embedder.weight": (3072, channels)}
            for name, channels in _CHANNELS.items()
        },
        "black-forest-labs/FLUX.1-schnell": {_GUIDANCE: None, "x_embedder.weight": (3072, 64)},
    },
    sensitive=("time_text_embed", "x_embedder", "context_embedder", "norm*.linear", "^proj_out"),
    architecture="flux",
    reshaped=("x_embedder.weight",),
)
