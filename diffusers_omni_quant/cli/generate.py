"""Make a picture or a video with any pipeline that takes a prompt.

  omni-quant generate black-forest-labs/FLUX.2-dev --prompt "a fox in snow" --quantization fp8
  omni-quant generate black-forest-labs/FLUX.2-dev --prompt "a fox in snow" \\
      --quantization gguf --gguf-model unsloth/FLUX.2-dev-GGUF:Q4_K_M
  omni-quant generate Qwen/Qwen-Image-Edit --image fox.png --prompt "make it night" --quantization auto
"""

from __future__ import annotations

import importlib.util
import time
from argparse import ArgumentParser, Namespace
from pathlib import Path

from diffusers.utils import export_to_video

from ..errors import InputError
from ..quality.calling import makes_video
from ..quality.pipelines import draw, film
from ..report import report
from . import options as flags
from .output import SUCCESS, check_writable, show

SUFFIXES = (".png", ".jpg", ".jpeg", ".webp")
_DEFAULT_OUT = "picture.png"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=flags.MODEL_HELP)
    parser.add_argument("--prompt", required=True, metavar="TEXT", help="what to draw")
    flags.add_seed(parser)
    flags.add_out(parser, "FILE", "a PNG, JPEG or WebP file, or for a video an MP4 file", default=_DEFAULT_OUT)
    parser.add_argument("--frames", dest="num_frames", type=flags.positive_integer, metavar="N", help="of a video")
    parser.add_argument("--fps", type=flags.positive_integer, default=16, metavar="N", help="of its file (default: 16)")
    flags.add_dtype(parser)
    flags.add_quantization(parser)
    flags.add_pipeline(parser)


def _checked_out(out: Path, is_video: bool, overwrite: bool) -> Path:
    out, suffixes = (
        Path("video.mp4") if is_video and out == Path(_DEFAULT_OUT) else out,
        (".mp4",) if is_video else SUFFIXES,
    )
    if out.suffix.lower() not in suffixes:
        raise InputError(f"--out {out} must end in one of {', '.join(suffixes)}.")
    if is_video and not all(map(importlib.util.find_spec, ("imageio", "imageio_ffmpeg"))):
        raise ImportError("Writing a video needs the video extra: pip install imageio imageio-ffmpeg.")
    check_writable(out, overwrite)
    return out


def run(options: Namespace) -> int:
    settings = flags.settings(options)
    kind = flags.checked_class(options, settings)
    is_video = options.out.suffix.lower() == ".mp4" if kind is None else makes_video(kind)
    out, pipe = _checked_out(options.out, is_video, options.overwrite), flags.pipeline(options)
    start, call = time.perf_counter(), (pipe, options.prompt, options.seed, settings)
    frames = film(*call) if is_video else [draw(*call)]
    seconds, (width, height) = time.perf_counter() - start, frames[0].size
    out.parent.mkdir(parents=True, exist_ok=True)
    if is_video:
        export_to_video(frames, str(out.absolute()), fps=options.fps)
    else:
        frames[0].save(out)

    data = {"file": str(out), "width": width, "height": height, "frames": len(frames), "seed": options.seed}
    written = f"Wrote {out} ({width}x{height}, seed {options.seed}, {seconds:.1f} s)"
    show(options, data | {"seconds": seconds, "report": report(pipe).to_dict()}, written)
    return SUCCESS
