"""FP8 safetensors files from ComfyUI and Black Forest Labs."""

import json

import pytest
import torch

from diffusers_omni_quant import FP8Config, report
from tests.support.models import build
from tests.support.published import config_only, formats, fp8_tensors, json_tensor, original_rows, write_safetensors

QKV = "double_blocks.0.img_attn.qkv"


@pytest.fixture(scope="module")
def flux2():
    return build("flux2", num_layers=1, num_single_layers=1)


@pytest.fixture
def load(tmp_path):
    def load(model, tensors, metadata=None):
        config = FP8Config(weights=write_safetensors(tmp_path / "fp8.safetensors", tensors, metadata))
        folder = config_only(model, tmp_path / "base")
        return type(model).from_pretrained(folder, quantization_config=config, dtype=torch.float32)

    return load


@pytest.mark.parametrize(
    ("family", "form", "prefix"),
    [
        ("flux2", "old", "model.diffusion_model."),
        ("flux2", "header", ""),
        ("flux2", "header", "model.diffusion_model."),
        ("flux2", "comfy_quant", ""),
        ("flux1", "unscaled", ""),
        ("flux1", "old", ""),
        ("qwen_image", "comfy_quant", ""),
        ("z_image", "header", ""),
        ("wan", "old", ""),
        ("wan", "unscaled", "diffusion_model."),
    ],
)
def test_every_weight_is_the_stored_value_times_its_scale(family, form, prefix, load):
    model = build(family)
    tensors, metadata = fp8_tensors(family, model, form, prefix)
    loaded = load(model, tensors, metadata)
    assert set(formats(loaded).values()) == {"FP8"}
    loaded.dequantize()
    for name, actual in original_rows(family, {n: t.numpy() for n, t in loaded.state_dict().items()}).items():
        layer = prefix + name.removesuffix(".weight")
        scale = tensors.get(f"{layer}.weight_scale", tensors.get(f"{layer}.scale_weight", 1))
        assert torch.equal(torch.from_numpy(actual), tensors[prefix + name].float() * scale), name


@pytest.mark.parametrize("per_row", [False, True])
def test_a_fused_qkv_keeps_its_bytes_and_shares_out_its_scale(per_row, flux2, load):
    tensors, _ = fp8_tensors("flux2", flux2, "header")
    if per_row:
        tensors[f"{QKV}.weight_scale"] = torch.rand(768, 1)
    attention = load(flux2, tensors).transformer_blocks[0].attn
    parts = (attention.to_q, attention.to_k, attention.to_v)
    assert torch.equal(torch.cat([part.qweight for part in parts]), tensors[f"{QKV}.weight"].view(torch.uint8))
    scales = torch.cat([part.scale for part in parts]).view(torch.float32)
    assert torch.equal(scales, tensors[f"{QKV}.weight_scale"].flatten().expand(768))


@pytest.mark.parametrize("form", ["old", "comfy_quant"])
def test_a_file_can_ask_for_unquantized_activations(form, flux2, load):
    tensors, _ = fp8_tensors("flux2", flux2, form)
    assert load(flux2, tensors).transformer_blocks[0].attn.to_k.product == "fp8"
    if form == "old":
        tensors["scaled_fp8"] = torch.zeros(2, dtype=torch.float8_e4m3fn)
    else:
        tensors[f"{QKV}.comfy_quant"] = json_tensor({"format": "float8_e4m3fn", "full_precision_matrix_mult": True})
    loaded = load(flux2, tensors)
    assert loaded.transformer_blocks[0].attn.to_k.product == "dense"
    assert any("the file asks for it" in layer.note for layer in report(loaded).components["model"].layers)


def test_a_text_encoder(load):
    model = build("umt5")
    tensors = {name: tensor.clone() for name, tensor in model.state_dict().items() if "embed_tokens" not in name}
    layer = "encoder.block.0.layer.1.DenseReluDense.wo"
    tensors[f"{layer}.weight"] = (tensors[f"{layer}.weight"] * 64).to(torch.float8_e4m3fn)
    tensors |= {f"{layer}.scale_weight": torch.tensor(1 / 64), "spiece_model": torch.zeros(9, dtype=torch.uint8)}
    loaded = load(model, tensors)
    assert formats(loaded) == {layer: "FP8"}
    assert torch.equal(loaded.get_submodule(layer).dense_weight(), tensors[f"{layer}.weight"].float() / 64)


def test_a_scale_for_each_row_under_convert_to_quant_s_label(flux2, load):
    tensors, _ = fp8_tensors("flux2", flux2, "comfy_quant")
    scales = torch.rand(768)
    tensors |= {f"{QKV}.weight_scale": scales, f"{QKV}.comfy_quant": json_tensor({"format": "float8_e4m3fn_rowwise"})}
    actual = load(flux2, tensors).transformer_blocks[0].attn.to_k.dense_weight()
    assert torch.equal(actual, (tensors[f"{QKV}.weight"].float() * scales[:, None])[256:512])


@pytest.mark.parametrize("kind", ["nvfp4", "mxfp8", "int8_tensorwise"])
@pytest.mark.parametrize("declared_in", ["header", "tensor"])
def test_a_label_that_the_tensors_contradict_is_refused(kind, declared_in, flux2, load):
    tensors, metadata = fp8_tensors("flux2", flux2, "header")
    if declared_in == "header":
        metadata = {"_quantization_metadata": json.dumps({"layers": {QKV: {"format": kind}}})}
    else:
        tensors[f"{QKV}.comfy_quant"], metadata = json_tensor({"format": kind}), None
    with pytest.raises(ValueError, match=rf"fp8\.safetensors stores {QKV} as {kind}"):
        load(flux2, tensors, metadata)


@pytest.mark.parametrize(
    ("kind", "weight", "scale"),
    [
        ("unlabelled U8", torch.uint8, torch.zeros(768, 16, dtype=torch.float8_e4m3fn)),
        ("its weight_scale is U8", torch.float8_e4m3fn, torch.zeros(768, 8, dtype=torch.uint8)),
        ("unlabelled I8", torch.int8, torch.ones(768, 1)),
        ("its weight_scale is F32 of shape .6, 2", torch.float8_e4m3fn, torch.ones(6, 2)),
    ],
)
def test_an_undeclared_other_format_is_refused(kind, weight, scale, flux2, load):
    tensors, _ = fp8_tensors("flux2", flux2, "header")
    tensors |= {f"{QKV}.weight": torch.zeros(768, 256, dtype=weight), f"{QKV}.weight_scale": scale}
    with pytest.raises(ValueError, match=kind):
        load(flux2, tensors)


@pytest.mark.parametrize("form", ["header", "comfy_quant"])
def test_a_declared_layer_that_has_lost_its_scale_is_refused(form, flux2, load):
    tensors, metadata = fp8_tensors("flux2", flux2, form)
    del tensors[f"{QKV}.weight_scale"]
    with pytest.raises(ValueError, match=f"no scale for {QKV}"):
        load(flux2, tensors, metadata)
