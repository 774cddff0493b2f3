"""Hidden-state error on real prompts. Trained weights have outliers that random ones lack."""

import pytest
import torch
from transformers import AutoModel, AutoTokenizer, Mistral3ForConditionalGeneration, T5EncoderModel

from diffusers_omni_quant import FP8Config, GGUFConfig, INT8Config
from examples.benchmarks.measure_error import FLAN, PROMPTS, SMOL, hidden_states, save_smol_as_mistral3, token_error
from tests.support.published import formats, publish

pytestmark = pytest.mark.download


@pytest.fixture(scope="module")
def mistral(tmp_path_factory):
    """The expected states come from SmolLM2 under its own class."""
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    batch = tokenizer(list(PROMPTS), padding=True, return_tensors="pt")
    with torch.no_grad():
        layers = AutoModel.from_pretrained(SMOL, dtype=torch.float32)(**batch, output_hidden_states=True).hidden_states
    expected = torch.cat([layers[index] for index in (10, 20, 30)], -1)[batch.attention_mask.bool()]
    return Mistral3ForConditionalGeneration, save_smol_as_mistral3(tmp_path_factory.mktemp("smol")), tokenizer, expected


@pytest.fixture(scope="module")
def t5():
    tokenizer = AutoTokenizer.from_pretrained(FLAN)
    return T5EncoderModel, FLAN, tokenizer, hidden_states(T5EncoderModel.from_pretrained(FLAN), tokenizer)


@pytest.mark.parametrize(("encoder", "bounds"), [("mistral", (0.055, 0.08)), ("t5", (0.038, 0.055))])
def test_fp8_without_and_with_quantized_activations_and_int8_at_half_the_error(
    encoder, bounds, request, fast_paths, device
):
    kind, place, tokenizer, expected = request.getfixturevalue(encoder)
    errors = []
    for scheme in ("none", "dynamic"):
        model = kind.from_pretrained(place, quantization_config=FP8Config(None, scheme), dtype=torch.float32)
        errors.append(token_error(hidden_states(model.to(device), tokenizer), expected))
    model = kind.from_pretrained(place, quantization_config=INT8Config(), dtype=torch.float32)
    assert token_error(hidden_states(model.to(device), tokenizer), expected) < errors[1] / 2
    assert 0 < errors[0] < bounds[0]
    assert errors[1] < bounds[1]
    assert errors[1] > errors[0] or device.type == "cuda"  # Not every GPU has FP8 units.


def test_t5_in_float16_with_a_packed_wo(t5, tmp_path, device):
    kind, place, tokenizer, _ = t5
    twin = kind.from_pretrained(place)
    twin.load_state_dict(publish("t5", twin, tmp_path / "t5.gguf"), strict=False)
    model = kind.from_pretrained(place, quantization_config=GGUFConfig(tmp_path / "t5.gguf"), dtype=torch.float16)
    assert formats(model)["encoder.block.0.layer.1.DenseReluDense.wo"] == "Q8_0"
    assert token_error(hidden_states(model.to(device), tokenizer), hidden_states(twin, tokenizer)) < 0.01
