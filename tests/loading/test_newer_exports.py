"""The newer families are exported under the names of their published files."""

import gguf
import pytest
import safetensors.torch
import torch

from diffusers_omni_quant import GGUFConfig, export_gguf
from diffusers_omni_quant.export.comfy_file import export_safetensors
from tests.support import recorded as r
from tests.support.exact import relative_error, rotate_exactly
from tests.support.published import config_only, write_safetensors

MODELS = {
    "Flux3Transformer2DModel": (r.FLUX3_SIZES | {"flow_map": True}, r.FLUX3),
    "Krea2Transformer2DModel": (r.KREA2_SIZES, r.KREA2),
    "MiniMaxH3Transformer3DModel": (r.H3_SIZES, r.H3),
    "Ideogram4Transformer2DModel": (r.IDEOGRAM4_SIZES, r.IDEOGRAM4),
}
# What ComfyUI-GGUF's loader admits.
ARCHITECTURES = (
    "flux",
    "sd1",
    "sdxl",
    "sd3",
    "aura",
    "hidream",
    "cosmos",
    "ltxv",
    "hyvid",
    "wan",
    "lumina2",
    "qwen_image",
)


def from_gguf(model, path):
    reader = gguf.GGUFReader(export_gguf(model, path / "out.gguf", quant_type="Q8_0"))
    assert reader.fields["general.architecture"].contents() in ARCHITECTURES
    return {each.name: torch.tensor(gguf.quants.dequantize(each.data, each.tensor_type)) for each in reader.tensors}


def from_safetensors(model, path):
    tensors = safetensors.torch.load_file(*export_safetensors(model, path / "out.safetensors", "int8", overwrite=False))
    for name in [name for name, tensor in tensors.items() if tensor.dtype == torch.int8]:
        del tensors[name.removesuffix("weight") + "comfy_quant"]
        codes = tensors[name]
        tensors[name] = rotate_exactly(codes, 64 if codes.shape[1] % 256 else 256) * tensors.pop(f"{name}_scale")
    return tensors


@pytest.mark.parametrize("exported", [from_gguf, from_safetensors])
@pytest.mark.parametrize("name", MODELS)
def test_names_shapes_and_rows_are_the_published_ones(name, exported, tmp_path):
    sizes, layout = MODELS[name]
    model = r.small(name, **sizes)
    expected = layout(model) | ({"rope.inv_freq": model.rope.inv_freq} if "H3" in name else {})
    found = exported(model, tmp_path)
    assert {key: tensor.shape for key, tensor in found.items()} == {key: t.shape for key, t in expected.items()}
    assert 0 < max(relative_error(found[key], tensor) for key, tensor in expected.items()) < 0.015


@pytest.mark.filterwarnings("error:The parts of")
@pytest.mark.parametrize("name", MODELS)
def test_a_recipe_gives_joined_parts_one_type(name, tmp_path):
    (dense := r.small(name, **MODELS[name][0])).save_pretrained(tmp_path)
    model = type(dense).from_pretrained(tmp_path, quantization_config=GGUFConfig(quant_type="Q4_K_M"))
    again = type(model).from_pretrained(
        tmp_path, quantization_config=GGUFConfig(export_gguf(model, tmp_path / "out.gguf"))
    )
    r.assert_same(again.dequantize().state_dict(), model.dequantize().state_dict())


@pytest.mark.parametrize("exported", [from_gguf, from_safetensors])
def test_a_folder_that_was_published_in_fp8_exports_its_values(exported, tmp_path):
    model = r.small("Ideogram4Transformer2DModel", **r.IDEOGRAM4_SIZES)
    stored, _, values = r.packed(r.IDEOGRAM4(model), "FP8", "proj|layers", marks="")
    write_safetensors(config_only(model, tmp_path / "base") / "diffusion_pytorch_model.safetensors", stored)
    found = exported(tmp_path / "base", tmp_path)
    assert found.keys() == values.keys()
    assert max(relative_error(found[key], tensor) for key, tensor in values.items()) < 0.015
