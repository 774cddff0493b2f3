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
from typing import Any

from diffusers.utils import encode_video

from ..common.errors import InputError
from ..common.staging import staged_file
from ..pipeline.calling import accepted_by, makes_video
from ..pipeline.opening import checked_pipeline
from ..pipeline.running import Film, draw, film
from ..reporting.report import report
from . import options as flags
from .model import resolve_model
from .output import SUCCESS, check_writable, show

SUFFIXES = (".png", ".jpg", ".jpeg", ".webp")
_DEFAULT_OUT = "picture.png"
_USUAL_FPS = 16  # Wan's.


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=flags.MODEL_HELP)
    parser.add_argument("--prompt", type=flags.prompt, required=True, metavar="TEXT", help="what to draw")
    flags.add_seed(parser)
    flags.add_out(parser, "FILE", "a PNG, JPEG or WebP file, or for a video an MP4 file", default=_DEFAULT_OUT)
    parser.add_argument(
        "--fps", type=flags.positive_integer, metavar="N", help=f"of a video (default: the pipeline's, or {_USUAL_FPS})"
    )
    flags.add_quantization(parser)
    flags.add_pipeline(parser)


def _checked_out(out: Path, is_video: bool, overwrite: bool) -> Path:
    out, suffixes = (
        Path("video.mp4") if is_video and out == Path(_DEFAULT_OUT) else out,
        (".mp4",) if is_video else SUFFIXES,
    )
    if out.suffix.lower() not in suffixes:
        raise InputError(f"--out {out} must end in one of {', '.join(suffixes)}.")
    if is_video and importlib.util.find_spec("av") is None:
        raise ImportError("Writing a video needs the video extra: pip install av.")
    check_writable(out, overwrite)
    return out


def _frame_rate(pipe: Any, settings: dict[str, Any], fps: int | None) -> int:
    """A pipeline that takes a rate times its motion and sound by it, so the call and the file get the same one."""
    accepted = accepted_by(pipe)
    name = next((name for name in ("frame_rate", "fps") if name in accepted), None)
    if name is None:
        return fps or round(getattr(pipe, "fps", _USUAL_FPS))
    if fps is not None and settings.setdefault(name, fps) != fps:
        raise InputError(f"--fps and --set {name} disagree.")
    return round(settings.get(name, accepted[name].default) or _USUAL_FPS)


def run(options: Namespace) -> int:
    settings = flags.settings(options)
    resolve_model(options)
    kind = checked_pipeline(options.model, settings)
    is_video = options.out.suffix.lower() == ".mp4" if kind is None else makes_video(kind)
    if options.fps is not None and not is_video:
        raise InputError("--fps is for video, and this pipeline makes pictures.")
    out, pipe = _checked_out(options.out, is_video, options.overwrite), flags.pipeline(options, settings)
    fps = _frame_rate(pipe, settings, options.fps)
    start, call = time.perf_counter(), (pipe, options.prompt, options.seed, settings)
    frames, sound, sample_rate = film(*call) if is_video else Film([draw(*call)], None, None)
    seconds, (width, height) = time.perf_counter() - start, frames[0].size
    with staged_file(out, options.overwrite) as new:
        if is_video:
            encode_video(frames, fps, str(new), sound, sample_rate)
        else:
            (frames[0] if out.suffix.lower() in (".png", ".webp") else frames[0].convert("RGB")).save(new)

    data = {"file": str(out), "width": width, "height": height, "frames": len(frames), "seed": options.seed}
    written = f"Wrote {out} ({width}x{height}, seed {options.seed}, {seconds:.1f} s)"
    show(options, data | {"seconds": seconds, "report": report(pipe).to_dict()}, written)
    return SUCCESS
