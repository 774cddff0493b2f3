"""Make a picture with any text-to-image pipeline.

  omni-quant generate black-forest-labs/FLUX.2-dev --prompt "a fox in snow" --quantization fp8
  omni-quant generate black-forest-labs/FLUX.2-dev --prompt "a fox in snow" \\
      --quantization gguf --gguf-model unsloth/FLUX.2-dev-GGUF:Q4_K_M --offload model
"""

from __future__ import annotations

import time
from argparse import ArgumentParser, Namespace

from ..errors import InputError
from ..quality.pipelines import draw
from ..report import report
from . import options as flags
from .output import SUCCESS, check_writable, show

SUFFIXES = (".png", ".jpg", ".jpeg", ".webp")


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=flags.MODEL_HELP)
    parser.add_argument("--prompt", required=True, metavar="TEXT", help="what to draw")
    flags.add_seed(parser)
    flags.add_out(parser, "FILE", "a PNG, JPEG or WebP file", default="picture.png")
    flags.add_quantization(parser)
    flags.add_pipeline(parser)


def run(options: Namespace) -> int:
    if options.out.suffix.lower() not in SUFFIXES:
        raise InputError(f"--out {options.out} must end in one of {', '.join(SUFFIXES)}.")
    check_writable(options.out, options.overwrite)
    pipe = flags.pipeline(options)
    start = time.perf_counter()
    image = draw(pipe, options.prompt, options.seed, flags.settings(options))
    seconds = time.perf_counter() - start
    options.out.parent.mkdir(parents=True, exist_ok=True)
    image.save(options.out)

    data = {"file": str(options.out), "width": image.width, "height": image.height, "seed": options.seed}
    written = f"Wrote {options.out} ({image.width}x{image.height}, seed {options.seed}, {seconds:.1f} s)"
    show(options, data | {"seconds": seconds, "report": report(pipe).to_dict()}, written)
    return SUCCESS
