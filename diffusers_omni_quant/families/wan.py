"""Wan 2.1 and 2.2: text-to-video, image-to-video and VACE."""

from .family import Family, rules

_BLOCK = {
    **{
        f"{old_attention}.{old}": f"{new_attention}.{new}"
        for old_attention, new_attention in (("self_attn", "attn1"), ("cross_attn", "attn2"))
        for old, new in {
            "q": "to_q",
            "k": "to_k",
            "v": "to_v",
            "o": "to_out.0",
            "norm_q": "norm_q",
            "norm_k": "norm_k",
            "k_img": "add_k_proj",
            "v_img": "add_v_proj",
            "norm_k_img": "norm_added_k",
        }.items()
    },
    "ffn.0": "ffn.net.0.proj",
    "ffn.2": "ffn.net.2",
    "norm3": "norm2",
    "modulation": "scale_shift_table",
    "before_proj": "proj_in",
    "after_proj": "proj_out",
}

FAMILY = Family(
    name="Wan",
    models=("WanTransformer3DModel", "WanVACETransformer3DModel"),
    markers=(("head.modulation",), ("condition_embedder.time_proj.weight", "patch_embedding.weight")),
    rules=(
        *rules(
            {
                "time_embedding.0": "time_embedder.linear_1",
                "time_embedding.2": "time_embedder.linear_2",
                "text_embedding.0": "text_embedder.linear_1",
                "text_embedding.2": "text_embedder.linear_2",
                "time_projection.1": "time_proj",
                "img_emb.proj.0": "image_embedder.norm1",
                "img_emb.proj.1": "image_embedder.ff.net.0.proj",
                "img_emb.proj.3": "image_embedder.ff.net.2",
                "img_emb.proj.4": "image_embedder.norm2",
                "img_emb.emb_pos": "image_embedder.pos_embed",
            },
            model_prefix="condition_embedder.",
        ),
        *rules({"head.modulation": "scale_shift_table", "head.head": "proj_out"}),
        *rules(_BLOCK, "blocks.#.", "blocks.#."),
        *rules(_BLOCK, "vace_blocks.#.", "vace_blocks.#."),
    ),
    sensitive=("condition_embedder", "proj_in", "proj_out"),
    architecture="wan",
    surplus=("norm_added_q",),
    reshaped=("*patch_embedding.weight",),
    widths=("patch_embedding.bias", {1536: "Wan 1.3B", 3072: "Wan 2.2 TI2V 5B", 5120: "Wan 14B"}),
)
