"""The names that llama.cpp gives Gemma 3 and 4, which have a norm on both sides of each sublayer."""

from ._llama import LAYER, MLP, QUERY_AND_KEY, QUERY_NORM, SHARED_RULES
from .family import Layout, Rule, rules

MARKERS = (MLP, QUERY_NORM, "layers.0.pre_feedforward_layernorm.weight")
LINEAR_RULES = (*(rule for rule in SHARED_RULES if "norm" not in rule.sources[0]), *rules(QUERY_AND_KEY, *LAYER))
_NORMS = {
    "attn_norm": "input_layernorm",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}


def norm_rules(layout: Layout) -> tuple[Rule, ...]:
    return *rules({"output_norm": "norm"}, layout=layout), *rules(_NORMS, *LAYER, layout)
