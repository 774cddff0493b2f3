"""ControlNets whose files have the diffusers names."""

from .family import Family

FAMILIES = (
    Family(
        name="Qwen-Image ControlNet",
        models=("QwenImageControlNetModel",),
        markers=(("transformer_blocks.0.img_mod.1.weight", "txt_norm.weight", "controlnet_x_embedder.weight"),),
    ),
    Family(
        name="Z-Image ControlNet",
        models=("ZImageControlNetModel",),
        markers=(("control_all_x_embedder.2-1.weight",),),
    ),
)
