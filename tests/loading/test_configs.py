"""The configs, and the settings that `pipeline_config` reads."""

import json
from pathlib import Path

import pytest
from diffusers import Flux2Pipeline, PipelineQuantizationConfig
from diffusers.quantizers import DiffusersAutoQuantizer, DiffusersQuantizer
from diffusers.quantizers.quantization_config import QuantizationConfigMixin
from transformers.quantizers import AutoHfQuantizer, HfQuantizer

from diffusers_omni_quant import FP8Config, GGUFConfig, INT8Config, pipeline_config
from diffusers_omni_quant.pipeline.assigning import assign

MODELS = dict.fromkeys(("text_encoder", "text_encoder_2", "transformer", "vae", "image_encoder"), object)
CONFIGS = [FP8Config(["to_q"], "none", trim=True), GGUFConfig(quant_type="q4_k_m", layer_types={"to_q": "q8_0"})]


def everywhere(config):
    return dict.fromkeys(("text_encoder", "text_encoder_2", "transformer"), config)


@pytest.mark.parametrize("config", CONFIGS)
def test_a_config_belongs_to_both_hosts_and_survives_json(config):
    assert isinstance(config, QuantizationConfigMixin)
    assert isinstance(DiffusersAutoQuantizer.from_config(config, pre_quantized=False), DiffusersQuantizer)
    assert isinstance(AutoHfQuantizer.from_config(config, pre_quantized=False), HfQuantizer)
    assert type(config).from_dict(json.loads(config.to_json_string())) == config != FP8Config()


@pytest.mark.parametrize("path", ["/home/ada/secret/x.gguf", Path("~/secret/x.gguf"), r"C:\secret\x.gguf"])
def test_no_local_path_is_saved_or_sent(path):
    for config in (GGUFConfig(path, mmproj=path), FP8Config(weights=path)):
        text = json.dumps(config.to_dict()) + repr(config)
        assert "secret" not in text and "x.gguf" in text


def test_a_saved_config_may_name_its_file_as_fp8_model():
    saved = {"quant_method": "omni_fp8", "format_version": 1, "fp8_model": "x.safetensors", "plan": None}
    assert FP8Config.from_dict(saved) == FP8Config(weights="x.safetensors")


def test_a_later_format_version_asks_for_an_upgrade():
    with pytest.raises(ValueError, match="Upgrade"):
        FP8Config.from_dict(FP8Config().to_dict() | {"format_version": 99})


@pytest.mark.parametrize(
    ("kind", "arguments", "message"),
    [
        (GGUFConfig, {"gguf_model": "a.gguf", "quant_type": "Q4_K"}, "either gguf_model"),
        (GGUFConfig, {"gguf_model": 3}, "a path or a Hub reference"),
        (GGUFConfig, {"quant_type": "q4_km"}, "Did you mean 'Q4_K_M'"),
        (GGUFConfig, {"quant_type": "IQ2_XS"}, "Unknown quant_type"),
        (GGUFConfig, {"quant_type": "Q4_K", "mmproj": "m.gguf"}, "mmproj goes with gguf_model"),
        (GGUFConfig, {"gguf_model": "a.gguf", "layer_types": {"to_q": "Q8_0"}}, "goes with quant_type"),
        (GGUFConfig, {"quant_type": "Q4_K", "layer_types": {"to_q": "Q9"}}, "Unknown type 'Q9'"),
        (GGUFConfig, {"quant_type": "Q4_K", "compute": "fast"}, "'exact', 'fp8'"),
        (FP8Config, {"activation_scheme": "static"}, "'dynamic', 'none'"),
        (FP8Config, {"modules_to_not_convert": [2]}, "Layer patterns are names"),
        (FP8Config, {"trim": "false"}, "True or False"),
    ],
)
def test_bad_arguments(kind, arguments, message):
    with pytest.raises(ValueError, match=message):
        kind(**arguments)


@pytest.mark.parametrize("as_text", [False, True])
@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ("fp8", everywhere(FP8Config())),
        ({"method": "INT8", "modules_to_convert": "lm_head"}, everywhere(INT8Config(modules_to_convert=["lm_head"]))),
        ("FP8", everywhere(FP8Config())),
        ("q4_K_m", everywhere(GGUFConfig(quant_type="Q4_K_M"))),
        ({"text_encoder": "fp8", "transformer": None, "vae": None}, {"text_encoder": FP8Config()}),
        ({"Text_Encoder": "Fp8", "VAE": "none"}, {"text_encoder": FP8Config()}),
        ({"method": "fp8", "ignored_layers": ["to_Q"]}, everywhere(FP8Config(["to_Q"]))),
        ({"Method": "FP8", "Activation_Scheme": "NONE"}, everywhere(FP8Config(activation_scheme="none"))),
        ({"method": "gguf", "gguf_model": "Owner/Repo:Q4_K"}, {"transformer": GGUFConfig("Owner/Repo:Q4_K")}),
        (
            {"transformer": {"method": "gguf", "quant_type": "Q8_0"}, "vae": {"quant_method": "omni_fp8"}},
            {"transformer": GGUFConfig(quant_type="Q8_0"), "vae": FP8Config()},
        ),
        (
            {"default": "fp8", "text_encoder": None, "transformer": "Q5_K"},
            {"text_encoder_2": FP8Config(), "transformer": GGUFConfig(quant_type="Q5_K")},
        ),
    ],
)
def test_each_form_of_settings(spec, expected, as_text):
    settings = pipeline_config(json.dumps(spec) if as_text else spec)
    assert isinstance(settings, PipelineQuantizationConfig)
    assert assign(settings, MODELS) == expected


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("fp9", "Did you mean 'fp8'"),
        ({"method": "fp8", "ignore_layers": []}, "Did you mean 'ignored_layers'"),
        ({"methd": "fp8"}, "Did you mean 'method'"),
        ({"ignored_layers": ["to_q"]}, 'needs a "method"'),
        ({"transformer": {"trim": True}}, 'needs one "method"'),
        ({"transformer": 8}, "Expected a quantization method"),
        ({"transformer": None}, "quantize nothing"),
        ({"vae": "fp8", "VAE": None}, "given twice"),
        ({"method": "fp8", "ignored_layers": [], "modules_to_not_convert": []}, "given twice"),
        ("{'transformer': 'fp8'}", "not valid JSON"),
        ({"text_encodr": "fp8"}, "Did you mean 'text_encoder'"),
        ({"transformer": "fp8", "vea": None}, "Did you mean 'vae'"),
        ({"tokenizer": "fp8"}, "no model named 'tokenizer'"),
        ({"method": "fp8", "ignored_layers": ["dwn_proj"]}, "Did you mean 'down_proj'"),
        ({"transformer": {"method": "fp8", "ignored_layers": ["text_encoder.mlp"]}}, "does not apply to"),
        ({"text_encoder": "fp8", "transformer": {"method": "fp8", "ignored_layers": ["attn", "ff*"]}}, "no layer"),
        ({"text_encoder": "fp8", "vae": "fp8"}, "quantizes no layer of AutoencoderKLFlux2"),
    ],
)
def test_mistakes_are_reported_before_any_weight_is_read(spec, message, weightless):
    with pytest.raises(ValueError, match=message):
        Flux2Pipeline.from_pretrained(weightless, quantization_config=pipeline_config(spec))


def test_a_misspelt_component_in_quant_mapping(weightless):
    settings = PipelineQuantizationConfig(quant_mapping={"transfomer": FP8Config()})
    with pytest.raises(ValueError, match="Did you mean 'transformer'"):
        Flux2Pipeline.from_pretrained(weightless, quantization_config=settings)


def test_a_misspelt_key_in_quant_kwargs(weightless):
    settings = PipelineQuantizationConfig(quant_backend="omni_fp8", quant_kwargs={"trimm": True})
    with pytest.raises(ValueError, match="Did you mean 'trim'"):
        Flux2Pipeline.from_pretrained(weightless, quantization_config=settings)


def test_a_config_for_the_wrong_level_says_what_to_pass(weightless, checkpoint):
    with pytest.raises(ValueError, match=r"pipeline_config\(config\)"):
        Flux2Pipeline.from_pretrained(weightless, quantization_config=FP8Config())
    kind, folder = checkpoint("flux2")
    with pytest.raises(ValueError, match="A single model takes FP8Config"):
        kind.from_pretrained(folder, quantization_config=pipeline_config("fp8"))
