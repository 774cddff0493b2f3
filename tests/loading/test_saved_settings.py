"""A config on a saved folder says how its weights run."""

import diffusers
import pytest
import torch
import transformers

from diffusers_omni_quant import FP8Config, GGUFConfig, INT8Config, pipeline_config, report
from diffusers_omni_quant.pipeline.automatic import best_dtype
from tests.support import simulated_gpu
from tests.support.models import build, run
from tests.support.published import publish
from tests.support.shallow import SHALLOW


def products(model):
    return {name: layer.product for name, layer in model.named_modules() if hasattr(layer, "product")}


def assert_same(actual, expected):
    assert products(actual) == products(expected)
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0, check_device=False)


def gguf(compute, **more):
    return GGUFConfig(quant_type="Q4_K_M", compute=compute, modules_to_convert=["*embed*"], **more)


@pytest.mark.parametrize("name", ["flux2", "t5"])
@pytest.mark.parametrize(
    ("saved", "given", "direct"),
    [
        (gguf("exact"), GGUFConfig(compute="int8"), gguf("int8")),
        (gguf("int8"), gguf("fp8"), gguf("fp8")),
        (gguf("fp8"), GGUFConfig(compute="exact"), gguf("exact")),
        (INT8Config(activation_scheme="none"), INT8Config(fused=False), INT8Config(fused=False)),
        (FP8Config(), FP8Config(activation_scheme="none"), FP8Config(activation_scheme="none")),
    ],
)
def test_it_is_the_model_that_those_settings_make(tmp_path, fast_paths, name, saved, given, direct):
    def load(folder, config=None):
        return type(dense).from_pretrained(tmp_path / folder, quantization_config=config)

    if name == "t5" and saved.modules_to_convert:
        saved, given, direct = (each.with_patterns(()) for each in (saved, given, direct))
    (dense := build(name)).save_pretrained(tmp_path / "dense")
    load("dense", saved).save_pretrained(tmp_path / "saved")
    actual, expected = load("saved", given), load("dense", direct)
    assert_same(actual, expected)
    assert torch.equal(run(actual, name), run(expected, name))
    actual.save_pretrained(tmp_path / "again")
    assert_same(again := load("again"), expected)
    assert again.config.quantization_config.fused == direct.fused


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no INT8 product")
@pytest.mark.parametrize("name", ["flux2", "t5"])
def test_compute_follows_the_machine_that_loads(tmp_path, name):
    (dense := build(name)).save_pretrained(tmp_path / "dense")
    config, kind = GGUFConfig(quant_type="Q4_K", layer_types={"*.0.*": "Q8_0"}), type(dense)
    slow = kind.from_pretrained(tmp_path / "dense", quantization_config=config)
    slow.save_pretrained(tmp_path / "slow")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("diffusers_omni_quant.kernels.int8_gemm.int8_obstacle", lambda device: None)
        fast = kind.from_pretrained(tmp_path / "dense", quantization_config=config)
        fast.save_pretrained(tmp_path / "fast")
        assert_same(kind.from_pretrained(tmp_path / "slow"), fast)
    assert_same(kind.from_pretrained(tmp_path / "fast"), slow)
    assert set(products(slow).values()) == {"dense"}
    found = {(fast.get_submodule(layer).format, product) for layer, product in products(fast).items()}
    assert found == {("Q4_K", "int8"), ("Q8_0", "dense")}


def test_a_folder_that_was_made_from_a_file_needs_no_file(tmp_path, fast_paths):
    (dense := build("flux2")).save_pretrained(tmp_path / "dense")
    publish("flux2", dense, file := tmp_path / "a.gguf")
    made = type(dense).from_pretrained(tmp_path / "dense", quantization_config=GGUFConfig(file, compute="int8"))
    made.save_pretrained(tmp_path / "saved")
    file.unlink()
    for config in (GGUFConfig(compute="int8"), GGUFConfig(file, compute="int8")):
        assert_same(type(dense).from_pretrained(tmp_path / "saved", quantization_config=config), made)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (INT8Config(), r"already quantized \(omni_gguf\)"),
        (GGUFConfig(quant_type="Q8_0"), "quant_type='Q4_0'"),
        (GGUFConfig(modules_to_not_convert="q"), r"modules_to_not_convert=\[\]"),
        (GGUFConfig(trim=True), "trim=False"),
    ],
)
def test_a_config_that_asks_for_other_weights_is_refused(tmp_path, config, message):
    build("t5").save_pretrained(tmp_path)
    load = transformers.T5EncoderModel.from_pretrained
    with pytest.raises(ValueError, match="either gguf_model"):
        load(tmp_path, quantization_config=GGUFConfig(compute="int8"))
    load(tmp_path, quantization_config=GGUFConfig(quant_type="Q4_0")).save_pretrained(tmp_path / "saved")
    with pytest.raises(ValueError, match=message):
        load(tmp_path / "saved", quantization_config=config)


@pytest.mark.parametrize(("made_by", "loaded_by"), [("auto", "auto"), ("Q4_K_M", "auto"), ("fp8", "fp8")])
def test_the_script_that_made_a_folder_loads_it(tmp_path, made_by, loaded_by):
    def load(folder, method, **more):
        spec = pipeline_config({"method": method} | more)
        return diffusers.DiffusionPipeline.from_pretrained(folder, quantization_config=spec, device_map="auto")

    with simulated_gpu():
        (made := load(SHALLOW, made_by)).save_pretrained(tmp_path)
        again = load(tmp_path, loaded_by, fused=False)
        for name in ("transformer", "text_encoder"):
            assert products(getattr(again, name)) == products(getattr(made, name))
        assert {block.note for block in report(again).components["transformer"].blocks} == {"fused=False"}
        assert again.vae.dtype == (torch.bfloat16 if loaded_by == "auto" else torch.float32)
        if made_by == loaded_by:
            assert_same(again.transformer, made.transformer)


def test_auto_takes_float16_where_bfloat16_is_lacking_unless_the_family_overflows(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation=True: including_emulation)
    assert best_dtype([diffusers.FluxTransformer2DModel, diffusers.AutoencoderKL]) == torch.float16
    assert best_dtype([diffusers.QwenImageTransformer2DModel, diffusers.AutoencoderKL]) == torch.bfloat16
