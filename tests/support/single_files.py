"""A small model of each denoiser class that diffusers reads from a single file, and the names in such a file.

Names are substitutions, applied in order. Tensors that end up with one name are joined. Their order does not matter,
since the values are random and diffusers says what they mean.
"""

from typing import NamedTuple

from tests.support.published import _FLUX, _WAN, _Z_IMAGE
from tests.support.recorded import ANIMA

COMFY = "model.diffusion_model."


class Case(NamedTuple):
    sizes: dict
    names: dict = {}  # noqa: RUF012 (never changed)
    prefix: str = COMFY
    extra: tuple = ()
    """Tensors that the file has and the model does not."""
    constants: dict = {}  # noqa: RUF012
    """Sizes of the released model that are written into diffusers' converter, and the small model's."""


def _joining(substitutions):
    return dict(substitutions) | {"@.": ""}


HEADS = {"num_attention_heads": 2, "attention_head_dim": 32}
ONE = HEADS | {"num_layers": 1}
FLUX = ONE | {"num_single_layers": 1, "joint_attention_dim": 64}
WAN = ONE | {"text_dim": 64, "ffn_dim": 64}
Z_IMAGE = {"dim": 64, "n_heads": 2, "n_kv_heads": 2, "n_refiner_layers": 1}
UNET = {"block_out_channels": (32, 64), "layers_per_block": 1, "cross_attention_dim": 64}
UNET |= {"down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"), "use_linear_projection": True}
ANIMATE = WAN | {"image_dim": 32, "added_kv_proj_dim": 64, "inject_face_latents_blocks": 1}
ANIMATE |= {"motion_encoder_channel_sizes": {str(2**power): 4 for power in range(2, 10)}}
ANIMATE |= {"motion_style_dim": 8, "motion_dim": 4, "motion_encoder_dim": 16, "face_encoder_hidden_dim": 16}
LTX2 = ONE | {"cross_attention_dim": 64, "audio_cross_attention_dim": 64, "caption_channels": 64}
LTX2 |= {"audio_num_attention_heads": 2, "audio_attention_head_dim": 32}

_OUTPUT = {r"^norm_out\.linear\.": "final_layer.adaLN_modulation.1.", "^proj_out": "final_layer.linear"}
_TIME = {r"^\w+\.(emb\.)?timestep_embedder\.linear_1": "t_embedder.mlp.0"}
_TIME |= {r"^\w+\.(emb\.)?timestep_embedder\.linear_2": "t_embedder.mlp.2"}
_FC = {r"net\.0\.proj": "fc1", r"net\.2": "fc2"}
_LDM = {
    r"^time_embedding\.linear_1": "time_embed.0",
    r"^time_embedding\.linear_2": "time_embed.2",
    r"^add_embedding\.linear_1": "label_emb.0.0",
    r"^add_embedding\.linear_2": "label_emb.0.2",
    "^conv_in": "input_blocks.0.0",
    "^conv_norm_out": "out.0",
    "^conv_out": "out.2",
    r"(resnets\.\d)\.norm1": r"\1.in_layers.0",
    r"(resnets\.\d)\.norm2": r"\1.out_layers.0",
    "conv1": "in_layers.2",
    "conv2": "out_layers.3",
    "time_emb_proj": "emb_layers.1",
    "conv_shortcut": "skip_connection",
    r"^down_blocks\.0\.downsamplers\.0\.conv": "input_blocks.2.0.op",
    r"^down_blocks\.(\d)\.(\w+)\.0": lambda m: f"input_blocks.{2 * int(m[1]) + 1}.{int(m[2] == 'attentions')}",
    r"^mid_block\.(\w+)\.(\d)": lambda m: f"middle_block.{2 * int(m[2]) + (m[1] == 'attentions')}",
    r"^up_blocks\.0\.upsamplers\.0": "output_blocks.1.2",
    r"^up_blocks\.(\d)\.(\w+)\.(\d)": lambda m: f"output_blocks.{2 * int(m[1]) + int(m[3])}.{int(m[2] != 'resnets')}",
}
_ANIMATEDIFF = {
    r"(motion_modules\.\d)": r"\1.temporal_transformer",
    r"(temporal_transformer.*)\.norm3": r"\1.ff_norm",
    r"(temporal_transformer.*)\.norm(\d)": lambda m: f"{m[1]}.norms.{int(m[2]) - 1}",
    r"(temporal_transformer.*)\.attn(\d)": lambda m: f"{m[1]}.attention_blocks.{int(m[2]) - 1}",
    "pos_embed": "attention_blocks.0.pos_encoder",
}
_MOTION = r"motion_encoder.enc.net_app.convs"
_LTX = {
    "^(audio_|)proj_in": r"\1patchify_proj",
    "^(audio_|)time_embed": r"\1adaln_single",
    r"norm_([qk])\.": r"\1_norm.",
}
LTX2_NAMES = _LTX | {
    r"(video|audio)_a2v_cross_attn_scale_shift_table": r"scale_shift_table_a2v_ca_\1",
    r"^av_cross_attn_(\w+_scale_shift)": r"av_ca_\1_adaln_single",
    r"^av_cross_attn_\w+_(.2._gate)": r"av_ca_\1_adaln_single",
    "prompt_adaln": "prompt_adaln_single",
}

CASES = {
    "AuraFlowTransformer2DModel": Case(
        HEADS | {"num_mmdit_layers": 1, "num_single_dit_layers": 1, "caption_projection_dim": 64},
        {
            r"^time_step_proj\.linear_1": "t_embedder.mlp.0",
            r"^time_step_proj\.linear_2": "t_embedder.mlp.2",
            "^context_embedder": "cond_seq_linear",
            "^proj_out": "final_linear",
            r"^norm_out\.linear": "modF.1",
            r"^pos_embed\.pos_embed": "positional_encoding",
            r"^pos_embed\.proj": "init_x_linear",
            r"^(single.*)\.ff": r"\1.mlp",
            r"^(single.*)\.norm1\.linear": r"\1.modCX.1",
            r"^(single.*)\.to_(.)(ut\.0)?": r"\1.w1\2",
            r"to_add_out": "w1o",
            r"add_(.)_proj": r"w1\1",
            r"to_(.)(ut\.0)?": r"w2\1",
            r"ff_context": "mlpC",
            r"\.ff": ".mlpX",
            r"norm1\.linear": "modX.1",
            r"norm1_context\.linear": "modC.1",
            r"linear_(\d)": r"c_fc\1",
            "out_projection": "c_proj",
            "^joint_transformer_blocks": "double_layers",
            "^single_transformer_blocks": "single_layers",
        },
        prefix="",
    ),
    "ChromaTransformer2DModel": Case(
        FLUX | {"approximator_hidden_dim": 64, "approximator_layers": 1},
        _joining(_FLUX) | {"linear_1": "in_layer", "linear_2": "out_layer", r"(norms\.\d)\.weight": r"\1.scale"},
        constants={3072: 64},
    ),
    "ChronoEditTransformer3DModel": Case(WAN | {"image_dim": 32, "added_kv_proj_dim": 64}, dict(_WAN)),
    "ControlNetModel": Case(
        UNET,
        _LDM
        | {
            r"^controlnet_down_blocks\.(\d)": r"zero_convs.\1.0",
            "^controlnet_mid_block": "middle_block_out.0",
            r"^controlnet_cond_embedding\.conv_in": "input_hint_block.0",
            r"^controlnet_cond_embedding\.conv_out": "input_hint_block.14",
            r"^controlnet_cond_embedding\.blocks\.(\d)": lambda m: f"input_hint_block.{2 * int(m[1]) + 2}",
        },
        prefix="control_model.",
    ),
    "CosmosTransformer3DModel": Case(
        ONE | {"text_embed_dim": 64, "adaln_lora_dim": 64, "extra_pos_embed_type": None},
        {old: new for old, new in ANIMA.names.items() if new != "net."},
        prefix="net.",
        extra=("accum_iteration", "pos_embedder.seq", "blocks.0.self_attn.q_norm._extra_state"),
    ),
    "ErnieImageTransformer2DModel": Case(
        {"hidden_size": 64, "num_attention_heads": 2, "num_layers": 1, "ffn_hidden_size": 64}
    ),
    "Flux2Transformer2DModel": Case(FLUX, _joining(_FLUX), prefix=""),
    "FluxTransformer2DModel": Case(FLUX | {"guidance_embeds": True}, _joining(_FLUX), constants={3072: 64}),
    "HiDreamImageTransformer2DModel": Case(
        ONE | {"num_single_layers": 1, "patch_size": 2, "caption_channels": [64, 64], "llama_layers": [0, 1]}
    ),
    "HunyuanVideoTransformer3DModel": Case(
        ONE | {"num_single_layers": 1, "num_refiner_layers": 1, "text_embed_dim": 64},
        _OUTPUT
        | {
            "^x_embedder": "img_in",
            r"^time_text_embed\.text_embedder\.linear_1": "vector_in.in_layer",
            r"^time_text_embed\.text_embedder\.linear_2": "vector_in.out_layer",
            r"^time_text_embed\.(time|guidance)\w+": r"\1_in",
            r"time_text_embed\.timestep_embedder": "t_embedder",
            r"time_text_embed\.text_embedder": "c_embedder",
            r"(_in|t_embedder)\.linear_(\d)": lambda m: f"{m[1]}.mlp.{2 * int(m[2]) - 2}",
            "^context_embedder": "txt_in",
            "proj_in": "input_embedder",
            r"token_refiner\.refiner_blocks": "individual_token_refiner.blocks",
            r"^(txt_in.*)norm_out\.linear": r"\1adaLN_modulation.1",
            r"^(txt_in.*)attn\.to_[qkv]": r"\1self_attn_qkv",
            r"^(txt_in.*)attn\.to_out\.0": r"\1self_attn_proj",
            r"^(txt_in.*)\.ff": r"\1.mlp",
            "^single_transformer_blocks": "single_blocks",
            r"^(single.*)(attn\.to_[qkv]|proj_mlp)": r"\1linear1",
            r"^(single.*)proj_out": r"\1linear2",
            r"^(single.*)attn\.norm_(.)": r"\1\2_norm",
            r"\.norm\.linear": ".modulation.linear",
            "^transformer_blocks": "double_blocks",
            r"attn\.to_[qkv]": "img_attn_qkv",
            r"attn\.add_._proj": "txt_attn_qkv",
            r"attn\.norm_added_(.)": r"txt_attn_\1_norm",
            r"attn\.norm_(.)": r"img_attn_\1_norm",
            r"attn\.to_out\.0": "img_attn_proj",
            r"attn\.to_add_out": "txt_attn_proj",
            r"norm1\.linear": "img_mod.linear",
            r"norm1_context\.linear": "txt_mod.linear",
            "ff_context": "txt_mlp",
            r"\.ff": ".img_mlp",
        }
        | _FC,
        prefix="",
        constants={3072: 64},
    ),
    "LTX2VideoTransformer3DModel": Case(LTX2, LTX2_NAMES, extra=("video_embeddings_connector.to_q.weight",)),
    "LTXVideoTransformer3DModel": Case(ONE | {"cross_attention_dim": 64, "caption_channels": 64}, _LTX),
    "Lumina2Transformer2DModel": Case(
        {"hidden_size": 192, "num_attention_heads": 2, "num_kv_heads": 1, "num_layers": 1, "num_refiner_layers": 1},
        _TIME
        | {
            r"^time_caption_embed\.caption_embedder": "cap_embedder",
            r"^norm_out\.linear_1": "final_layer.adaLN_modulation.1",
            r"^norm_out\.linear_2": "final_layer.linear",
            r"\.norm1\.linear": ".adaLN_modulation.1",
            r"\.norm(\d)(\.norm)?": r".attention_norm\1",
            r"\.attn": ".attention",
            r"to_out\.0": "out",
            "to_[qkv]": "qkv",
            "norm_([qk])": r"\1_norm",
            r"linear_(\d)": r"w\1",
        },
        prefix="",
        extra=("norm_final.weight",),
        constants={2304: 192, 768: 96},
    ),
    "MochiTransformer3DModel": Case(
        HEADS | {"num_layers": 2, "pooled_projection_dim": 64, "text_embed_dim": 64},
        _TIME
        | {
            "^patch_embed": "x_embedder",
            r"^time_embed\.pooler": "t5_y_embedder",
            r"^time_embed\.caption_proj": "t5_yproj",
            r"^norm_out\.linear": "final_layer.mod",
            "^proj_out": "final_layer.linear",
            "^transformer_blocks": "blocks",
            r"norm1\.linear": "mod_x",
            r"norm1_context\.linear(_1)?": "mod_y",
            r"attn1\.to_[qkv]": "attn.qkv_x",
            r"attn1\.add_._proj": "attn.qkv_y",
            r"attn1\.norm_added_(.)": r"attn.\1_norm_y",
            r"attn1\.norm_(.)": r"attn.\1_norm_x",
            r"attn1\.to_out\.0": "attn.proj_x",
            r"attn1\.to_add_out": "attn.proj_y",
            "ff_context": "mlp_y",
            r"\.ff": ".mlp_x",
            r"net\.0\.proj": "w1",
            r"net\.2": "w2",
        },
        constants={48: 2},
    ),
    "MotifVideoTransformer3DModel": Case(ONE | {"num_single_layers": 1, "text_embed_dim": 64}, prefix=""),
    "MotionAdapter": Case({"block_out_channels": (64,), "motion_layers_per_block": 1}, _ANIMATEDIFF, prefix=""),
    "QwenImageTransformer2DModel": Case(ONE | {"joint_attention_dim": 64}, prefix=""),
    "SD3Transformer2DModel": Case(
        HEADS
        | {"num_layers": 2, "caption_projection_dim": 64, "joint_attention_dim": 64, "pos_embed_max_size": 8}
        | {"dual_attention_layers": (0,), "qk_norm": "rms_norm"},
        _OUTPUT
        | _TIME
        | {
            r"^pos_embed\.proj": "x_embedder.proj",
            r"^pos_embed\.": "",
            r"^time_text_embed\.text_embedder\.linear_1": "y_embedder.mlp.0",
            r"^time_text_embed\.text_embedder\.linear_2": "y_embedder.mlp.2",
            "^transformer_blocks": "joint_blocks",
            r"attn\.add_._proj": "context_block.attn.qkv",
            r"attn\.norm_added_": "context_block.attn.ln_",
            r"attn\.to_add_out": "context_block.attn.proj",
            r"(attn2?)\.to_[qkv]": r"x_block.\1.qkv",
            r"(attn2?)\.norm_": r"x_block.\1.ln_",
            r"(attn2?)\.to_out\.0": r"x_block.\1.proj",
            r"norm1\.linear": "x_block.adaLN_modulation.1",
            r"norm1_context\.linear": "context_block.adaLN_modulation.1",
            "ff_context": "context_block.mlp",
            r"\.ff": ".x_block.mlp",
        }
        | _FC,
    ),
    "SanaTransformer2DModel": Case(
        ONE
        | {"num_cross_attention_heads": 2, "cross_attention_head_dim": 32}
        | {"cross_attention_dim": 64, "caption_channels": 64},
        _OUTPUT
        | _TIME
        | {
            "^patch_embed": "x_embedder",
            r"^time_embed\.linear": "t_block.1",
            r"^caption_projection\.linear_": "y_embedder.y_proj.fc",
            "^caption_norm": "attention_y_norm",
            "^scale_shift_table": "final_layer.scale_shift_table",
            "^transformer_blocks": "blocks",
            r"attn1\.to_[qkv]": "attn.qkv",
            r"attn1\.to_out\.0": "attn.proj",
            r"attn2\.to_q": "cross_attn.q_linear",
            r"attn2\.to_[kv]": "cross_attn.kv_linear",
            r"attn2\.to_out\.0": "cross_attn.proj",
            r"ff\.conv_(\w+)": r"mlp.\1_conv.conv",
        },
        prefix="",
        extra=("pos_embed", "y_embedder.y_embedding"),
    ),
    "SkyReelsV2Transformer3DModel": Case(WAN, dict(_WAN)),
    "SparseControlNetModel": Case(
        UNET | {"down_block_types": ("DownBlockMotion", "CrossAttnDownBlockMotion")}, _ANIMATEDIFF, prefix=""
    ),
    "StableCascadeUNet": Case(
        {"conditioning_dim": 64, "block_out_channels": (64, 64), "num_attention_heads": (2, 2)}
        | {"down_num_layers_per_block": (1, 1), "up_num_layers_per_block": (1, 1)},
        {r"to_[qkv]\.": "attn.in_proj_", r"to_out\.0": "attn.out_proj", "clip_txt_pooled_mapper": "clip_mapper"},
        prefix="",
    ),
    "UNet2DConditionModel": Case(
        UNET
        | {"up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D"), "addition_embed_type": "text_time"}
        | {"addition_time_embed_dim": 8, "projection_class_embeddings_input_dim": 80},
        _LDM,
    ),
    "WanAnimate2Transformer3DModel": Case(
        {"dim": 64, "ffn_dim": 64, "text_dim": 64, "num_heads": 2, "num_layers": 1},
        {
            r"^(blocks\.\d)": r"\1.block",
            r"to_out\.0": "o",
            r"\.to_": ".",
            "add_(.)_proj": r"\1_img",
            "norm_added_k": "norm_k_img",
        },
    ),
    "WanAnimateTransformer3DModel": Case(
        ANIMATE,
        {
            r"motion_synthesis_weight": "dec.direction.weight",
            r"motion_network": "enc.fc",
            r"motion_encoder\.conv_in\.weight": f"{_MOTION}.0.0.weight",
            r"motion_encoder\.conv_in\.act_fn": f"{_MOTION}.0.1",
            r"motion_encoder\.conv_out": f"{_MOTION}.8",
            r"motion_encoder\.res_blocks\.(\d)": lambda m: f"{_MOTION}.{int(m[1]) + 1}",
            r"(convs.*conv(\d))\.act_fn": r"\1.\2",
            r"(convs.*conv(\d))\.weight": lambda m: f"{m[1]}.{int(m[2]) - 1}.weight",
            "conv_skip": "skip.1",
            r"^(face_encoder\.conv\w+)": r"\1.conv",
            "^face_adapter": "face_adapter.fuser_blocks",
            r"^(face_adapter.*)norm_(.)": r"\1\2_norm",
            r"^(face_adapter.*)to_q": r"\1linear1_q",
            r"^(face_adapter.*)to_[kv]": r"\1linear1_kv",
            r"^(face_adapter.*)to_out": r"\1linear2",
        }
        | dict(_WAN),
        extra=(f"{_MOTION}.1.conv2.0.kernel",),
    ),
    "WanTransformer3DModel": Case(WAN | {"image_dim": 32, "added_kv_proj_dim": 64}, dict(_WAN)),
    "WanVACETransformer3DModel": Case(
        WAN | {"vace_layers": [0]}, dict(_WAN) | {r"\.proj_in": ".before_proj", r"\.proj_out": ".after_proj"}
    ),
    "ZImageControlNetModel": Case(
        Z_IMAGE
        | {"control_layers_places": [0], "control_refiner_layers_places": [0], "control_in_dim": 16}
        | {"add_control_noise_refiner": "control_layers"},
        prefix="",
        extra=("control_noise_refiner.0.attention.to_q.weight",),
    ),
    "ZImageTransformer2DModel": Case(
        Z_IMAGE | {"n_layers": 1, "cap_feat_dim": 64, "axes_dims": [8, 12, 12]},
        _joining(_Z_IMAGE),
        extra=("norm_final.weight",),
    ),
}
