"""A load plans once, `inspect` foresees it, and no component stays dense unmentioned."""

import json
import subprocess
import sys
import warnings
from unittest import mock

import diffusers
import pytest
import torch
import transformers

from diffusers_omni_quant import FP8Config, GGUFConfig, export_gguf, miniature, pipeline_config, report
from diffusers_omni_quant.loading import load as loading
from diffusers_omni_quant.pipeline.assigning import assign
from diffusers_omni_quant.reporting.preview import preview
from tests.support.models import relative_error
from tests.support.published import formats


def test_a_pipeline_builds_and_plans_each_model_once(monkeypatch):
    built = []
    for kind in (diffusers.Flux2Transformer2DModel, transformers.Mistral3ForConditionalGeneration):
        spy = mock.create_autospec(kind.__init__, side_effect=kind.__init__)
        monkeypatch.setattr(kind, "__init__", spy)
        built.append(spy)
    with mock.patch.object(loading, "plan_online", wraps=loading.plan_online) as planned:
        pipeline = diffusers.Flux2Pipeline.from_pretrained(miniature.PATH, quantization_config=pipeline_config("int8"))
    assert [spy.call_count for spy in (*built, planned)] == [1, 1, 2]
    assert type(pipeline.transformer) is diffusers.Flux2Transformer2DModel


def sizes(described):
    return {name: component.bytes for name, component in described.components.items()}


@pytest.mark.parametrize(
    ("name", "dtype"), [("wan", torch.bfloat16), ("wan", torch.float16), ("flux2", torch.bfloat16)]
)
@pytest.mark.parametrize("spec", ["int8", {"transformer": "Q8_0", "text_encoder": None}])
@pytest.mark.filterwarnings("ignore:transformer_2 stays")
def test_inspect_gives_the_loaded_sizes(name, dtype, spec, saved_pipeline, tmp_path):
    """Wan and its encoder have float32 modules. Mistral's published config reads as tied, and its weights are not."""
    kind, folder = saved_pipeline(name)
    kind.from_pretrained(folder).save_pretrained(tmp_path / "dense")
    if name == "flux2":
        path = tmp_path / "dense/text_encoder/config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | {"tie_word_embeddings": True}))
    loaded = kind.from_pretrained(tmp_path / "dense", dtype=dtype, quantization_config=pipeline_config(spec))
    assert sizes(preview(tmp_path / "dense", spec, dtype)) == sizes(report(loaded))
    loaded.save_pretrained(tmp_path / "saved")
    assert sizes(preview(tmp_path / "saved", None, dtype)) == sizes(report(loaded))


MISSING_NAMES = """
import sys, warnings, diffusers, torch, transformers
from diffusers.models import attention_dispatch
from diffusers.pipelines import pipeline_utils
from transformers import conversion_mapping, modeling_utils
diffusers.Flux2Pipeline, diffusers.Flux2Transformer2DModel, transformers.Mistral3ForConditionalGeneration
saving = diffusers.ModelMixin.save_pretrained
del conversion_mapping.get_model_conversion_mapping
del diffusers.ModelMixin.enable_parallelism
kept = attention_dispatch.dispatch_attention_fn
del attention_dispatch.dispatch_attention_fn
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    import diffusers_omni_quant as quant
    assert diffusers.ModelMixin.save_pretrained is saving
    attention_dispatch.dispatch_attention_fn = kept
    for _ in range(2):
        transformers.Qwen3ForCausalLM.from_pretrained(sys.argv[1], quantization_config=quant.INT8Config())
print(*sorted(str(w.message).split(" has no ")[1].split(",")[0] for w in caught if "does without" in str(w.message)))
"""


@pytest.mark.slow
def test_the_import_patches_only_loading_and_a_missing_name_warns_once(checkpoint):
    done = subprocess.run([sys.executable, "-c", MISSING_NAMES, checkpoint("qwen3")[1]], capture_output=True, text=True)
    missing = "dispatch_attention_fn enable_parallelism get_model_conversion_mapping"
    assert done.stdout.strip() == missing, done.stderr


def test_default_components_are_chosen_by_what_they_are():
    classes = {
        "vision_language_encoder": transformers.Qwen2_5_VLForConditionalGeneration,
        "prior": diffusers.PriorTransformer,
        "decoder": diffusers.UNet2DConditionModel,
        "image_encoder": transformers.CLIPVisionModel,
        "controlnet": diffusers.FluxControlNetModel,
        "vae": diffusers.AutoencoderKL,
    }
    assert list(assign(pipeline_config("fp8"), classes)) == ["vision_language_encoder", "prior", "decoder"]


def test_a_ready_made_component_that_stays_dense_is_mentioned():
    transformer = diffusers.Flux2Transformer2DModel.from_pretrained(miniature.PATH, subfolder="transformer")
    with pytest.warns(UserWarning, match="transformer stays unquantized: it was passed in"):
        pipeline = diffusers.Flux2Pipeline.from_pretrained(
            miniature.PATH, transformer=transformer, quantization_config=pipeline_config("fp8")
        )
    assert "passed in ready-made" in str(report(pipeline))


def test_a_large_component_of_another_kind_is_mentioned(monkeypatch):
    monkeypatch.setattr("diffusers_omni_quant.pipeline.plan._LARGE_COMPONENT", 1000)
    with pytest.warns(UserWarning, match="vae stays unquantized"):
        diffusers.Flux2Pipeline.from_pretrained(miniature.PATH, quantization_config=pipeline_config("fp8"))


def test_a_second_denoiser_is_not_left_out_in_silence(saved_pipeline, tmp_path):
    kind, folder = saved_pipeline("wan")
    config = GGUFConfig(export_gguf(folder, tmp_path / "high.gguf", quant_type="Q8_0"))
    with pytest.warns(UserWarning, match="transformer_2 stays unquantized"):
        kind.from_pretrained(folder, quantization_config=pipeline_config(config))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*stays unquantized")
        kind.from_pretrained(
            folder, quantization_config=pipeline_config({"transformer": config, "transformer_2": None})
        )


def test_under_a_default_a_component_with_nothing_to_quantize_is_skipped():
    spec = {"method": "fp8", "ignored_layers": ["text_encoder.layers"]}
    with pytest.warns(UserWarning, match="text_encoder stays unquantized: it has nothing to quantize"):
        pipeline = diffusers.Flux2Pipeline.from_pretrained(miniature.PATH, quantization_config=pipeline_config(spec))
    assert formats(pipeline.transformer) and not formats(pipeline.text_encoder)
    assert (
        report(pipeline).components["text_encoder"].note
        == preview(miniature.PATH, spec).components["text_encoder"].note
    )


def test_a_model_that_declares_other_blocks_than_it_has_is_quantized_and_its_convolutions_named(tmp_path):
    diffusers.UNet2DConditionModel(
        layers_per_block=1,
        block_out_channels=[32, 64],
        down_block_types=["ResnetDownsampleBlock2D", "SimpleCrossAttnDownBlock2D"],
        mid_block_type="UNetMidBlock2DSimpleCrossAttn",
        up_block_types=["SimpleCrossAttnUpBlock2D", "ResnetUpsampleBlock2D"],
        cross_attention_dim=32,
    ).save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="is in tensors that are no linear layers"):
        model = diffusers.UNet2DConditionModel.from_pretrained(tmp_path, quantization_config=FP8Config())
    assert "down_blocks.1.attentions.0.to_q" in formats(model)
    described = {layer.name: layer for layer in report(model).components["model"].layers}
    assert (described["up_blocks.0.resnets.0.conv1"].note, described["up_blocks.0.resnets.0.conv1"].bytes) == (
        "not a linear layer",
        model.up_blocks[0].resnets[0].conv1.weight.nbytes,
    )


@pytest.mark.parametrize(("name", "warns"), [("qwen_image", True), ("z_image", True), ("flux2", False)])
def test_float16_warns_on_a_family_that_overflows(name, warns, checkpoint, recwarn):
    kind, folder = checkpoint(name)
    kind.from_pretrained(folder, quantization_config=FP8Config(), dtype=torch.float16)
    assert any("overflow in float16" in str(warning.message) for warning in recwarn) == warns


@torch.no_grad()
def test_gemma_4_whose_head_size_varies_by_layer(tmp_path):
    text = {"vocab_size": 128, "vocab_size_per_layer_input": 128, "hidden_size": 64, "hidden_size_per_layer_input": 32}
    text |= {"intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2}
    text |= {"head_dim": 32, "global_head_dim": 64, "layer_types": ["sliding_attention", "full_attention"]}
    dense = transformers.Gemma4ForConditionalGeneration(transformers.Gemma4Config(text_config=text)).eval()
    dense.save_pretrained(tmp_path)
    model = type(dense).from_pretrained(tmp_path, quantization_config=GGUFConfig(quant_type="Q8_0"))
    for name in formats(model):
        assert relative_error(model.get_submodule(name).weight, dense.get_submodule(name).weight) < 0.01
    tokens = torch.arange(5, 17)[None]
    assert (
        formats(model)
        and relative_error(model(input_ids=tokens).logits, model.dequantize()(input_ids=tokens).logits) < 1e-5
    )
