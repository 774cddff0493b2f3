"""LTX-2 and its later releases. diffusers' converter knows all names but those of 2.3's prompt modulation."""

from .family import Family, rules

_PROMPT_MODULATION = "prompt_adaln.linear.weight"

FAMILY = Family(
    name="LTX-2",
    models=("LTX2VideoTransformer3DModel",),
    markers=(("audio_patchify_proj.weight",), ("audio_proj_in.weight", "audio_scale_shift_table")),
    bases={
        "Lightricks/LTX-2": {_PROMPT_MODULATION: None},
        "diffusers/LTX-2.3-Diffusers": {_PROMPT_MODULATION: ()},
        "diffusers/LTX-2.3-Distilled-Diffusers": {_PROMPT_MODULATION: ()},
        "Lightricks/LTX-2.5-Diffusers": {_PROMPT_MODULATION: ()},
    },
    rules=rules(
        {
            f"{stream}prompt_adaln_single.{layer}": f"{stream}prompt_adaln.{layer}"
            for stream in ("", "audio_")
            for layer in ("emb.timestep_embedder.linear_1", "emb.timestep_embedder.linear_2", "linear")
        }
    ),
)
