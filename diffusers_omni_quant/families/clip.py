"""CLIP's text towers."""

from .family import Family

FAMILY = Family(
    name="CLIP",
    models=("clip_text_model",),
    markers=(("text_model.embeddings.token_embedding.weight",), ("embeddings.token_embedding.weight",)),
    surplus=("^logit_scale", "^text_projection", "^vision_model", "^visual_projection"),
)
