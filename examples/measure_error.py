"""Measures what each format does to the weights and hidden states of two trained encoders, on a CPU.

SmolLM2-135M-Instruct's weights are loaded as FLUX.2's Mistral3 encoder, and flan-t5-small as T5. Errors are relative
to float32, and FP8 products run on their torch reference.

usage: python examples/measure_error.py [FORMAT ...]
"""

import sys
import tempfile
from unittest import mock

import torch
import transformers

from diffusers_omni_quant import FP8Config, GGUFConfig
from diffusers_omni_quant.kernels import fp8_gemm
from diffusers_omni_quant.layers import QuantizedLinear

SMOL, FLAN = "HuggingFaceTB/SmolLM2-135M-Instruct", "google/flan-t5-small"
FORMATS = ("FP8", "Q8_0", "Q6_K", "Q5_K", "Q5_1", "Q5_0", "Q4_K", "Q4_1", "Q4_0", "Q3_K", "Q2_K")
PROMPTS = (
    "A lighthouse on a basalt cliff at dusk, long exposure, with fog rolling in over a dark green sea",
    "Portrait of an old clockmaker at his bench, window light, shallow depth of field, shot on 85mm film",
    'A poster that says "OPEN LATE" in pink neon letters above a noodle bar on a rainy street',
    "Three red apples and one pear in a blue bowl, to the left of a sleeping cat, watercolour",
)


def save_smol_as_mistral3(folder):
    """The two decoders have the same tensors and arithmetic. The vision tower is random, and never runs."""
    smol = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.bfloat16)
    text = {key: value for key, value in smol.config.to_dict().items() if key != "architectures"}
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Mistral3Config(
        text_config=text | {"model_type": "mistral", "sliding_window": None},
        vision_config=vision | {"model_type": "pixtral"},
        tie_word_embeddings=True,
    )
    with torch.device("meta"):
        model = transformers.Mistral3ForConditionalGeneration(config)
    model.model.language_model.load_state_dict(smol.model.state_dict(), assign=True)
    for part in (model.model.vision_tower, model.model.multi_modal_projector):
        for parameter in part.to_empty(device="cpu").parameters():
            torch.nn.init.normal_(parameter)
    model.tie_weights()
    model.save_pretrained(folder)
    return folder


@torch.no_grad()
def hidden_states(model, tokenizer):
    """A row per token of what pipelines read: FLUX.2's states 10, 20 and 30, or T5's last."""
    batch = tokenizer(list(PROMPTS), padding=True, return_tensors="pt").to(model.device)
    if isinstance(model, transformers.T5EncoderModel):
        states = model(**batch).last_hidden_state
    else:
        layers = model.model(**batch, output_hidden_states=True, use_cache=False).hidden_states
        states = torch.cat([layers[index] for index in (10, 20, 30)], -1)
    return states[batch.attention_mask.bool()].double().cpu()


def token_error(actual, expected):
    """The mean over tokens: one norm over all would measure little but a decoder's huge first token."""
    return float(((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).mean())


def weight_errors(model, dense):
    """Of the feed-forward input layers: as they decode exactly, and as they enter an FP8 product."""
    rows = []
    for name, layer in model.named_modules():
        if name.endswith(("wi_0", "wi_1", "gate_proj", "up_proj")) and isinstance(layer, QuantizedLinear):
            original = dense.get_submodule(name).weight.detach()
            in_fp8 = layer.fp8_weight().view(torch.float8_e4m3fn).float() * layer.scale.view(torch.float32)[:, None]
            rows.append([(weight - original).norm() / original.norm() for weight in (layer.dense_weight(), in_fp8)])
    return torch.tensor(rows).mean(0).tolist()


def state_errors(model, tokenizer, expected):
    """With only the weights quantized, and with FP8 products."""
    layers = [layer for layer in model.modules() if isinstance(layer, QuantizedLinear)]
    with mock.patch.object(fp8_gemm, "fp8_obstacle", lambda device: None):
        with_products = token_error(hidden_states(model, tokenizer), expected)
    for layer in layers:
        layer.fp8_matmul = False
    return token_error(hidden_states(model, tokenizer), expected), with_products


def main(formats):
    print("| Encoder | Format | Weights | Weights in FP8 | States | States with FP8 products |\n" + "|---" * 6 + "|")
    with tempfile.TemporaryDirectory() as folder:
        for name, kind, place in (
            (FLAN, transformers.T5EncoderModel, FLAN),
            (SMOL, transformers.Mistral3ForConditionalGeneration, save_smol_as_mistral3(folder)),
        ):
            tokenizer = transformers.AutoTokenizer.from_pretrained(name)
            dense = kind.from_pretrained(place, dtype=torch.float32)
            expected = hidden_states(dense, tokenizer)
            # SmolLM2's rows of 576 fit no K block, so those types would mostly measure their fallbacks.
            for format in (format for format in formats if name == FLAN or not format.endswith("_K")):
                config = FP8Config() if format == "FP8" else GGUFConfig(quant_type=format, compute="fp8")
                model = kind.from_pretrained(place, quantization_config=config, dtype=torch.float32)
                errors = (*weight_errors(model, dense), *state_errors(model, tokenizer, expected))
                print(f"| {name.partition('/')[2]} | {format} |", *(f"{error:.4f} |" for error in errors), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or FORMATS)
