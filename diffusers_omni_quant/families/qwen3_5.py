"""Qwen3.5, the prompt upsampler of FLUX 3, in transformers' names."""

from .family import Family

FAMILY = Family(
    name="Qwen3.5",
    models=("qwen3_5", "qwen3_5_text"),
    markers=(("layers.0.linear_attn.in_proj_qkv.weight", "layers.0.linear_attn.A_log"),),
    vision=("visual",),
)
