"""Measures what each format does to the weights and hidden states of two trained encoders, on a CPU.

SmolLM2-135M-Instruct's weights are loaded as FLUX.2's Mistral3 encoder, and flan-t5-small as T5. Errors are relative
to float32, and 8-bit products run on their torch references.

usage: python examples/benchmarks/measure_error.py [FORMAT ...]
"""

import contextlib
import sys
import tempfile
from unittest import mock

import torch
import transformers

from diffusers_omni_quant import FP8Config, GGUFConfig, INT8Config
from diffusers_omni_quant.kernels import fp8_gemm, int8_gemm
from diffusers_omni_quant.layers import QuantizedLinear

SMOL, FLAN = "HuggingFaceTB/SmolLM2-135M-Instruct", "google/flan-t5-small"
FORMATS = ("INT8", "FP8", "Q8_0", "Q6_K", "Q5_K", "Q5_1", "Q5_0", "Q4_K", "Q4_1", "Q4_0", "Q3_K", "Q2_K")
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


def weight_error(model, dense):
    """The mean over the feed-forward input layers."""
    errors = []
    for name, layer in model.named_modules():
        if name.endswith(("wi_0", "wi_1", "gate_proj", "up_proj")) and isinstance(layer, QuantizedLinear):
            original = dense.get_submodule(name).weight.detach()
            errors.append(float((layer.dense_weight() - original).norm() / original.norm()))
    return sum(errors) / len(errors)


@contextlib.contextmanager
def eight_bit_products():
    """As on a GPU. On a CPU the layers are otherwise weight-only."""
    with (
        mock.patch.object(fp8_gemm, "fp8_obstacle", lambda device: None),
        mock.patch.object(int8_gemm, "int8_obstacle", lambda device: None),
    ):
        yield


def config_of(format, product):
    """None where the format has no setting for that product."""
    if format not in ("INT8", "FP8"):
        return GGUFConfig(quant_type=format, compute=product)
    kind = INT8Config if format == "INT8" else FP8Config
    return kind(None, "none") if product == "exact" else kind() if product == format.lower() else None


@eight_bit_products()
def main(formats):
    print("| Encoder | Format | Weights | States | With INT8 products | With FP8 products |\n" + "|---" * 6 + "|")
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
                cells = []
                for product in ("exact", "int8", "fp8"):
                    if (config := config_of(format, product)) is None:
                        cells.append("")
                        continue
                    model = kind.from_pretrained(place, quantization_config=config, dtype=torch.float32)
                    cells += [f"{weight_error(model, dense):.5f}"] if product == "exact" else []
                    cells.append(f"{token_error(hidden_states(model, tokenizer), expected):.4f}")
                print(f"| {name.partition('/')[2]} | {format} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or FORMATS)
