"""The names that FLUX.1 and FLUX.2 share."""

from .family import rules

DOUBLE = ("double_blocks.#.", "transformer_blocks.#.")
SINGLE = ("single_blocks.#.", "single_transformer_blocks.#.")

SHARED_RULES = (
    *rules({"img_in": "x_embedder", "txt_in": "context_embedder", "final_layer.linear": "proj_out"}),
    *rules({"final_layer.adaLN_modulation.1": "norm_out.linear"}, layout="swapped_halves"),
    *rules(
        {
            "img_attn.qkv": ("attn.to_q", "attn.to_k", "attn.to_v"),
            "txt_attn.qkv": ("attn.add_q_proj", "attn.add_k_proj", "attn.add_v_proj"),
            "img_attn.proj": "attn.to_out.0",
            "txt_attn.proj": "attn.to_add_out",
        },
        *DOUBLE,
    ),
    *(
        rule
        for long, short in (("query", "q"), ("key", "k"))
        for rule in (
            *rules({f"img_attn.norm.{long}_norm.scale": f"attn.norm_{short}.weight"}, *DOUBLE),
            *rules({f"txt_attn.norm.{long}_norm.scale": f"attn.norm_added_{short}.weight"}, *DOUBLE),
            *rules({f"norm.{long}_norm.scale": f"attn.norm_{short}.weight"}, *SINGLE),
        )
    ),
)
