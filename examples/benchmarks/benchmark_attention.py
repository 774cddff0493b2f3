"""Times one call of 8-bit attention, its rounding included, beside torch's default, on a CUDA GPU.

python examples/benchmarks/benchmark_attention.py 4608 33000

E4M3 takes Hopper's form where there is one, and float16 always the portable form. Random keys have nothing to skip, so
the cosine of sparse attention says nothing of a model's.
"""

import argparse
import functools

import torch
from benchmark_blocks import print_heading, print_row, seconds
from measure_attention import VALUE_DTYPES, exact_attention
from random_models import DEVICE

from diffusers_omni_quant.kernels.attention import int8_attention, sparse_attention

HEADS, HEAD_SIZE = 40, 128  # Wan 14B's.


def measure(tokens: int) -> None:
    tensors = torch.randn(3, 1, tokens, HEADS, HEAD_SIZE, device=DEVICE, dtype=torch.bfloat16)
    host = functools.partial(exact_attention, *tensors.transpose(2, 3))
    baseline, expected = seconds(host, calls=3), host().transpose(1, 2).flatten().float()
    video = torch.ones(1, tokens, dtype=torch.bool, device=DEVICE)
    forms = {name: functools.partial(int8_attention, *tensors, None, dtype) for name, dtype in VALUE_DTYPES.items()}
    for name, dtype in VALUE_DTYPES.items():
        forms[f"{name}, sparse"] = functools.partial(sparse_attention, *tensors, None, dtype, None, video, 0.2)
    for name, ours in forms.items():
        elapsed, cosine = seconds(ours, calls=3), torch.cosine_similarity(ours().flatten().float(), expected, 0)
        path = int8_attention.obstacle(tensors.device) or "kernel"
        print_row(tokens, name, f"{elapsed * 1e3:.2f}", f"{baseline / elapsed:.2f}", f"{cosine:.4f}", path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tokens", nargs="+", type=int)
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA GPU")
    print_heading("Tokens", "Values", "ms", "Speed", "Cosine", "Ran as")
    for tokens in arguments.tokens:
        measure(tokens)


if __name__ == "__main__":
    main()
