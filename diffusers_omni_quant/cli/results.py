"""Where the pictures and videos of `generate` go."""

from __future__ import annotations

import importlib.util
import itertools
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from ..common.errors import InputError
from ..common.staging import staged_file
from .output import check_writable

PICTURE_SUFFIXES, VIDEO_SUFFIX = (".png", ".jpg", ".jpeg", ".webp"), ".mp4"
_LONGEST_SLUG = 48  # At four bytes a letter, a name stays within the usual 255.


def paths_for(calls: Sequence[tuple[str, int]], out: Path | None, is_video: bool, overwrite: bool) -> list[Path]:
    """A free path for each prompt and seed."""
    suffixes, kind = ((VIDEO_SUFFIX,), "video") if is_video else (PICTURE_SUFFIXES, "picture")
    out = out or Path(f"{kind}s" if len(calls) > 1 else kind + suffixes[0])
    if len(calls) > 1 and out.suffix.lower() in (*PICTURE_SUFFIXES, VIDEO_SUFFIX) and not out.is_dir():
        raise InputError(f"--out {out} is one file, and there will be {len(calls)}. Name a folder.")
    if len(calls) > 1 or out.is_dir() or not out.suffix:
        digits = max(3, len(str(len(calls))))
        paths = [out / f"{n:0{digits}}-{_slug(text)}-{seed}{suffixes[0]}" for n, (text, seed) in enumerate(calls, 1)]
    elif out.suffix.lower() in suffixes:
        paths = [out]
    else:
        raise InputError(f"--out {out} must end in one of {', '.join(suffixes)}, or be a folder that exists.")
    if is_video and importlib.util.find_spec("av") is None:
        raise ImportError("Writing a video needs the video extra: pip install av.")
    for path in paths:
        check_writable(path, overwrite)
    return paths


def _slug(prompt: str) -> str:
    return re.sub(r"[\W_]+", "-", prompt.lower()).strip("-")[:_LONGEST_SLUG].rstrip("-") or "prompt"


def write(path: Path, number: int, overwrite: bool, save: Callable[[Path], None]) -> Path:
    """A call's `number`th result. It is made already, so a name that is taken costs it only that name."""
    for attempt in itertools.count(number):
        target = path if attempt == 1 else path.with_stem(f"{path.stem}-{attempt}")
        try:
            with staged_file(target, overwrite) as new:
                save(new)
            break
        except (FileExistsError, IsADirectoryError):
            if not os.path.lexists(target):
                raise
    return target
