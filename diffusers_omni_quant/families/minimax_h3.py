"""MiniMax-H3, whole or pruned. Single files hold all of q, then k, then v, unlike MiniMax's own shards."""

from .family import Family, Shapes, rules

TIME_TABLE_ROWS = "_diffusers_omni_quant_time_table_rows"
"""The entry of a pruned model's config. diffusers saves one that starts with an underscore, and does not warn of it.
It names this package, which a saved folder needs even once the model is dequantized."""

_BLOCK = {
    "attn.qkv_proj": ("attn.to_q", "attn.to_k", "attn.to_v"),
    "attn.out_proj": "attn.to_out.0",
    **{f"attn.{part}_norm": f"attn.norm_{part}" for part in "qk"},
    "mlp.fc2": "ff.net.2",
    **{name: name for name in ("norm1", "norm2", "adaln_proj.linear")},
}
_STACKS = (("blocks.#.", "transformer_blocks.#."), ("token_refiner.blocks.#.", "token_refiner.refiner_blocks.#."))


def _pruning(shapes: Shapes) -> dict[str, int]:
    shape = shapes.get("adaln_t_table") or shapes.get("time_embedder.table", ())
    return {TIME_TABLE_ROWS: shape[0], "time_embed_dim": shape[1]} if len(shape) == 2 and min(shape) > 1 else {}


FAMILY = Family(
    name="MiniMax-H3",
    models=("MiniMaxH3Transformer3DModel",),
    markers=(
        ("video_patch_proj.weight", "audio_patch_proj.weight"),
        ("audio_proj_in.weight", "transformer_blocks.0.adaln_proj.linear.weight"),
    ),
    rules=(
        *rules(
            {
                "video_patch_proj": "proj_in",
                "audio_patch_proj": "audio_proj_in",
                "condition_proj": "context_embedder",
                "time_embedder.proj_in": "time_embedder.linear_1",
                "time_embedder.proj_out": "time_embedder.linear_2",
                "adaln_t_table": "time_embedder.table",
                "final_layer.norm": "norm_out.norm",
                "final_layer.adaln_proj.linear": "norm_out.linear",
                "final_layer.video_out": "proj_out",
                "final_layer.audio_out": "audio_proj_out",
            }
        ),
        *(rule for stack in _STACKS for rule in rules(_BLOCK, *stack)),
        *(rule for stack in _STACKS for rule in rules({"mlp.fc1": "ff.net.0.proj"}, *stack, "swapped_halves")),
    ),
    bases={"MiniMaxAI/MiniMax-H3": {}},
    settings=_pruning,
    architecture="wan",
    exported_buffers=("rope.inv_freq",),
)
