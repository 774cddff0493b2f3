"""Qwen-Image, with Edit, Edit Plus, 2511 and Layered. Its original names are the diffusers names."""

from .family import Family

FAMILY = Family(
    name="Qwen-Image",
    models=("QwenImageTransformer2DModel",),
    markers=(("transformer_blocks.0.img_mod.1.weight", "txt_norm.weight"),),
    sensitive=("time_text_embed", "img_in", "txt_in", "img_mod", "txt_mod", "norm_out", "proj_out"),
    overflows_float16=True,
    architecture="qwen_image",
    flags={"__index_timestep_zero__": "zero_cond_t"},
)
