"""`quantize` gives what a load with the same settings gives."""

import weakref

import diffusers
import pytest
import torch

from diffusers_omni_quant import FP8Config, INT8Config, pipeline_config, quantize, report
from tests.compatibility.subjects import draw
from tests.support.faults import Fault
from tests.support.pipelines import build_pipeline, picture
from tests.support.shallow import SHALLOW


def load(**options):
    return diffusers.Flux2Pipeline.from_pretrained(SHALLOW, dtype=torch.float32, **options)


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


@pytest.mark.parametrize("fault", [Fault("interrupt", 400), Fault("memory", 40), Fault("memory", 130)])
def test_after_a_fault_the_pipeline_runs_and_the_same_call_finishes(fault, tmp_path):
    spec = {"transformer": "fp8", "text_encoder": INT8Config(trim=True, modules_to_convert=["embed_tokens"])}
    pipeline, expected = load(), load(quantization_config=pipeline_config(spec))
    with fault.injected(("weights", "formats")):
        quantize(pipeline, spec)
    assert "stopped" in str(report(pipeline).to_dict())
    assert (draw(pipeline) - draw(expected)).abs().mean() < 0.02
    pipeline.save_pretrained(tmp_path)
    assert torch.equal(draw(diffusers.Flux2Pipeline.from_pretrained(tmp_path, dtype=torch.float32)), draw(pipeline))
    with pytest.raises(ValueError, match=r"partly quantized|already quantized"):
        quantize(pipeline, "Q8_0")
    for _ in range(2):
        assert report(quantize(pipeline, spec)).to_dict() == report(expected).to_dict()
    assert torch.equal(draw(pipeline), draw(expected))


def test_a_step_cache_and_a_layers_hooks_are_kept(fast_paths, device):
    pipelines, calls = [build_pipeline("flux1").to(device) for _ in range(2)], []
    quantize(pipelines[0], "int8")
    for pipeline in pipelines:
        pipeline.transformer.enable_cache(diffusers.FirstBlockCacheConfig(threshold=100))
    pipelines[1].transformer.single_transformer_blocks[-1].proj_out.register_forward_hook(lambda *_: calls.append(1))
    quantize(pipelines[1], "int8")
    torch.testing.assert_close(*map(picture, pipelines), atol=0.02, rtol=0)
    assert len(calls) == 1
    assert report(pipelines[1]).components["transformer"].blocks[0].fused


def test_layerwise_casting_is_refused():
    model = load().transformer
    model.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32)
    with pytest.raises(ValueError, match="layerwise casting"):
        quantize(model, "int8")
