"""Files in original names load as diffusers' own `from_single_file` loads them, and stay packed."""

import re

import diffusers
import pytest
import torch

from diffusers_omni_quant import GGUFConfig, INT8Config
from diffusers_omni_quant.layers import packed_layers
from tests.fusion.families import KREA
from tests.support.comfy import comfy_layer
from tests.support.gguf_files import dequantize, write_gguf
from tests.support.published import config_only, entry, write_safetensors
from tests.support.recorded import FLUX3

HEADS = {"num_layers": 1, "num_attention_heads": 2}
# Each class's sizes, its published names, and the parts that those join: {first part: (whole, the other parts)}.
MODELS = {
    "QwenImage21Transformer2DModel": (HEADS | {"context_in_dim": 64}, {}, {"gate_layer": ("gate_up", "proj")}),
    "Flux3Transformer2DModel": (
        HEADS | {"num_single_layers": 1, "joint_attention_dim": 64},
        FLUX3.names,
        {},
    ),
    "MiniMaxH3Transformer3DModel": (
        HEADS
        | {"hidden_size": 256, "num_refiner_layers": 1, "ffn_dim": 256, "text_dim": 64}
        | {"time_embed_hidden_dim": 64, "time_embed_dim": 64},
        {
            "^transformer_blocks": "blocks",
            "refiner_blocks": "blocks",
            "^proj_in": "video_patch_proj",
            "^context_embedder": "condition_proj",
            "^proj_out": "final_layer.video_out",
            r"attn\.norm_(.)": r"attn.\1_norm",
            r"to_out\.0": "out_proj",
            r"ff\.net\.0\.proj": "mlp.fc1",
            r"ff\.net\.2": "mlp.fc2",
        },
        {"to_q": ("qkv_proj", "to_k", "to_v")},
    ),
    "Krea2Transformer2DModel": (
        KREA,
        {
            "^img_in": "first",
            r"^time_embed\.linear_1": "tmlp.0",
            r"^time_embed\.linear_2": "tmlp.2",
            "^time_mod_proj": "tproj.1",
            r"^txt_in\.norm\.weight": "txtmlp.0.scale",
            "^text_fusion": "txtfusion",
            "^transformer_blocks": "blocks",
            r"^final_layer\.linear": "last.linear",
            r"attn\.to_([qkv])\.": r"attn.w\1.",
            r"to_out\.0": "wo",
            "to_gate": "gate",
            r"norm_([qk])\.weight": r"qknorm.\1norm.scale",
            r"\.ff\.": ".mlp.",
            r"norm1\.weight": "prenorm.scale",
            r"^(blocks.*)scale_shift_table": r"\1mod.lin",
        },
        {},
    ),
    "LTX2VideoTransformer3DModel": (
        HEADS
        | {"cross_attention_dim": 256, "audio_num_attention_heads": 2, "audio_cross_attention_dim": 128}
        | {"caption_channels": 64},
        {
            "^(audio_|)proj_in": r"\1patchify_proj",
            "^(audio_|)time_embed": r"\1adaln_single",
            r"norm_([qk])\.": r"\1_norm.",
            r"(video|audio)_a2v_cross_attn_scale_shift_table": r"scale_shift_table_a2v_ca_\1",
        },
        {},
    ),
}


def published(state, renames, joins):
    for first, (whole, *others) in joins.items():
        for name in [name for name in state if f".{first}." in name]:
            parts = [state.pop(name.replace(first, part)) for part in (first, *others)]
            state[name.replace(first, whole)] = torch.cat(parts)
    for pattern, replacement in renames.items():
        state = {re.sub(pattern, replacement, name): tensor for name, tensor in state.items()}
    return state


@pytest.mark.parametrize("kind", ["safetensors", "gguf"])
@pytest.mark.parametrize("name", MODELS)
def test_every_tensor_is_what_diffusers_makes_of_the_file_s_values(name, kind, tmp_path):
    if not hasattr(getattr(diffusers, name, None), "from_single_file"):
        pytest.skip("this diffusers reads no such file")
    sizes, renames, joins = MODELS[name]
    model = getattr(diffusers, name)(**sizes)
    values = published({key: torch.randn_like(tensor) for key, tensor in model.state_dict().items()}, renames, joins)
    values = {key: tensor.flatten() if key.endswith("mod.lin") else tensor for key, tensor in values.items()}
    stored = {key: tensor if kind == "safetensors" else tensor.numpy() for key, tensor in values.items()}
    for key, weight in list(values.items()):
        if "blocks" in key and key.endswith("weight") and weight.ndim == 2 and weight.shape[1] % 256 == 0:
            if kind == "gguf":
                stored[key] = entry(weight, "Q8_0")
                values[key] = dequantize(*stored[key])
            else:
                parts, values[key] = comfy_layer("W4A8", weight)
                stored |= {key.removesuffix("weight") + last: part for last, part in parts.items()}
    path, base = tmp_path / f"model.{kind}", str(config_only(model, tmp_path / "base"))
    (write_gguf if kind == "gguf" else write_safetensors)(path, stored)
    config = GGUFConfig(path) if kind == "gguf" else INT8Config()
    actual = type(model).from_single_file(path, config=base, quantization_config=config)
    assert len(packed_layers(actual)) >= 7
    actual.dequantize()
    expected = type(model).from_single_file({key: torch.as_tensor(each) for key, each in values.items()}, config=base)
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=1e-5)
