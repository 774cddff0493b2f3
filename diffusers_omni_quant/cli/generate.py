"""Make pictures or videos with any pipeline that takes a prompt.

  omni-quant generate black-forest-labs/FLUX.2-dev --prompt "a fox in snow" --quantization fp8
  omni-quant generate black-forest-labs/FLUX.2-dev --prompt "a fox in snow" \\
      --quantization gguf --gguf-model unsloth/FLUX.2-dev-GGUF:Q4_K_M
  omni-quant generate Qwen/Qwen-Image-Edit --image fox.png --prompt "make it night" --quantization auto
  omni-quant generate Qwen/Qwen-Image --prompts-file prompts.txt --count 2 --out pictures
  omni-quant generate Qwen/Qwen-Image --like pictures/001-a-fox-0.png --steps 50
"""

from __future__ import annotations

import functools
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from diffusers.utils import encode_video
from PIL.Image import Image
from PIL.PngImagePlugin import PngInfo

from ..common.errors import InputError
from ..pipeline.calling import accepted_by, makes_video
from ..pipeline.opening import checked_pipeline
from ..pipeline.running import SEED_LIMIT, Film, draw, film
from ..reporting.report import report, why_attention_is_unused
from . import like, metadata, results
from . import options as flags
from .model import resolve_model
from .output import SUCCESS, complain, show

MOST_CALLS = 100_000
_USUAL_FPS = 16  # Wan's.


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=flags.MODEL_HELP)
    flags.add_prompts(parser)
    flags.add_seed(parser)
    parser.add_argument(
        "--count", type=flags.positive_integer, default=1, metavar="N", help="seeds for each prompt, from --seed on"
    )
    parser.add_argument(
        "--like", type=flags.path, metavar="PICTURE", help="take the prompt, seed and settings from this PNG"
    )
    flags.add_out(parser, "PATH", "a folder, or for one result a PNG, JPEG, WebP or MP4 file", required=False)
    parser.add_argument("--no-metadata", action="store_true", help="keep the prompt and settings out of a PNG")
    parser.add_argument(
        "--fps", type=flags.positive_integer, metavar="N", help=f"of a video (default: the pipeline's, or {_USUAL_FPS})"
    )
    flags.add_quantization(parser)
    flags.add_pipeline(parser)
    parser.set_defaults(seed=None, dtype=None)  # So that --like can tell whether they were given.


def _calls(prompts: list[str], first_seed: int, count: int) -> list[tuple[str, int]]:
    if not prompts:
        raise InputError("Give --prompt, --prompts-file or --like.")
    if len(prompts) * count > MOST_CALLS:
        raise InputError(
            f"The prompts and --count make {len(prompts) * count:,} results, and the limit is {MOST_CALLS:,}."
        )
    if first_seed + count > SEED_LIMIT:
        raise InputError("--seed and --count go past the last seed, 2**63 - 1.")
    return [(prompt, first_seed + offset) for prompt in prompts for offset in range(count)]


def _frame_rate(pipe: Any, settings: dict[str, Any], fps: int | None) -> int:
    """A pipeline that takes a rate times its motion and sound by it, so the call and the file get the same one."""
    accepted = accepted_by(pipe)
    name = next((name for name in ("frame_rate", "fps") if name in accepted), None)
    if name is None:
        return fps or round(getattr(pipe, "fps", _USUAL_FPS))
    if fps is not None and settings.setdefault(name, fps) != fps:
        raise InputError(f"--fps and --set {name} disagree.")
    return round(settings.get(name, accepted[name].default) or _USUAL_FPS)


def _save_picture(picture: Image, text: PngInfo | None, path: Path) -> None:
    (picture if path.suffix.lower() in (".png", ".webp") else picture.convert("RGB")).save(path, pnginfo=text)


def _save_video(video: Film, fps: int, path: Path) -> None:
    encode_video(video.frames, fps, str(path), video.sound, video.sample_rate)


def _made(
    pipe: Any, prompt: str, seed: int, settings: dict[str, Any], fps: int | None, record: dict[str, Any] | None
) -> Iterator[tuple[list[Image], Callable[[Path], None]]]:
    """The frames of each result of one call, and what writes it. Only a video has `fps`."""
    if fps is not None:
        for video in film(pipe, prompt, seed, settings):
            yield video.frames, functools.partial(_save_video, video, fps)
        return
    for picture in draw(pipe, prompt, seed, settings):
        text = None if record is None else metadata.png_text(record | {"prompt": prompt, "seed": seed}, picture, pipe)
        yield [picture], functools.partial(_save_picture, picture, text)


def _wrote(result: dict[str, Any]) -> str:
    return "Wrote {file} ({width}x{height}, seed {seed}, {seconds:.1f} s)".format(**result)


def run(options: Namespace) -> int:
    prompts, settings = flags.prompts(options), flags.settings(options)
    earlier = None if options.like is None else like.read_record(options.like)
    resolve_model(options)
    if earlier is not None:
        prompts, settings = prompts or [earlier["prompt"]], like.follow(earlier, options, settings)
    options.dtype = options.dtype or flags.USUAL_DTYPE
    calls, kind = _calls(prompts, options.seed or 0, options.count), checked_pipeline(options.model, settings)
    is_video = str(options.out).lower().endswith(results.VIDEO_SUFFIX) if kind is None else makes_video(kind)
    if options.fps is not None and not is_video:
        raise InputError("--fps is for video, and this pipeline makes pictures.")
    paths, pipe = results.paths_for(calls, options.out, is_video, options.overwrite), flags.pipeline(options, settings)
    fps = _frame_rate(pipe, settings, options.fps) if is_video else None
    record = None if options.no_metadata else metadata.describe(options, settings, pipe)

    written: list[dict[str, Any]] = []
    for done, ((prompt, seed), path) in enumerate(zip(calls, paths, strict=True), 1):
        start = time.perf_counter()
        made, seconds = list(_made(pipe, prompt, seed, settings, fps, record)), time.perf_counter() - start
        for number, (frames, save) in enumerate(made, 1):
            file, (width, height) = results.write(path, number, options.overwrite, save), frames[0].size
            sizes = {"width": width, "height": height, "frames": len(frames)}
            written.append({"file": str(file), **sizes, "prompt": prompt, "seed": seed, "seconds": seconds})
            if len(calls) > 1:
                complain(f"[{done}/{len(calls)}] {_wrote(written[-1])}")
    if unused := why_attention_is_unused(pipe):
        complain(unused)
    lines = [f"Wrote {len(written)} files into {paths[0].parent}"] if len(calls) > 1 else map(_wrote, written)
    show(options, written[0] | {"results": written, "report": report(pipe).to_dict()}, *lines)
    return SUCCESS
