"""Krea 2."""

from .family import Family, rules

_BLOCK = {
    **{f"attn.w{part}": f"attn.to_{part}" for part in "qkv"},
    "attn.wo": "attn.to_out.0",
    "attn.gate": "attn.to_gate",
    **{f"attn.qknorm.{part}norm.scale": f"attn.norm_{part}.weight" for part in "qk"},
    **{f"mlp.{part}": f"ff.{part}" for part in ("gate", "up", "down")},
    "prenorm.scale": "norm1.weight",
    "postnorm.scale": "norm2.weight",
}
_STACKS = {
    "blocks": "transformer_blocks",
    **{f"txtfusion.{stack}": f"text_fusion.{stack}" for stack in ("layerwise_blocks", "refiner_blocks")},
}

FAMILY = Family(
    name="Krea 2",
    models=("Krea2Transformer2DModel",),
    markers=(("txtfusion.projector.weight",), ("text_fusion.projector.weight",)),
    rules=(
        *rules(
            {
                "first": "img_in",
                "tmlp.0": "time_embed.linear_1",
                "tmlp.2": "time_embed.linear_2",
                "tproj.1": "time_mod_proj",
                "txtmlp.0.scale": "txt_in.norm.weight",
                "txtmlp.1": "txt_in.linear_1",
                "txtmlp.3": "txt_in.linear_2",
                "txtfusion.projector": "text_fusion.projector",
                "last.linear": "final_layer.linear",
                "last.norm.scale": "final_layer.norm.weight",
                "last.modulation.lin": "final_layer.scale_shift_table",
            }
        ),
        *rules({"blocks.#.mod.lin": "transformer_blocks.#.scale_shift_table"}, layout="flat"),
        *(rule for old, new in _STACKS.items() for rule in rules(_BLOCK, f"{old}.#.", f"{new}.#.")),
    ),
    bases={"krea/Krea-2-Turbo": {}, "krea/Krea-2-Raw": {}},
    architecture="qwen_image",
    surplus=("^last.up", "^last.down"),  # Some repackaged files have these two matrices, which the model never reads.
    reshaped=("scale_shift_table",),
)
