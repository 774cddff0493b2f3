"""`quantize` gives what a load with the same settings gives."""

import weakref

import diffusers
import pytest
import torch

from diffusers_omni_quant import FP8Config, INT8Config, miniature, pipeline_config, quantize, report
from tests.compatibility.subjects import draw


def load(**options):
    return diffusers.Flux2Pipeline.from_pretrained(miniature.PATH, dtype=torch.float32, **options)


@pytest.mark.parametrize(
    "spec",
    [
        "int8",
        {"method": "Q4_K_M", "compute": "int8"},
        {"transformer": "fp8", "text_encoder": INT8Config(trim=True, modules_to_convert=["embed_tokens"])},
    ],
)
def test_a_pipeline_equals_the_loaded_one_and_saves(spec, device, fast_paths, tmp_path):
    expected, pipeline = load(quantization_config=pipeline_config(spec)).to(device), load().to(device)
    dense = weakref.ref(pipeline.transformer.transformer_blocks[0].attn.to_q.weight)
    assert quantize(pipeline, spec) is pipeline and dense() is None
    for name in ("transformer", "text_encoder"):
        torch.testing.assert_close(*(getattr(p, name).state_dict() for p in (pipeline, expected)), rtol=0, atol=0)
    assert torch.equal(draw(pipeline), picture := draw(expected))
    assert report(pipeline).to_dict() == report(expected).to_dict()
    pipeline.save_pretrained(tmp_path)
    assert torch.equal(draw(diffusers.Flux2Pipeline.from_pretrained(tmp_path, dtype=torch.float32).to(device)), picture)
    for model in (pipeline.transformer, pipeline.text_encoder):
        model.dequantize()
    assert (draw(pipeline) - picture).abs().mean() < 0.01


def test_a_tied_table_stays_shared(checkpoint):
    model_class, folder = checkpoint("qwen3", tie_word_embeddings=True)
    config = INT8Config(modules_to_convert=["embed_tokens"])
    model = quantize(model_class.from_pretrained(folder), config)
    assert model.lm_head.qweight is model.model.embed_tokens.qweight
    expected = model_class.from_pretrained(folder, quantization_config=config)
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ("int9", "Did you mean"),
        ({"transformer": "int8", "text_encodr": "int8"}, "text_encoder"),
        ({"transformer": "int8", "text_encoder": FP8Config("absent")}, "absent"),
        ("model.gguf", "from_pretrained"),
        ("int8", "not finite"),
    ],
)
def test_a_mistake_changes_nothing(spec, cause):
    pipeline = load()
    pipeline.transformer.single_transformer_blocks[0].attn.to_out.weight.data[0, 0] *= (
        torch.inf if cause == "not finite" else 1
    )
    before = report(pipeline).to_dict()
    with pytest.raises(ValueError, match=cause):
        quantize(pipeline, spec)
    assert report(pipeline).to_dict() == before


def test_nothing_is_quantized_twice():
    with pytest.raises(ValueError, match="already quantized"):
        quantize(quantize(load().transformer, "fp8"), "int8")
