"""T5 and UMT5, the text encoders of FLUX.1 and Wan."""

from .family import Family, rules

FAMILY = Family(
    name="T5",
    models=("t5", "umt5"),
    markers=(("enc.blk.0.attn_rel_b.weight",), ("encoder.block.0.layer.0.SelfAttention.q.weight",)),
    rules=(
        *rules({"token_embd": "shared", "enc.output_norm": "encoder.final_layer_norm"}),
        *rules(
            {
                **{f"attn_{name}": f"0.SelfAttention.{name}" for name in "qkvo"},
                "attn_rel_b": "0.SelfAttention.relative_attention_bias",
                "attn_norm": "0.layer_norm",
                "ffn_norm": "1.layer_norm",
                "ffn_gate": "1.DenseReluDense.wi_0",
                "ffn_up": "1.DenseReluDense.wi_1",
                "ffn_down": "1.DenseReluDense.wo",
            },
            "enc.blk.#.",
            "encoder.block.#.layer.",
        ),
    ),
    header_architectures=("t5encoder", "t5"),
    surplus=("^dec", "^decoder", "^output", "lm_head", "spiece_model"),
)
