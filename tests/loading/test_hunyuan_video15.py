"""diffusers reads no HunyuanVideo 1.5 file, so these names follow its conversion script and ComfyUI's renaming."""

import re

import diffusers
import gguf
import pytest
import torch

from diffusers_omni_quant import GGUFConfig, INT8Config, export_gguf
from diffusers_omni_quant.layers import packed_layers
from tests.support.gguf_files import dequantize, write_gguf
from tests.support.models import HUNYUAN_VIDEO15
from tests.support.published import config_only, entry, write_safetensors

TENCENT = {
    r"^time_embed\.timestep_embedder(_r|)": r"time\1_in",
    r"time_text_embed\.timestep_embedder": "t_embedder",
    r"(_in|\bt_embedder)\.linear_(.)": lambda match: f"{match[1]}.mlp.{2 * int(match[2]) - 2}",
    r"time_text_embed\.text_embedder": "c_embedder",
    r"^context_embedder_2\.norm": "byt5_in.layernorm",
    r"^context_embedder_2\.linear_": "byt5_in.fc",
    r"^context_embedder\.proj_in": "txt_in.input_embedder",
    "^context_embedder": "txt_in",
    r"token_refiner\.refiner_blocks": "individual_token_refiner.blocks",
    r"(refiner.*)\.attn\.to_out\.0": r"\1.self_attn_proj",
    r"(refiner.*)\.attn\.to_": r"\1.self_attn_",
    r"(refiner.*)\.ff": r"\1.mlp",
    r"^norm_out\.linear": "final_layer.adaLN_modulation.1",
    r"norm_out\.linear": "adaLN_modulation.1",
    r"^image_embedder\.(\w+)": lambda m: (
        f"vision_in.proj.{['norm_in', 'linear_1', '', 'linear_2', 'norm_out'].index(m[1])}"
    ),
    "^x_embedder": "img_in",
    "^cond_type_embed": "cond_type_embedding",
    "^proj_out": "final_layer.linear",
    "^transformer_blocks": "double_blocks",
    r"norm1\.linear": "img_mod.linear",
    r"norm1_context\.linear": "txt_mod.linear",
    r"attn\.to_out\.0": "img_attn_proj",
    r"attn\.to_add_out": "txt_attn_proj",
    r"attn\.to_": "img_attn_",
    r"attn\.add_(.)_proj": r"txt_attn_\1",
    r"attn\.norm_added_(.)": r"txt_attn_\1_norm",
    r"attn\.norm_(.)": r"img_attn_\1_norm",
    "ff_context": "txt_mlp",
    r"\.ff\.": ".img_mlp.",
    r"net\.0\.proj": "fc1",
    r"net\.2": "fc2",
}
COMFY = {
    r"(_in|t_embedder)\.mlp\.0|(c_embedder)\.linear_1": r"\1\2.in_layer",
    r"(_in|t_embedder)\.mlp\.2|(c_embedder)\.linear_2": r"\1\2.out_layer",
    r"_mod\.linear": "_mod.lin",
    r"_attn_q_norm\.weight": "_attn.norm.query_norm.scale",
    r"_attn_k_norm\.weight": "_attn.norm.key_norm.scale",
    "_attn_": "_attn.",
    r"mlp\.fc1": "mlp.0",
    r"mlp\.fc2": "mlp.2",
}


def renamed(state, renames):
    for pattern, replacement in renames.items():
        state = {re.sub(pattern, replacement, name): tensor for name, tensor in state.items()}
    return state


def published(state, style):
    """Tencent's files join q, k and v in the refiner alone."""
    state = renamed(state, TENCENT)
    for name in [name for name in state if re.search(r"self_attn_q\." if style == "tencent" else r"attn_q\.", name)]:
        state[name.replace("_q.", "_qkv.")] = torch.cat([state.pop(name.replace("_q.", f"_{x}.")) for x in "qkv"])
    for name in [name for name in state if name.startswith("final_layer.adaLN")]:
        state[name] = torch.cat(state[name].chunk(2)[::-1])
    return renamed(state, COMFY) if style == "comfy" else state


@pytest.fixture
def model():
    model = diffusers.HunyuanVideo15Transformer3DModel(**HUNYUAN_VIDEO15, use_meanflow=True).requires_grad_(False)
    for name, parameter in model.named_parameters():
        parameter.normal_()
        if name.startswith("transformer_blocks") and parameter.ndim == 2:
            parameter.copy_(torch.as_tensor(dequantize(*entry(parameter, "Q8_0"))))
    return model


def loaded(model, folder, config):
    return type(model).from_pretrained(config_only(model, folder / "base"), quantization_config=config)


@pytest.mark.parametrize("style", ["tencent", "joined", "comfy"])
def test_every_tensor_of_a_gguf_file_reaches_its_place(model, tmp_path, style):
    entries = {
        name: entry(tensor, "Q8_0") if name.startswith("double") and tensor.ndim == 2 else tensor.numpy()
        for name, tensor in published(model.state_dict(), style).items()
    }
    entries["img_in.proj.weight"] = entries["img_in.proj.weight"][:, :, 0]  # GGML has four dimensions.
    actual = loaded(model, tmp_path, GGUFConfig(write_gguf(tmp_path / "model.gguf", entries)))
    assert len(packed_layers(actual)) == 14
    actual.dequantize()
    torch.testing.assert_close(actual.state_dict(), model.state_dict(), rtol=0, atol=1e-6)


def test_a_fine_tune_is_quantized_as_its_folder_is(model, tmp_path):
    file = write_safetensors(tmp_path / "tuned.safetensors", published(model.state_dict(), "comfy"))
    model.save_pretrained(tmp_path / "folder")
    expected = type(model).from_pretrained(tmp_path / "folder", quantization_config=INT8Config())
    actual = loaded(model, tmp_path, INT8Config(weights=file))
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_an_export_has_the_names_that_comfyui_reads(model, tmp_path):
    tensors = gguf.GGUFReader(export_gguf(model, tmp_path / "model.gguf", quant_type="Q8_0")).tensors
    assert {tensor.name for tensor in tensors} == published(model.state_dict(), "joined").keys()
