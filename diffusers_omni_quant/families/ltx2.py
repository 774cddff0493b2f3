"""LTX-2 and its later releases. diffusers' converter knows all names but those of 2.3's prompt modulation."""

from .family import Family, rules

FAMILY = Family(
    name="LTX-2",
    models=("LTX2VideoTransformer3DModel",),
    rules=rules(
        {
            f"{stream}prompt_adaln_single.{layer}": f"{stream}prompt_adaln.{layer}"
            for stream in ("", "audio_")
            for layer in ("emb.timestep_embedder.linear_1", "emb.timestep_embedder.linear_2", "linear")
        }
    ),
)
