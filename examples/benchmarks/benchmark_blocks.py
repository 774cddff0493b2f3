"""Times the GGML block decoders and encoders on a CUDA GPU, and prints Markdown tables.

    python examples/benchmarks/benchmark_blocks.py [--sweep] [TYPE ...]

Decoding is limited by memory, so its speed is given as a share of the bandwidth of a plain copy, reads and writes
counted for both.
"""

from __future__ import annotations

import argparse
import functools
import statistics
import time
from collections.abc import Callable

import torch
from random_models import DEVICE

from diffusers_omni_quant.ggml import ENCODABLE, FORMATS, decode, decode_obstacle, decode_to_operand, encode, row_bytes
from diffusers_omni_quant.ggml.decode_kernel import launch
from diffusers_omni_quant.kernels.rows import E4M3

ROWS, COLUMNS = 55296, 6144  # FLUX.2-dev's largest matrix.
ENCODED_ROWS = 8192
MODEL_WEIGHTS = 32e9
SWEPT_TYPES = ("Q4_K", "Q6_K", "Q8_0")
SWEPT_SETTINGS = ((2048, 4), (4096, 2), (4096, 4), (4096, 8), (8192, 4), (8192, 8), (16384, 8))


def seconds(function: Callable[[], object], calls: int = 10, repeats: int = 3) -> float:
    """The median time of one call. Several calls are queued at once, which hides the time that a launch takes."""
    function()
    samples = []
    for _ in range(repeats):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            function()
        torch.cuda.synchronize()
        samples.append((time.perf_counter() - start) / calls)
    return statistics.median(samples)


def copy_bandwidth() -> float:
    source = random_bytes(ROWS, 2 * COLUMNS)
    return 2 * source.nbytes / seconds(functools.partial(torch.empty_like(source).copy_, source))


def random_bytes(rows: int, columns: int) -> torch.Tensor:
    """Any bytes are blocks, and the decoders take the same time whatever values result."""
    return torch.randint(0, 256, (rows, columns), dtype=torch.uint8, device=DEVICE)


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_heading(*cells: str) -> None:
    print()
    print_row(*cells)
    print_row(*["---"] * len(cells))


def print_types(ggml_types: list[str], has_fp8: bool) -> None:
    bandwidth = copy_bandwidth()
    print(f"{torch.cuda.get_device_name()}: a copy moves {bandwidth / 1e12:.2f} TB/s. Decoding {ROWS} x {COLUMNS}.")
    print_heading(
        "Type",
        "Bits",
        "To BF16, ms",
        "Of copy",
        "To FP8, ms",
        "Of copy",
        "To INT8, ms",
        "Of copy",
        "Encoding 32B weights, s",
    )
    row_scale = torch.ones(ROWS, device=DEVICE)
    weight = 0.02 * torch.randn(ENCODED_ROWS, COLUMNS, dtype=torch.bfloat16, device=DEVICE)

    def decoding_cells(packed: torch.Tensor, function: Callable[[], torch.Tensor]) -> list[str]:
        elapsed = seconds(function)
        return [f"{elapsed * 1e3:.3f}", f"{(packed.nbytes + function().nbytes) / elapsed / bandwidth:.0%}"]

    for name in ggml_types:
        packed = random_bytes(ROWS, row_bytes(name, COLUMNS))
        to_bf16 = decoding_cells(packed, functools.partial(decode, packed, name, torch.bfloat16))
        to_int8 = decoding_cells(packed, functools.partial(decode_to_operand, packed, name, row_scale, torch.int8, 256))
        to_fp8, encoding = ["", ""], ""
        if has_fp8:
            to_fp8 = decoding_cells(packed, functools.partial(decode_to_operand, packed, name, row_scale, *E4M3))
        if name in ENCODABLE:
            elapsed = seconds(functools.partial(encode, weight, name), calls=1)
            encoding = f"{elapsed * MODEL_WEIGHTS / weight.numel():.0f}"
        in_torch = decode_obstacle(name, DEVICE) or (has_fp8 and decode_obstacle(name, DEVICE, to_operand=True))
        label = f"{name} (torch)" if in_torch else name
        print_row(label, f"{8 * packed.shape[1] / COLUMNS:.2f}", *to_bf16, *to_fp8, *to_int8, encoding)


def print_sweep() -> None:
    """To BF16 only: the tile of a decoder to FP8 follows from its number of warps."""
    print_heading("Milliseconds by tile, warps", *(f"{tile}, {warps}" for tile, warps in SWEPT_SETTINGS))
    out = torch.empty(ROWS, COLUMNS, dtype=torch.bfloat16, device=DEVICE)
    for name in SWEPT_TYPES:
        arguments = (random_bytes(ROWS, row_bytes(name, COLUMNS)), FORMATS[name], out, None, 1)
        times = [seconds(functools.partial(launch, *arguments, *setting)) for setting in SWEPT_SETTINGS]
        print_row(name, *(f"{elapsed * 1e3:.3f}" for elapsed in times))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("types", nargs="*", metavar="TYPE", help="block types to time (default: all)")
    parser.add_argument("--sweep", action="store_true", help="also try other tile sizes and warp counts")
    arguments = parser.parse_args()
    if unknown := set(arguments.types) - set(FORMATS):
        parser.error(f"unknown type {min(unknown)}; choose from {', '.join(FORMATS)}")
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA GPU")
    has_fp8 = torch.cuda.get_device_capability() >= (8, 9)
    print_types(arguments.types or list(FORMATS), has_fp8)
    if arguments.sweep:
        print_sweep()


if __name__ == "__main__":
    main()
