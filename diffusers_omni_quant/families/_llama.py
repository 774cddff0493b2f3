"""The names that llama.cpp gives every decoder, apart from q and k, whose row order differs between models."""

from .family import rules

LAYER = ("blk.#.", "layers.#.")
QUERY_AND_KEY = {"attn_q": "self_attn.q_proj", "attn_k": "self_attn.k_proj"}

SHARED_RULES = (
    *rules({"token_embd": "embed_tokens", "output_norm": "norm", "output": "lm_head"}),
    *rules(
        {
            "attn_v": "self_attn.v_proj",
            "attn_output": "self_attn.o_proj",
            "attn_norm": "input_layernorm",
            "ffn_norm": "post_attention_layernorm",
            "ffn_gate": "mlp.gate_proj",
            "ffn_up": "mlp.up_proj",
            "ffn_down": "mlp.down_proj",
        },
        *LAYER,
    ),
)

# A model class without a head has no use for the file's.
SURPLUS = ("lm_head", "rope_freqs")

# Markers in transformers' names.
MLP, QUERY_NORM = "layers.0.mlp.gate_proj.weight", "layers.0.self_attn.q_norm.weight"
