"""Qwen3-VL. Its language model has Qwen3's tensors, and its vision tower comes in a second file, the mmproj."""

from . import qwen3
from ._llama import MLP, QUERY_NORM, SURPLUS
from .family import Family, rules

FAMILY = Family(
    name="Qwen3-VL",
    models=("qwen3_vl", "qwen3_vl_text"),
    markers=((MLP, QUERY_NORM, "visual.pos_embed.weight"),),
    rules=(
        *qwen3.FAMILY.rules,
        *rules({"v.position_embd": "visual.pos_embed", "v.patch_embd.bias": "visual.patch_embed.proj.bias"}),
        *rules({("v.patch_embd.weight", "v.patch_embd.weight.1"): "visual.patch_embed.proj.weight"}, layout="frames"),
        *rules({"v.post_ln": "norm", "mm.0": "linear_fc1", "mm.2": "linear_fc2"}, model_prefix="visual.merger."),
        *rules(
            {"norm": "norm", "fc1": "linear_fc1", "fc2": "linear_fc2"},
            "v.deepstack.#.",
            "visual.deepstack_merger_list.#.",
        ),
        *rules(
            {
                "attn_qkv": "attn.qkv",
                "attn_out": "attn.proj",
                "ln1": "norm1",
                "ln2": "norm2",
                "ffn_up": "mlp.linear_fc1",
                "ffn_down": "mlp.linear_fc2",
            },
            "v.blk.#.",
            "visual.blocks.#.",
        ),
    ),
    renumbered=("visual.deepstack_merger_list",),
    header_architectures=("qwen3vl",),
    surplus=SURPLUS,
    vision=("visual",),
    has_mmproj=True,
    may_lack_last_layers=True,  # MiniMax-H3's files end with the last layer that it reads.
    last_state_read={"MiniMaxH3": 50},
)
