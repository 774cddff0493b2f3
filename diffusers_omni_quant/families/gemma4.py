"""Gemma 4's dense models."""

from ._gemma import LINEAR_RULES, norm_rules
from ._llama import LAYER, SURPLUS
from .family import Family, rules

FAMILY = Family(
    name="Gemma 4",
    models=("gemma4", "gemma4_text"),
    rules=(
        *LINEAR_RULES,
        *norm_rules("rows"),
        *rules(
            {
                "per_layer_token_embd": "embed_tokens_per_layer",
                "per_layer_model_proj": "per_layer_model_projection",
                "per_layer_proj_norm": "per_layer_projection_norm",
            }
        ),
        *rules(
            {
                "layer_output_scale.weight": "layer_scalar",
                "inp_gate": "per_layer_input_gate",
                "proj": "per_layer_projection",
                "post_norm": "post_per_layer_input_norm",
            },
            *LAYER,
        ),
    ),
    header_architectures=("gemma4",),
    surplus=SURPLUS,
    vision=("vision_tower", "embed_vision", "audio_tower", "embed_audio"),
)
