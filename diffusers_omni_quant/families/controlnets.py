"""ControlNets whose files have the diffusers names."""

from typing import Any

from .family import Family, Shapes

_Z_IMAGE_INPUT = "control_all_x_embedder.2-1.weight"


def _lite(shapes: Shapes) -> dict[str, Any]:
    """Z-Image's 2.1 Lite has no repository with a config. It has three blocks, and the input of 2.1."""
    blocks = sum(name.startswith("control_layers.") and name.endswith(".after_proj.weight") for name in shapes)
    if blocks != 3 or shapes.get(_Z_IMAGE_INPUT, ())[1:] != (132,):
        return {}
    refiner = {"add_control_noise_refiner": "control_noise_refiner"}
    return {"control_layers_places": [0, 10, 20], "control_in_dim": 33} | refiner


FAMILIES = (
    Family(
        name="Qwen-Image ControlNet",
        models=("QwenImageControlNetModel",),
        markers=(("transformer_blocks.0.img_mod.1.weight", "txt_norm.weight", "controlnet_x_embedder.weight"),),
    ),
    Family(
        name="Z-Image ControlNet",
        models=("ZImageControlNetModel",),
        markers=((_Z_IMAGE_INPUT,),),
        settings=_lite,
    ),
)
