"""Gemma 3, the text encoder of LTX-2."""

from ._gemma import LINEAR_RULES, MARKERS, norm_rules
from ._llama import SURPLUS
from .family import Family

FAMILY = Family(
    name="Gemma 3",
    models=("gemma3", "gemma3_text"),
    markers=(("blk.0.ffn_gate.weight", "blk.0.attn_q_norm.weight", "blk.0.post_ffw_norm.weight"), MARKERS),
    rules=(*LINEAR_RULES, *norm_rules("plus_one")),
    header_architectures=("gemma3",),
    surplus=(*SURPLUS, "spiece_model", "^text_embedding_projection"),
    vision=("vision_tower", "multi_modal_projector"),
    may_lack_unused_tokens=True,
)
