"""Times VAEs at their real sizes, stock and fused, on a CUDA GPU, with random weights.

    python examples/benchmarks/benchmark_vae.py flux2 qwen-image wan

Each row has both times, the speed, both peaks beyond the weights, and both errors against the stock VAE in float32.
The errors are taken on a corner of the input.
"""

import argparse
import copy
import statistics
import time
from collections.abc import Callable
from typing import Any

import diffusers
import torch
from random_models import DEVICE

from diffusers_omni_quant import report
from diffusers_omni_quant.fusion.vae import fuse_vae

# Each one's class, and the shape of its latents.
VAES = {
    "flux2": ("AutoencoderKLFlux2", (32, 128, 128)),
    "qwen-image": ("AutoencoderKLQwenImage", (16, 1, 128, 128)),
    "qwen-image-2.1": ("AutoencoderKLQwenImage21", (64, 1, 64, 64)),
    "wan": ("AutoencoderKLWan", (16, 21, 60, 104)),
    "ltx2": ("AutoencoderKLLTX2Video", (128, 16, 16, 24)),
    "minimax-h3": ("AutoencoderKLMiniMaxH3", (24, 22, 30, 52)),
}


def build(name: str, dtype: torch.dtype = torch.bfloat16, **config: Any) -> Any:
    """The modules that `from_pretrained` would keep in float32 stay so."""
    torch.manual_seed(0)
    with torch.device(DEVICE):
        vae = getattr(diffusers, VAES[name][0])(**config).eval()
    for key, parameter in vae.named_parameters():
        if key.endswith(("scale1", "scale2")):  # They start as zeros, which would hide the blocks' errors.
            parameter.data.fill_(0.1)
        if not set(key.split(".")) & set(vae._keep_in_fp32_modules or ()):
            parameter.data = parameter.data.to(dtype)
    return vae


def decode(vae: Any, latents: torch.Tensor) -> torch.Tensor:
    return vae.decode(latents).sample


def encode(vae: Any, picture: torch.Tensor) -> torch.Tensor:
    return vae.encode(picture).latent_dist.mode()


def measure(call: Callable[[], Any], repeats: int) -> tuple[float, float]:
    """Milliseconds, and the peak in GiB."""
    times = []
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    for _ in range(repeats):
        torch.cuda.synchronize()
        start = time.perf_counter()
        call()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e3, (torch.cuda.max_memory_allocated() - before) / 2**30


@torch.no_grad()
def compare(label: str, stock: Any, latents: torch.Tensor, repeats: int) -> None:
    fused, exact = copy.deepcopy(stock), torch.nn.Module.float(copy.deepcopy(stock))
    fuse_vae(fused)
    given, corner = latents, latents[..., :16, :16]
    corner = corner[:, :, :7] if corner.ndim == 5 else corner
    for way in (decode, encode):
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            expected = way(exact, corner.float())
        errors = [float((way(vae, corner) - expected).norm() / expected.norm()) for vae in (stock, fused)]
        result = [way(vae, given) for vae in (stock, fused)][1]
        (slow, high), (fast, low) = (measure(lambda v=v, w=way, x=given: w(v, x), repeats) for v in (stock, fused))
        print(
            f"| {label} | {way.__name__} {tuple(given.shape)} | {slow:.1f} ms | {fast:.1f} ms | {slow / fast:.2f} "
            f"| {high:.2f} GiB | {low:.2f} GiB | {errors[0]:.2e} | {errors[1]:.2e} |",
            flush=True,
        )
        given, corner = result.to(latents.dtype), expected.to(latents.dtype)
    print("    ran as:", {(block.fused, block.note) for block in report(fused).components["model"].blocks})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("vaes", nargs="+", choices=VAES)
    parser.add_argument("--float32", action="store_true")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA GPU")
    dtype = torch.float32 if arguments.float32 else torch.bfloat16
    for name in arguments.vaes:
        compare(name, build(name, dtype), torch.randn(1, *VAES[name][1]).to(DEVICE, dtype), arguments.repeats)


if __name__ == "__main__":
    main()
