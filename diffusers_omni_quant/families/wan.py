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


def _base(width: int, channels: int, *parts: str) -> dict[str, tuple[int, ...] | None]:
    optional = {
        "vace": "vace_patch_embedding.bias",
        "image": "condition_embedder.image_embedder.norm1.weight",
        "last frame": "condition_embedder.image_embedder.pos_embed",
    }
    sizes = {"patch_embedding.bias": (width,), "patch_embedding.weight": (width, channels)}
    return {name: () if part in parts else None for part, name in optional.items()} | sizes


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
    bases={
        "Wan-AI/Wan2.1-T2V-1.3B-Diffusers": _base(1536, 16),
        "Wan-AI/Wan2.1-T2V-14B-Diffusers": _base(5120, 16),
        "Wan-AI/Wan2.1-I2V-14B-480P-Diffusers": _base(5120, 36, "image"),
        "Wan-AI/Wan2.1-I2V-14B-720P-Diffusers": _base(5120, 36, "image"),
        "Wan-AI/Wan2.1-FLF2V-14B-720P-diffusers": _base(5120, 36, "image", "last frame"),
        "Wan-AI/Wan2.1-VACE-1.3B-diffusers": _base(1536, 16, "vace"),
        "Wan-AI/Wan2.1-VACE-14B-diffusers": _base(5120, 16, "vace"),
        "Wan-AI/Wan2.2-TI2V-5B-Diffusers": _base(3072, 48),
        "Wan-AI/Wan2.2-T2V-A14B-Diffusers": _base(5120, 16),
        "Wan-AI/Wan2.2-I2V-A14B-Diffusers": _base(5120, 36),
    },
    sensitive=("condition_embedder", "proj_in", "proj_out"),
    architecture="wan",
    reshaped=("*patch_embedding.weight",),
    widths=("patch_embedding.bias", {1536: "Wan 1.3B", 3072: "Wan 2.2 TI2V 5B", 5120: "Wan 14B"}),
)
