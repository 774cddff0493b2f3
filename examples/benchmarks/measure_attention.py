"""Measures the error of 8-bit attention on trained models, on a CPU, with the kernel's torch reference.

usage: python examples/benchmarks/measure_attention.py [PHOTOGRAPH]

With a photograph, it measures sparse attention on dinov2-small's 4096 tokens of that instead.
"""

import random
import sys
from pathlib import Path
from unittest import mock

import diffusers
import shapes
import torch
import transformers
from measure_error import PROMPTS, SMOL
from measure_pictures import psnr
from PIL import Image
from torch.nn import functional

from diffusers_omni_quant import miniature
from diffusers_omni_quant.kernels.attention import int8_attention, operands, regroup, routing

VALUE_DTYPES = {"E4M3": torch.float8_e4m3fn, "float16": torch.float16}
PICTURE = Path(__file__).parents[2] / "docs/images/demo.png"
exact_attention = functional.scaled_dot_product_attention


def eight_bit(query, key, value, value_dtype):
    """Takes [batch, heads, tokens, head size]. Smaller heads than 64, as the miniature's are, are padded with zeros."""
    size = query.shape[3]
    padded = (functional.pad(x.transpose(1, 2), (0, 64 - size)) for x in (query * (64 / size) ** 0.5, key, value))
    return int8_attention(*padded, None, value_dtype)[..., :size].transpose(1, 2)


def captured(model, **call):
    with mock.patch.object(functional, "scaled_dot_product_attention", side_effect=exact_attention) as attention:
        model(**call)
    return [each.args[:3] for each in attention.call_args_list]


def trained_tensors():
    """Each layer's queries, keys and values."""
    tokens = transformers.AutoTokenizer.from_pretrained(SMOL)(" ".join(PROMPTS), return_tensors="pt")
    yield "SmolLM2-135M", captured(transformers.AutoModel.from_pretrained(SMOL, dtype=torch.float32), **tokens)
    yield "dinov2-small", dinov2_tensors(PICTURE, 448)


def dinov2_tensors(file, side):
    picture = Image.open(file).convert("RGB").resize((side, side))
    pixels = torch.tensor(bytearray(picture.tobytes())).view(1, side, side, 3).permute(0, 3, 1, 2) / 58 - 2
    return captured(transformers.AutoModel.from_pretrained("facebook/dinov2-small"), pixel_values=pixels)


def sparse_errors(query, key, value, density=0.2):
    """Of one head's [tokens, head size], by the package's order and blocks: unrounded, and as the kernel rounds."""
    expected, tensors = exact_attention(query, key, value), [x[None, :, None] for x in (query, key, value)]
    video, routed = torch.ones(1, len(query), dtype=torch.bool), torch.tensor([len(query)])
    order = regroup(*tensors[:2], video)
    rounded = int8_attention(*tensors, None, torch.float8_e4m3fn, None, order, routed, density)[0, :, 0]
    query, key, value = (x[order[0, 0]] for x in (query, key, value))
    query_means, key_means, value_means = (x.unflatten(0, (-1, operands.BLOCK)).mean(1) for x in (query, key, value))
    exact = routing.reference((query_means @ key_means.T)[None, None], routed, len(query), density)[0, 0]
    weights = torch.cat([exact.repeat_interleave(operands.BLOCK, 1), ~exact * float(operands.BLOCK)], 1)
    biases = weights.log().repeat_interleave(operands.BLOCK, 0)
    unrounded = exact_attention(query, torch.cat([key, key_means]), torch.cat([value, value_means]), biases)
    return [float((x - expected).norm() / expected.norm()) for x in (unrounded[order[0, 0].argsort()], rounded)]


def least_cosine(layers, value_dtype):
    pairs = ((eight_bit(*layer, value_dtype), exact_attention(*layer, enable_gqa=True)) for layer in layers)
    return min(float(torch.cosine_similarity(ours.flatten(), exact.flatten(), 0)) for ours, exact in pairs)


def miniature_psnr():
    pipe = diffusers.DiffusionPipeline.from_pretrained(miniature.PATH, dtype=torch.float32)
    pipe.set_progress_bar_config(disable=True)
    prompts = random.Random(0).sample(shapes.captions()[: len(shapes.SCENES)], 16)
    call = {"prompt_embeds": pipe.encode_prompt(prompts)[0], "output_type": "pt", **miniature.SETTINGS}

    def pictures(value_dtype):
        def attention(*_, query, key, value, **__):
            return eight_bit(query, key, value, value_dtype) if value_dtype else exact_attention(query, key, value)

        # The VAE's attention is given by position, and stays exact.
        def either(*args, **kwargs):
            return exact_attention(*args, **kwargs) if args else attention(**kwargs)

        with mock.patch.object(functional, "scaled_dot_product_attention", either):
            return pipe(generator=torch.Generator().manual_seed(0), **call).images

    expected = pictures(None)
    return [psnr(pictures(dtype), expected) for dtype in VALUE_DTYPES.values()]


@torch.no_grad()
def main():
    if len(sys.argv) > 1:
        layers = dinov2_tensors(sys.argv[1], 896)[2::3]
        errors = [sparse_errors(*(x[0, head, 1:] for x in layer)) for layer in layers for head in (0, 3)]
        print("Mean relative error: {:.4f}, and in 8 bits {:.4f}".format(*torch.tensor(errors).mean(0)))
        return
    print("| Values in |", " | ".join(VALUE_DTYPES), "|")
    for name, layers in trained_tensors():
        print(f"| {name} |", " | ".join(f"{least_cosine(layers, dtype):.5f}" for dtype in VALUE_DTYPES.values()), "|")
    print("| The miniature's pictures |", " | ".join(f"{each:.1f} dB" for each in miniature_psnr()), "|")


if __name__ == "__main__":
    main()
