"""NVFP4 and MXFP8 files: weights that were padded, and the evidence for each of NVFP4's two layouts."""

import json

import diffusers
import pytest
import torch

from diffusers_omni_quant import INT8Config, miniature
from diffusers_omni_quant.weights.checkpoints.converters import convert_rows
from diffusers_omni_quant.weights.checkpoints.published import published_tensors
from diffusers_omni_quant.weights.checkpoints.stored import in_memory
from tests.loading.test_comfy_files import original
from tests.support.comfy import comfy_layer
from tests.support.models import build
from tests.support.published import config_only, formats, write_safetensors

CONFIG = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
IN_HEADER = {"quantization_config": json.dumps(CONFIG)}


def load(model, tensors, folder, metadata=None):
    config = INT8Config(weights=write_safetensors(folder / "model.safetensors", tensors, metadata))
    return type(model).from_pretrained(config_only(model, folder / "base"), quantization_config=config)


def with_layers(tensors, names, encode):
    stored, values = dict(tensors), dict(tensors)
    for name in names:
        parts, decoded = encode(tensors[name])
        values[name] = decoded[: len(tensors[name]), : tensors[name].shape[1]]
        stored |= {name.removesuffix("weight") + key: part for key, part in parts.items()}
    return stored, values


def assert_values(model, values):
    torch.testing.assert_close(original(model.dequantize()), values, rtol=1e-6, atol=0)


@pytest.mark.parametrize(("format", "group"), [("NVFP4_SCALED", 16), ("MXFP8", 32)])
def test_padding_is_cut_off_before_rows_are_split_or_swapped(format, group, tmp_path):
    model = build("flux2", num_attention_heads=1, attention_head_dim=36, joint_attention_dim=64, num_layers=1)
    tensors = original(model)
    names = [name for name, tensor in tensors.items() if tensor.ndim == 2]
    stored, values = with_layers(tensors, names, lambda weight: comfy_layer(format, weight))
    actual = load(model, stored, tmp_path)
    # Only whole groups of columns stay packed.
    assert formats(actual) == {
        name: format for name, layer in model.named_modules() if getattr(layer, "in_features", 1) % group == 0
    }
    assert_values(actual, values)


def test_padding_is_cut_off_after_a_converter_unless_that_has_moved_it():
    parts, values = comfy_layer("NVFP4_SCALED", torch.randn(40, 64))
    tensors = published_tensors({f"a.{key}": in_memory(part) for key, part in parts.items()}, {}, "file")
    result = convert_rows(tensors, lambda old: {"kept": old["a.weight"], "swapped": old["a.weight"].roll(24, 0)})
    torch.testing.assert_close(result["kept"].cropped((40, 64)).unpacked().read(), values[:40], rtol=1e-6, atol=0)
    assert result["swapped"].cropped((40, 64)).shape == (48, 64)


@pytest.fixture(scope="module")
def trained():
    return diffusers.Flux2Transformer2DModel.from_pretrained(miniature.PATH / "transformer", dtype=torch.float32)


def exported(model, swizzled=False):
    """As ModelOpt writes them: ComfyUI's values, with the first of two columns in the low nibble, and no marker."""

    def encode(weight):
        parts, values = comfy_layer("NVFP4_SCALED", weight)
        codes, scales = parts["weight"], parts["weight_scale"]
        plain = pytest.importorskip("comfy_kitchen.float_utils").from_blocked(scales, *scales.shape).contiguous()
        del parts["comfy_quant"]
        return parts | {"weight": codes << 4 | codes >> 4, "weight_scale": scales if swizzled else plain}, values

    tensors = original(model)
    whole = [name for name, t in tensors.items() if t.ndim == 2 and len(t) % 128 == t.shape[1] % 64 == 0]
    return with_layers(tensors, whole, encode)


@pytest.mark.parametrize(
    ("metadata", "beside"),
    [
        (IN_HEADER, {}),
        (None, {"config.json": {"quantization_config": CONFIG}}),
        (None, {"hf_quant_config.json": {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "NVFP4"}}}),
    ],
)
def test_modelopt_s_config_shows_its_layout(trained, metadata, beside, tmp_path):
    for name, config in beside.items():
        (tmp_path / name).write_text(json.dumps(config))
    stored, values = exported(trained)
    assert_values(load(trained, stored, tmp_path, metadata), values)


def test_comfyui_s_markers_count_for_more_than_a_config_that_lies_beside_them(trained, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": CONFIG}))
    names = ["double_blocks.0.img_attn.qkv.weight"]
    stored, values = with_layers(original(trained), names, lambda weight: comfy_layer("NVFP4_SCALED", weight))
    assert_values(load(trained, stored, tmp_path), values)


@pytest.mark.parametrize(
    ("swizzled", "metadata", "cause"),
    [
        (True, IN_HEADER, "scales that look swizzled"),
        (False, {"quantization_config": json.dumps(CONFIG | {"quant_algo": "FP8"})}, "nothing to tell"),
        (False, {"quantization_config": json.dumps(CONFIG | {"quant_method": "other"})}, "nothing to tell"),
        (False, {"quantization_config": "[1"}, "not a usable quantization config"),
        (
            False,
            IN_HEADER | {"_quantization_metadata": json.dumps({"layers": {"double_blocks.0.img_attn.qkv": "nvfp4"}})},
            "both ComfyUI's markers and ModelOpt's config",
        ),
    ],
)
def test_evidence_that_is_missing_or_at_odds_is_refused(trained, swizzled, metadata, cause, tmp_path):
    with pytest.raises(ValueError, match=cause):
        load(trained, exported(trained, swizzled)[0], tmp_path, metadata)
