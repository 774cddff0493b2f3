"""Qwen2.5-VL, the text encoder of Qwen-Image. Its vision tower comes in a second file, the mmproj."""

from ._llama import LAYER, MLP, QUERY_AND_KEY, SHARED_RULES, SURPLUS
from .family import Family, rules

FAMILY = Family(
    name="Qwen2.5-VL",
    models=("qwen2_5_vl", "qwen2_5_vl_text"),
    markers=(("blk.0.ffn_gate.weight", "blk.0.attn_q.bias"), (MLP, "layers.0.self_attn.q_proj.bias")),
    rules=(
        *SHARED_RULES,
        *rules(QUERY_AND_KEY, *LAYER),
        *rules({"v.post_ln": "ln_q", "mm.0": "mlp.0", "mm.2": "mlp.2"}, model_prefix="visual.merger."),
        *rules({("v.patch_embd.weight", "v.patch_embd.weight.1"): "visual.patch_embed.proj.weight"}, layout="frames"),
        *rules(
            {
                ("attn_q", "attn_k", "attn_v"): "attn.qkv",
                "attn_qkv": "attn.qkv",
                "attn_out": "attn.proj",
                "ln1": "norm1",
                "ln2": "norm2",
                "ffn_gate": "mlp.gate_proj",
                "ffn_up": "mlp.up_proj",
                "ffn_down": "mlp.down_proj",
            },
            "v.blk.#.",
            "visual.blocks.#.",
        ),
    ),
    header_architectures=("qwen2vl",),
    surplus=SURPLUS,
    exchanged=(("mlp.up_proj", "mlp.down_proj"),),
    vision=("visual",),
    has_mmproj=True,
)
