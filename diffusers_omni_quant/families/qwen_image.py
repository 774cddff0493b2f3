"""Qwen-Image, with Edit, Edit Plus, 2511 and Layered. Its original names are the diffusers names."""

from .family import Family

_ZERO_TIME, _LAYERS = "__index_timestep_zero__", "time_text_embed.addition_t_embedding.weight"

FAMILY = Family(
    name="Qwen-Image",
    models=("QwenImageTransformer2DModel",),
    markers=(("transformer_blocks.0.img_mod.1.weight", "txt_norm.weight"),),
    bases={
        **{f"Qwen/Qwen-Image{end}": {_ZERO_TIME: None, _LAYERS: None} for end in ("", "-2512", "-Edit", "-Edit-2509")},
        "Qwen/Qwen-Image-Edit-2511": {_LAYERS: None},  # Not all its files have the marker.
        "Qwen/Qwen-Image-Layered": {_LAYERS: ()},
    },
    sensitive=("time_text_embed", "img_in", "txt_in", "img_mod", "txt_mod", "norm_out", "proj_out"),
    overflows_float16=True,
    architecture="qwen_image",
    flags={_ZERO_TIME: "zero_cond_t"},
)
