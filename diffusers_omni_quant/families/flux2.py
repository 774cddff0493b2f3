"""FLUX.2-dev and FLUX.2-klein."""

from ._flux import DOUBLE, SHARED_RULES, SINGLE
from .family import Family, rules

_WIDTHS = {"dev": 6144, "klein-9B": 4096, "klein-base-9B": 4096, "klein-9b-kv": 4096}
_WIDTHS |= {"klein-4B": 3072, "klein-base-4B": 3072}

FAMILY = Family(
    name="FLUX.2",
    models=("Flux2Transformer2DModel",),
    markers=(("single_stream_modulation.lin.weight",), ("single_stream_modulation.linear.weight",)),
    rules=(
        *SHARED_RULES,
        *rules(
            {
                "time_in.in_layer": "time_guidance_embed.timestep_embedder.linear_1",
                "time_in.out_layer": "time_guidance_embed.timestep_embedder.linear_2",
                "guidance_in.in_layer": "time_guidance_embed.guidance_embedder.linear_1",
                "guidance_in.out_layer": "time_guidance_embed.guidance_embedder.linear_2",
                "double_stream_modulation_img.lin": "double_stream_modulation_img.linear",
                "double_stream_modulation_txt.lin": "double_stream_modulation_txt.linear",
                "single_stream_modulation.lin": "single_stream_modulation.linear",
            }
        ),
        *rules(
            {
                "img_mlp.0": "ff.linear_in",
                "img_mlp.2": "ff.linear_out",
                "txt_mlp.0": "ff_context.linear_in",
                "txt_mlp.2": "ff_context.linear_out",
            },
            *DOUBLE,
        ),
        *rules({"linear1": "attn.to_qkv_mlp_proj", "linear2": "attn.to_out"}, *SINGLE),
    ),
    bases={f"black-forest-labs/FLUX.2-{name}": {"x_embedder.weight": (width,)} for name, width in _WIDTHS.items()},
    sensitive=("time_guidance_embed", "*_modulation*", "x_embedder", "context_embedder", "norm_out", "proj_out"),
    architecture="flux",
    widths=("x_embedder.weight", {6144: "FLUX.2-dev", 4096: "FLUX.2-klein 9B", 3072: "FLUX.2-klein 4B"}),
)
