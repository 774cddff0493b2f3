"""The families that have only a modular pipeline, from their folders to their output."""

import diffusers
import pytest
import torch

from diffusers_omni_quant import INT8Config, pipeline_config, report
from tests.support import simulated_gpu
from tests.support.models import relative_error
from tests.support.modular import encoder, flux3, minimax_h3, save, stand_in_for_processors, trained
from tests.support.published import config_only, write_safetensors

pytestmark = pytest.mark.filterwarnings("ignore:.*stays unquantized")


@pytest.mark.parametrize("make", [flux3, minimax_h3])
def test_it_draws_nearly_what_its_dense_twin_does(make, fast_paths, device, tmp_path, monkeypatch):
    def output():
        noise, sizes = torch.Generator().manual_seed(0), {"height": 32, "width": 32, "num_inference_steps": 2}
        return pipe(prompt="a red fox", generator=noise, output_type="pt", **sizes | call)

    blocks, parts, call = save(make, tmp_path)
    stand_in_for_processors(monkeypatch)
    pipe = blocks.init_pipeline(str(tmp_path))
    pipe.load_components(
        list(parts),
        quantization_config=pipeline_config({"transformer": INT8Config(), "text_encoder": INT8Config(trim=True)}),
    )
    pipe.to(device)
    actual, components = output(), report(pipe).components
    assert type(pipe).__name__ in ("Flux3ModularPipeline", "MiniMaxH3ModularPipeline")
    assert {name for name, each in components.items() if each.method} == {"transformer", "text_encoder"}
    assert {block.fused for block in components["transformer"].blocks} == {True}
    assert sum(bool(list(layer.parameters())) for layer in pipe.text_encoder.model.language_model.layers) <= 50
    pipe.transformer.dequantize()
    pipe.text_encoder.dequantize()
    assert 0 < relative_error(actual, output()) < 0.02


def test_a_component_that_the_index_leaves_out_is_skipped(tmp_path):
    save(trained, tmp_path, without=["text_encoder"])
    pipe = diffusers.ModularPipeline.from_pretrained(tmp_path)
    pipe.load_components(dtype=torch.bfloat16, quantization_config=pipeline_config("int8"))
    assert pipe.text_encoder is None and report(pipe).components["transformer"].method == "omni_int8"


@pytest.mark.parametrize("given_to", ["from_pretrained", "load_components"])
def test_components_are_placed_as_they_load(tmp_path, given_to):
    def drawn(pipe):
        call = {"height": 64, "width": 64, "num_inference_steps": 2, "max_sequence_length": 16, "output_type": "pt"}
        return pipe(prompt="a red circle", generator=torch.Generator().manual_seed(0), output="images", **call)

    def load(**arguments):
        arguments |= {"dtype": torch.bfloat16, "quantization_config": pipeline_config("int8")}
        pipe = diffusers.ModularPipeline.from_pretrained(tmp_path, **arguments if given_to == "from_pretrained" else {})
        pipe.load_components(**arguments if given_to == "load_components" else {})
        return pipe

    save(trained, tmp_path)
    with simulated_gpu() as card:
        resident = load(device_map="auto")
        expected, whole = drawn(resident), card.peak
        assert resident.vae.dtype == resident.transformer.dtype == torch.bfloat16
    with simulated_gpu() as card:
        placed = load(device_map="auto", max_memory={0: (limit := int(0.8 * whole))})
        assert torch.equal(drawn(placed), expected) and 0 < card.peak <= limit


def test_a_qwen3_vl_file_may_end_with_the_last_layer_that_is_read(tmp_path):
    model, tokens = encoder(4).eval(), torch.arange(20, 30)[None]
    unread = ("layers.2.", "layers.3.", "language_model.norm", "lm_head")
    tensors = {
        name.replace("model.visual", "visual").replace("language_model.", ""): tensor
        for name, tensor in model.state_dict().items()
        if not any(part in name for part in unread)
    }
    config = INT8Config(weights=write_safetensors(tmp_path / "model.safetensors", tensors))
    actual = type(model).from_pretrained(config_only(model, tmp_path / "base"), quantization_config=config)
    states, expected = (each.model(tokens, output_hidden_states=True).hidden_states for each in (actual, model))
    assert relative_error(states[2], expected[2]) < 0.02
    with pytest.raises(RuntimeError, match=r"not in model\.safetensors"):
        states[3].sum()
