"""Gemma 4's dense models. The unified one is the text encoder of LTX-2.5."""

from ._gemma import LINEAR_RULES, MARKERS, norm_rules
from ._llama import LAYER, SURPLUS
from .family import Family, rules

_VISION = ("patch_ln1", "patch_dense", "patch_ln2", "pos_embedding", "pos_norm")

FAMILY = Family(
    name="Gemma 4",
    models=("gemma4", "gemma4_text", "gemma4_unified", "gemma4_unified_text"),
    markers=((*MARKERS, "layers.0.layer_scalar"),),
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
        # Lightricks' names.
        *rules({name: name for name in _VISION}, "vision_model.", "embed_vision."),
        *rules(
            {
                "multi_modal_projector.embedding_projection": "embed_vision.multimodal_embedder.embedding_projection",
                "audio_projector.embedding_projection": "embed_audio.embedding_projection",
            }
        ),
    ),
    header_architectures=("gemma4",),
    surplus=(*SURPLUS, "^text_embedding_projection"),
    vision=("vision_tower", "embed_vision", "audio_tower", "embed_audio"),
)
