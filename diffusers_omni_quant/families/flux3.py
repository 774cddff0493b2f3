"""FLUX 3's image models."""

from .family import Family, rules

_BLOCK = {
    **{f"{part}_proj": f"attn.to_{part}" for part in "qkv"},
    "attn_out": "attn.to_out.0",
    "norm.query_norm.scale": "attn.norm_q.weight",
    "norm.key_norm.scale": "attn.norm_k.weight",
    "mlp_in": "ff.linear_in",
    "mlp_out": "ff.linear_out",
}
_IMAGES = ("image", "image_cond")
_STACKS = {
    **{f"content_mode_blocks.{stream}": f"mode_blocks.{stream}" for stream in _IMAGES},
    "txt_mode_blocks": "txt_mode_blocks",
    "single_blocks": "single_transformer_blocks",
}
_FLOW_MAP = "target_timestep_embedder.linear_1.weight"

FAMILY = Family(
    name="FLUX 3",
    models=("Flux3Transformer2DModel",),
    markers=(("early_stream_modulations.image.lin.weight",), ("early_stream_modulations.image.linear.weight",)),
    rules=(
        *rules(
            {
                **{f"emb_in.{stream}": f"x_embedders.{stream}" for stream in _IMAGES},
                "txt_in": "context_embedder",
                "time_in.in_layer": "timestep_embedder.linear_1",
                "time_in.out_layer": "timestep_embedder.linear_2",
                "ref_time_in.in_layer": "target_timestep_embedder.linear_1",
                "ref_time_in.out_layer": "target_timestep_embedder.linear_2",
                "final_layer.image.linear": "proj_out",
                **{
                    f"{stage}_stream_modulations.{stream}.lin": f"{stage}_stream_modulations.{stream}.linear"
                    for stage in ("early", "single")
                    for stream in (*_IMAGES, "txt")
                },
            }
        ),
        *rules({"final_layer.image.adaLN_modulation.1": "norm_out.linear"}, layout="swapped_halves"),
        *(rule for old, new in _STACKS.items() for rule in rules(_BLOCK, f"{old}.#.", f"{new}.#.")),
    ),
    bases={
        "black-forest-labs/flux-3-image-klein": {_FLOW_MAP: ()},
        "black-forest-labs/flux-3-image-klein-base": {_FLOW_MAP: None},
    },
    architecture="flux",
    surplus=("^repa_projectors",),  # They serve only training.
)
