"""Ideogram 4, whose two transformers have the same tensors."""

from .family import Family, rules

FAMILY = Family(
    name="Ideogram 4",
    models=("Ideogram4Transformer2DModel",),
    markers=(("embed_image_indicator.weight", "llm_cond_proj.weight"),),
    rules=rules({"qkv": ("to_q", "to_k", "to_v"), "o": "to_out.0"}, "layers.#.attention.", "layers.#.attention."),
    bases={"ideogram-ai/ideogram-4-fp8": {}},
    architecture="lumina2",
)
