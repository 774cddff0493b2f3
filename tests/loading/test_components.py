"""Which components of a pipeline a config reaches, and with which arguments they load."""

import pytest
import torch
from diffusers import Flux2Pipeline, Flux2Transformer2DModel, PipelineQuantizationConfig

from diffusers_omni_quant import FP8Config, GGUFConfig, miniature, pipeline_config, report
from tests.compatibility.subjects import draw
from tests.support.pipelines import picture
from tests.support.published import formats
from tests.support.shallow import SHALLOW

MODELS = ("text_encoder", "transformer", "vae")


def load(settings, folder=SHALLOW, **options):
    is_ready = settings is None or isinstance(settings, PipelineQuantizationConfig)
    config = settings if is_ready else pipeline_config(settings)
    return Flux2Pipeline.from_pretrained(folder, quantization_config=config, **options)


def quantized(pipeline):
    return {name for name in MODELS if formats(getattr(pipeline, name))}


def same_state(first, second):
    first, second = first.state_dict(), second.state_dict()
    return first.keys() == second.keys() and all(
        first[name].dtype == second[name].dtype and torch.equal(first[name], second[name]) for name in first
    )


@pytest.mark.parametrize("chosen", ["text_encoder", "transformer"])
def test_the_other_components_stay_bit_for_bit(chosen):
    plain, alone, both = (load(settings, dtype=torch.bfloat16) for settings in (None, {chosen: "fp8"}, "fp8"))
    assert quantized(alone) == {chosen}
    for name in MODELS:
        assert same_state(getattr(alone, name), getattr(both if name == chosen else plain, name))


@pytest.mark.parametrize("dtype", [None, torch.float16, {"transformer": torch.float16}, {"default": torch.float16}])
def test_each_component_gets_the_dtype_that_it_would_without_quantization(dtype):
    options = {} if dtype is None else {"dtype": dtype}
    plain, pipeline = load(None, **options), load("fp8", **options)
    assert [getattr(pipeline, name).dtype for name in MODELS] == [getattr(plain, name).dtype for name in MODELS]


@pytest.mark.parametrize("components", [None, ["text_encoder"]])
def test_quant_backend_leaves_the_vae_alone(components):
    settings = PipelineQuantizationConfig(
        quant_backend="omni_fp8", quant_kwargs={"activation_scheme": "dynamic"}, components_to_quantize=components
    )
    assert quantized(load(settings)) == set(components or ("text_encoder", "transformer"))


def test_quant_backend_with_a_file_means_the_transformer(miniature_gguf):
    settings = PipelineQuantizationConfig(quant_backend="omni_gguf", quant_kwargs={"gguf_model": miniature_gguf})
    assert quantized(load(settings)) == {"transformer"}


def test_a_vae_is_quantized_only_when_named(saved_pipeline):
    folder = saved_pipeline("flux2")[1]
    assert quantized(load("fp8", folder)) == {"text_encoder", "transformer"}
    pipeline = load({"vae": "fp8"}, folder)
    assert quantized(pipeline) == {"vae"}
    assert picture(pipeline).isfinite().all()


def test_the_patterns_of_a_shared_config_go_to_the_components_that_have_them():
    config = FP8Config(["down_proj", "to_out", "text_encoder.layers.2"])
    settings = PipelineQuantizationConfig(quant_mapping={"text_encoder": config, "transformer": config})
    pipeline = load(settings, miniature.PATH)
    names = [*formats(pipeline.text_encoder), *formats(pipeline.transformer)]
    assert not [name for name in names if "down_proj" in name or ".to_out" in name or ".layers.2." in name]
    assert any(".layers.28." in name for name in names)
    assert config == FP8Config(["down_proj", "to_out", "text_encoder.layers.2"])


def test_a_component_that_is_passed_in_is_used_as_it_is():
    transformer = Flux2Transformer2DModel.from_pretrained(SHALLOW, subfolder="transformer")
    pipeline = load("fp8", transformer=transformer)
    assert pipeline.transformer is transformer and quantized(pipeline) == {"text_encoder"}
    assert load("fp8", text_encoder=None).text_encoder is None
    with pytest.raises(ValueError, match="both passed in"):
        load({"transformer": "fp8"}, transformer=transformer)


def test_a_variant_applies_to_the_components_that_have_one(miniature_copy):
    changed = Flux2Transformer2DModel.from_pretrained(miniature_copy / "transformer")
    torch.nn.init.constant_(changed.proj_out.weight, 0.5)
    changed.save_pretrained(miniature_copy / "transformer", variant="fp16")
    pipeline = load("fp8", miniature_copy, variant="fp16")
    assert quantized(pipeline) == {"text_encoder", "transformer"}
    assert (pipeline.transformer.proj_out.weight == 0.5).all()


def test_a_variant_that_no_component_has(weightless):
    with pytest.raises(ValueError, match="variant 'fp16'"):
        load("fp8", weightless, variant="fp16")


def test_a_damaged_variant_is_not_replaced_by_the_plain_checkpoint(miniature_copy):
    index = miniature_copy / "transformer/diffusion_pytorch_model.safetensors.index.fp16.json"
    index.write_text('{"metadata": {}, "weight_map": {"a": "diffusion_pytorch_model.fp16-00001-of-00002.safetensors"}}')
    with pytest.raises(OSError, match="fp16-00001"):
        load("fp8", miniature_copy, variant="fp16")


@pytest.mark.parametrize("as_dict", [False, True])
def test_device_map(as_dict, miniature_gguf, device):
    settings = {"text_encoder": "fp8", "transformer": GGUFConfig(miniature_gguf)}
    device_map = dict.fromkeys(MODELS, str(device)) if as_dict else device.type
    placed = load(settings, device_map=device_map, dtype=torch.float32)
    assert {entry.device for entry in report(placed).components.values()} == {str(device)}
    assert torch.equal(draw(placed), draw(load(settings, dtype=torch.float32).to(device)))


@pytest.mark.parametrize(("device_map", "near"), [({"transformr": "cpu"}, "transformer"), ("balance", "balanced")])
def test_a_misspelt_device_map(device_map, near, weightless):
    with pytest.raises(ValueError, match=f"Did you mean '{near}'"):
        load("fp8", weightless, device_map=device_map)


@pytest.mark.gpu
def test_a_component_mapped_to_the_cpu_is_streamed_to_the_gpu():
    placed = load("fp8", device_map={"text_encoder": "cpu", "transformer": 0, "vae": 0}, dtype=torch.float32)
    assert placed.transformer.device.type == "cuda"
    assert torch.allclose(picture(placed), picture(load("fp8", dtype=torch.float32).to("cuda")), atol=0.05)


@pytest.mark.gpu
def test_balanced_is_planned_on_the_quantized_sizes():
    sizes = [report(load(s, dtype=torch.bfloat16)).components["transformer"].bytes for s in (None, "fp8")]
    pipeline = load("fp8", dtype=torch.bfloat16, device_map="balanced", max_memory={0: sum(sizes) // 2})
    assert pipeline.hf_device_map["transformer"] == 0
    assert pipeline.transformer.device.type == "cuda"
    assert picture(pipeline).isfinite().all()


def test_an_already_quantized_checkpoint_is_refused_unless_a_file_replaces_it(miniature_gguf, tmp_path):
    load("fp8").save_pretrained(tmp_path)
    for name in ("text_encoder", "transformer"):
        with pytest.raises(ValueError, match=rf"{name} is already quantized \(omni_fp8\)"):
            load({name: "Q8_0"}, tmp_path)
    pipeline = load({"transformer": GGUFConfig(miniature_gguf)}, tmp_path)
    assert set(formats(pipeline.transformer).values()) == {"Q8_0"}
    assert set(formats(pipeline.text_encoder).values()) == {"FP8"}
