"""Mistral Small 3, the text encoder of FLUX.2-dev."""

from ._llama import LAYER, MLP, QUERY_AND_KEY, SHARED_RULES, SURPLUS
from .family import Family, rules

FAMILY = Family(
    name="Mistral",
    models=("mistral3", "mistral"),
    markers=(("blk.0.ffn_gate.weight",), (MLP, "tekken_model"), (MLP, "vision_tower.ln_pre.weight")),
    rules=(*SHARED_RULES, *rules(QUERY_AND_KEY, *LAYER, layout="interleaved_heads")),
    header_architectures=("llama", "mistral3"),
    surplus=(*SURPLUS, "tekken_model"),
    vision=("vision_tower", "multi_modal_projector"),
    may_lack_last_layers=True,
    last_state_read={"": 30},
)
