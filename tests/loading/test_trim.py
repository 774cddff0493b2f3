import pytest
import torch

from diffusers_omni_quant import FP8Config, GGUFConfig, pipeline_config, report
from tests.support.pipelines import PIPELINES
from tests.support.published import publish


def absent(model):
    return {layer.name for layer in report(model).components["model"].layers if layer.format == "absent"}


def embeddings(pipeline):
    with torch.no_grad():
        return pipeline.encode_prompt("a red circle", max_sequence_length=16)[0][0]


MISTRAL = {f"model.language_model.{name}" for name in ("layers.30", "layers.31", "norm")}
DROPPED = {
    "flux2": {*MISTRAL, "lm_head", "model.vision_tower", "model.multi_modal_projector"},
    "klein": {"model.layers.27", "model.layers.28", "model.norm", "lm_head"},
    "z_image": {"layers.3", "norm"},
    "qwen_image": {"lm_head", "model.visual"},
}


@pytest.mark.parametrize("source", ["fp8", "file"])
@pytest.mark.parametrize("name", DROPPED)
def test_prompt_embeddings_stay_bit_for_bit(name, source, saved_pipeline, tmp_path):
    kind, folder = saved_pipeline(name)
    if source == "file":
        publish(PIPELINES[name][1]["text_encoder"], kind.from_pretrained(folder).text_encoder, tmp_path / "m.gguf")

    def load(trim):
        config = FP8Config(trim=trim) if source == "fp8" else GGUFConfig(tmp_path / "m.gguf", trim=trim)
        return kind.from_pretrained(folder, quantization_config=pipeline_config({"text_encoder": config}))

    whole, trimmed = load(False), load(True)
    assert absent(trimmed.text_encoder) == DROPPED[name]
    assert report(trimmed).to_dict()["bytes"] < report(whole).to_dict()["bytes"]
    assert torch.equal(embeddings(trimmed), embeddings(whole))


def test_a_call_that_needs_a_dropped_part_says_so(saved_pipeline):
    kind, folder = saved_pipeline("flux2")
    pipeline = kind.from_pretrained(folder, quantization_config=pipeline_config({"method": "fp8", "trim": True}))
    message, tokens = r"trim=True left out\. Load the model again without trim", torch.tensor([[1, 10, 30]])
    with pytest.raises(RuntimeError, match=message):
        pipeline.encode_prompt("a", max_sequence_length=4, text_encoder_out_layers=(10, 20, 31))
    with pytest.raises(RuntimeError, match=message):
        pipeline.text_encoder.generate(tokens, max_new_tokens=1)
    with pytest.raises(RuntimeError, match=f"vision_tower.*{message}"):
        pipeline.text_encoder(tokens, pixel_values=torch.zeros(1, 3, 28, 28), image_sizes=torch.tensor([[28, 28]]))


def test_a_lone_qwen3_keeps_its_layers_since_pipelines_read_different_ones(checkpoint):
    kind, folder = checkpoint("qwen3")
    assert absent(kind.from_pretrained(folder, quantization_config=FP8Config(trim=True))) == {"lm_head"}
