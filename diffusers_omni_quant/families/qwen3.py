"""Qwen3, the text encoder of FLUX.2-klein and Z-Image."""

from ._llama import LAYER, MLP, QUERY_AND_KEY, QUERY_NORM, SHARED_RULES, SURPLUS
from .family import Family, rules

FAMILY = Family(
    name="Qwen3",
    models=("qwen3",),
    markers=(("blk.0.ffn_gate.weight", "blk.0.attn_q_norm.weight"), (MLP, QUERY_NORM)),
    rules=(
        *SHARED_RULES,
        *rules({**QUERY_AND_KEY, "attn_q_norm": "self_attn.q_norm", "attn_k_norm": "self_attn.k_norm"}, *LAYER),
    ),
    header_architectures=("qwen3",),
    surplus=SURPLUS,
    widths=("norm.weight", {2560: "Qwen3-4B", 4096: "Qwen3-8B"}),
    last_state_read={"Flux2Klein": 27, "ZImage": -2},
)
