"""Qwen-Image 2.1. Its files have the diffusers names, but ComfyUI joins the two inputs of each MLP."""

from .family import Family, rules

FAMILY = Family(
    name="Qwen-Image 2.1",
    models=("QwenImage21Transformer2DModel",),
    markers=(("modulation.1.weight", "txt_in.text_norm.weight"),),
    rules=rules({"gate_up": ("gate_layer", "proj")}, "transformer_blocks.#.img_mlp.", "transformer_blocks.#.img_mlp."),
    bases={"Qwen/Qwen-Image-2.1": {}},
    architecture="qwen_image",
)
