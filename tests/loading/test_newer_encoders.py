"""Qwen3-VL and Gemma from GGUF files, whose names here come from the `gguf` package's own table."""

import re

import gguf
import pytest
import torch
import transformers

from diffusers_omni_quant import GGUFConfig
from tests.support.gguf_files import write_gguf
from tests.support.models import build
from tests.support.published import config_only

TEXT = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT |= {"num_key_value_heads": 1, "head_dim": 32, "vocab_size": 128}
MERGER = {"merger.norm": "v.post_ln", "merger.linear_fc1": "mm.0", "merger.linear_fc2": "mm.2"}


def shaken(model):
    for tensor in model.state_dict().values():
        tensor.normal_()
    return model


def text_entries(model, architecture):
    names = gguf.get_tensor_name_map(architecture, 2)
    state = {n.replace("language_model.", ""): t for n, t in model.state_dict().items() if "language_model" in n}
    return {names.get_name(name.removesuffix(".weight")) + ".weight": tensor for name, tensor in state.items()}


def loaded(model, path, entries, architecture, **options):
    write_gguf(path, {name: tensor.numpy() for name, tensor in entries.items()}, architecture=architecture)
    config = GGUFConfig(path, **options)
    return type(model).from_pretrained(config_only(model, path.parent / "base"), quantization_config=config)


def assert_equal(actual, model, part=""):
    state = actual.state_dict()
    for name, expected in model.state_dict().items():
        if part in name:
            rows = slice(120 if "embed_tokens" in name else None)  # The rest are no tokens.
            torch.testing.assert_close(state[name][rows], expected[rows], msg=name)


def test_qwen3_vl_with_its_mmproj(tmp_path):
    vision = {"depth": 4, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "out_hidden_size": 64}
    config = transformers.Qwen3VLConfig(text_config=TEXT, vision_config=vision | {"deepstack_visual_indexes": [1, 3]})
    model, names = shaken(transformers.Qwen3VLModel(config)), gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, 4)
    entries = {}
    for name, tensor in model.visual.state_dict().items():
        module, _, last = name.rpartition(".")
        if match := re.fullmatch(r"deepstack_merger_list\.(\d)\.(linear_)?(\w+)", module):
            entries[f"v.deepstack.{(1, 3)[int(match[1])]}.{match[3]}.{last}"] = tensor
        elif name == "patch_embed.proj.weight":
            entries |= {
                "v.patch_embd.weight": tensor[:, :, 0].contiguous(),
                "v.patch_embd.weight.1": tensor[:, :, 1].contiguous(),
            }
        else:
            entries[f"{MERGER.get(module) or names.get_name(f'visual.{module}')}.{last}"] = tensor
    write_gguf(tmp_path / "mmproj-F16.gguf", {name: t.numpy() for name, t in entries.items()}, architecture="clip")
    text = text_entries(torch.nn.ModuleDict({"model": model}), gguf.MODEL_ARCH.QWEN3VL)
    assert_equal(loaded(model, tmp_path / "model.gguf", text, "qwen3vl"), model)
    trimmed = loaded(model, tmp_path / "model.gguf", text, "qwen3vl", trim=True)
    assert not list(trimmed.visual.parameters())


def test_gemma3_has_its_norms_shifted_and_its_table_cut(tmp_path):
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(text_config=TEXT, vision_config=vision)
    model = shaken(transformers.Gemma3ForConditionalGeneration(config))
    entries = {n: t + 1 if "norm" in n else t for n, t in text_entries(model, gguf.MODEL_ARCH.GEMMA3).items()}
    entries["token_embd.weight"] = entries["token_embd.weight"][:120]
    assert_equal(loaded(model, tmp_path / "model.gguf", entries, "gemma3"), model, "language_model")


@pytest.mark.skipif(not hasattr(gguf.MODEL_ARCH, "GEMMA4"), reason="this gguf does not know Gemma 4")
def test_gemma4(tmp_path):
    text = TEXT | {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 128, "global_head_dim": 64}
    model = shaken(transformers.Gemma4ForConditionalGeneration(transformers.Gemma4Config(text_config=text)))
    entries = text_entries(model, gguf.MODEL_ARCH.GEMMA4)
    assert_equal(loaded(model, tmp_path / "model.gguf", entries, "gemma4"), model, "language_model")


def test_a_joined_attn_qkv(tmp_path):
    model = shaken(build("qwen3", num_hidden_layers=2)).model
    entries = text_entries(
        torch.nn.ModuleDict({"model": torch.nn.ModuleDict({"language_model": model})}), gguf.MODEL_ARCH.QWEN3
    )
    for index in range(2):
        parts = [entries.pop(f"blk.{index}.attn_{part}.weight") for part in "qkv"]
        entries[f"blk.{index}.attn_qkv.weight"] = torch.cat(parts)
    assert_equal(loaded(model, tmp_path / "model.gguf", entries, "qwen3"), model)


def test_an_unknown_layout_is_not_called_the_wrong_file(tmp_path):
    model = build("qwen3", num_hidden_layers=2).model
    entries = {name.replace("_proj", "_layer"): tensor for name, tensor in model.state_dict().items()}
    with pytest.raises(ValueError, match=r"not understood for Qwen3Model: layers\.0\.mlp\.down_layer"):
        loaded(model, tmp_path / "model.gguf", entries, "qwen3")
