"""Measures what each setting does to the pictures of a trained diffusion model, on a CPU.

The model is a convolutional UNet, so only its attention and time projections are quantized. 8-bit products run on
their torch references.

usage: python examples/benchmarks/measure_pictures.py [FORMAT ...]
"""

import sys
import warnings

import diffusers
import torch
from measure_error import config_of, eight_bit_products

from diffusers_omni_quant.layers import packed_layers

MODEL = "google/ddpm-cifar10-32"
FORMATS = ("INT8", "FP8", "Q8_0", "Q4_K", "Q2_K")
PICTURES, STEPS = 4, 20


def pictures(unet, seed=0, count=PICTURES):
    pipeline = diffusers.DDIMPipeline(unet, diffusers.DDIMScheduler.from_pretrained(MODEL))
    pipeline.set_progress_bar_config(disable=True)
    generator = torch.Generator().manual_seed(seed)
    return torch.from_numpy(pipeline(count, generator, num_inference_steps=STEPS, output_type="np").images)


def psnr(actual, expected):
    """The mean over the pictures."""
    return float((-10 * (actual - expected).square().flatten(1).mean(1).log10()).mean())


@eight_bit_products()
def main(formats):
    warnings.filterwarnings("ignore", ".*stays unquantized")
    dense = diffusers.UNet2DModel.from_pretrained(MODEL)
    expected = pictures(dense)
    print("| Format | Weights alone | With INT8 products | With FP8 products |\n" + "|---" * 4 + "|")
    for format in formats:
        cells = []
        for config in (config_of(format, product) for product in ("exact", "int8", "fp8")):
            if config is not None:
                unet = diffusers.UNet2DModel.from_pretrained(MODEL, quantization_config=config)
            cells.append("" if config is None else f"{psnr(pictures(unet), expected):.1f} dB")
        print(f"| {format} | {' | '.join(cells)} |", flush=True)
    packed = [layer.weight.numel() for layer in packed_layers(unet).values()]
    print(f"{len(packed)} layers are quantized, with {sum(packed) / dense.num_parameters():.0%} of the weights.")


if __name__ == "__main__":
    main(sys.argv[1:] or FORMATS)
