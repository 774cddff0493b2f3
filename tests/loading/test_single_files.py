"""A file that diffusers' own `from_single_file` loads, we load, with the same tensors and with its layers packed."""

import re
import types
from collections import defaultdict

import diffusers
import pytest
import torch
from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES

from diffusers_omni_quant import INT8Config
from diffusers_omni_quant.layers import packed_layers
from tests.loading import test_newer_transformers
from tests.support.comfy import comfy_layer
from tests.support.published import config_only, write_safetensors
from tests.support.single_files import CASES, LTX2

pytestmark = pytest.mark.filterwarnings("ignore:.*is in tensors that are no linear layers")

# Autoencoders are no denoisers, and have next to no linear layers to pack. The others have a test of their own.
DENOISERS = sorted(
    {name for name in SINGLE_FILE_LOADABLE_CLASSES if not name.startswith("Autoencoder")}
    - (test_newer_transformers.MODELS.keys() - CASES.keys())
)


def with_constants(code, changes):
    def changed(value):
        if isinstance(value, types.CodeType):
            return with_constants(value, changes)
        return changes.get(value, value) if type(value) is int else value

    return code.replace(co_consts=tuple(map(changed, code.co_consts)))


def original(model, case):
    """Random values in the file's names, and the names that belong to linear layers."""
    parts, linear = defaultdict(list), set()
    for own, tensor in model.state_dict().items():
        name, (owner, _, last) = own, own.rpartition(".")
        for pattern, replacement in case.names.items():
            name = re.sub(pattern, replacement, name)
        shape = (1, -1, 1, 1) if own.endswith("act_fn.bias") else tensor.shape  # Wan Animate's motion encoder.
        parts[case.prefix + name].append(torch.randn_like(tensor).view(shape))
        if last == "weight" and type(model.get_submodule(owner)) is torch.nn.Linear and name.endswith(".weight"):
            linear.add(case.prefix + name)
    extra = {case.prefix + name: torch.randn(4) for name in case.extra}
    return {name: torch.cat(tensors) for name, tensors in parts.items()} | extra, linear


@pytest.mark.parametrize("name", DENOISERS)
def test_every_tensor_is_what_diffusers_makes_of_the_file(name, tmp_path, monkeypatch):
    if name not in CASES:
        pytest.skip("this class is newer than the table of names")
    case, converter = CASES[name], SINGLE_FILE_LOADABLE_CLASSES[name]["checkpoint_mapping_fn"]
    monkeypatch.setattr(converter, "__code__", with_constants(converter.__code__, case.constants))
    model = getattr(diffusers, name)(**case.sizes)
    values, linear = original(model, case)
    stored = dict(values)
    for key in sorted(key for key in linear if values[key].shape[1] % 64 == 0):
        parts, values[key] = comfy_layer("INT8_R64", values[key])
        stored |= {key.removesuffix("weight") + last: part for last, part in parts.items()}
    base = str(config_only(model, tmp_path / "base"))
    expected = type(model).from_single_file(values, config=base).state_dict()
    path = write_safetensors(tmp_path / "model.safetensors", stored)
    actual = type(model).from_single_file(path, config=base, quantization_config=INT8Config())
    assert "INT8" in {layer.format[:4] for layer in packed_layers(actual).values()}
    torch.testing.assert_close(actual.dequantize().state_dict(), expected, rtol=0, atol=1e-5)
    assert not torch.nn.Linear(1, 1).weight.is_meta  # As it would be had two threads built a model at once.


@pytest.fixture
def load(tmp_path):
    def load(model, tensors, **options):
        path, base = write_safetensors(tmp_path / "model.safetensors", tensors), config_only(model, tmp_path / "base")
        config = INT8Config(modules_to_not_convert=["ff"])
        return type(model).from_single_file(path, config=str(base), quantization_config=config, **options)

    return load


def newer(name, sizes=None):
    if name not in SINGLE_FILE_LOADABLE_CLASSES:
        pytest.skip("this diffusers reads no such file")
    return getattr(diffusers, name)(**sizes or test_newer_transformers.MODELS[name][0])


def test_ltx_2_3_has_its_prompt_modulation_under_another_name(load):
    model = newer("LTX2VideoTransformer3DModel", LTX2 | {"cross_attn_mod": True, "audio_cross_attn_mod": True})
    renames = CASES["LTX2VideoTransformer3DModel"].names
    actual = load(model, test_newer_transformers.published(model.state_dict(), renames, {}))
    for name in ("prompt_adaln", "audio_prompt_adaln"):
        torch.testing.assert_close(getattr(actual, name).state_dict(), getattr(model, name).state_dict())


def test_krea_2_s_two_unused_matrices_are_passed_over_and_no_others(load):
    model = newer("Krea2Transformer2DModel")
    tensors = test_newer_transformers.published(
        model.state_dict(), *test_newer_transformers.MODELS[type(model).__name__][1:]
    )
    tensors |= {f"last.{name}.weight": torch.randn(8, 8) for name in ("up", "down")}
    assert torch.equal(load(model, tensors).img_in.weight, model.img_in.weight)
    with pytest.raises(ValueError, match=r"not understood .*: last\.other\.weight"):
        load(model, tensors | {"last.other.weight": torch.randn(8, 8)})


def test_a_file_in_the_model_s_own_names_keeps_its_rows_beside_a_tensor_that_the_converter_drops(load):
    model = newer("MiniMaxH3Transformer3DModel")
    actual = load(model, model.state_dict() | {"rope.inv_freq": torch.ones(4)})
    torch.testing.assert_close(
        actual.transformer_blocks[0].ff.state_dict(), model.transformer_blocks[0].ff.state_dict()
    )


def test_an_option_of_diffusers_converter_is_not_ignored(load):
    model = newer("MiniMaxH3Transformer3DModel")
    with pytest.raises(ValueError, match="does not take qkv_layout='interleaved'"):
        load(model, model.state_dict(), qkv_layout="interleaved")


def test_a_buffer_that_the_converter_drops_is_computed_in_float32(load):
    case = CASES["MotionAdapter"]
    model = diffusers.MotionAdapter(**case.sizes)
    actual = load(model, original(model, case)[0], dtype=torch.bfloat16)
    expected = {name: buffer.bfloat16() for name, buffer in model.named_buffers()}
    torch.testing.assert_close({name: actual.get_buffer(name) for name in expected}, expected, rtol=0, atol=0)
