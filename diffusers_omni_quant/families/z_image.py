"""Z-Image and Z-Image-Turbo."""

from .family import Family, rules

_ATTENTION = {
    "qkv": ("to_q", "to_k", "to_v"),
    "out": ("to_out.0",),
    "q_norm": ("norm_q",),
    "k_norm": ("norm_k",),
}

FAMILY = Family(
    name="Z-Image",
    models=("ZImageTransformer2DModel",),
    markers=(("cap_embedder.1.weight", "x_pad_token"),),
    rules=(
        *rules(
            {
                "x_embedder": "all_x_embedder.2-1",
                "final_layer.linear": "all_final_layer.2-1.linear",
                "final_layer.adaLN_modulation.1": "all_final_layer.2-1.adaLN_modulation.1",
            }
        ),
        *(
            rule
            for stack in ("layers", "noise_refiner", "context_refiner")
            for rule in rules(_ATTENTION, f"{stack}.#.attention.", f"{stack}.#.attention.")
        ),
    ),
    bases={"Tongyi-MAI/Z-Image-Turbo": {}, "Tongyi-MAI/Z-Image": {}},
    sensitive=("*_embedder", "adaLN_modulation", "all_final_layer"),
    overflows_float16=True,
    architecture="lumina2",
    surplus=("norm_final",),
)
