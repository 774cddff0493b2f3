"""`--like`. A picture may come from anyone, so it gives call arguments and quantization settings, and never a file."""

from __future__ import annotations

import json
import math
from argparse import Namespace
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..common.errors import InputError
from ..common.strict_json import parse_json
from ..pipeline.arguments import check_text
from ..pipeline.calling import open_picture
from ..pipeline.running import SEED_LIMIT
from ..planning.spec import with_files
from . import options as flags
from .metadata import FILE_KEYS, KEY, VERSION, is_portable, loras_of, public_name, quantization_and_files, without_files
from .output import complain

_TYPES = {"prompt": str, "seed": int, "dtype": str, "model": str}
_TYPES |= {"call": dict, "quantization": dict, "files": dict, "inputs": list, "loras": list}


def read_record(path: Path) -> dict[str, Any]:
    with open_picture(path) as picture:
        text = picture.info.get(KEY)
    if not isinstance(text, str):
        raise InputError(f"{path} holds no settings. Only a PNG that `omni-quant generate` wrote does.")
    record = parse_json(text, f"the settings in {path}")
    if not isinstance(record, dict) or record.get("version") != VERSION:
        raise InputError(f"{path} holds its settings in a form that this release does not know. Try a newer one.")
    if damaged := next(_damaged(record), None):
        raise InputError(f"The settings in {path} are damaged, at {damaged!r}.")
    check_text(record["prompt"], f"The prompt in {path}")
    return record


def _damaged(record: dict[str, Any]) -> Iterator[str]:
    yield from (key for key, kind in _TYPES.items() if type(record.get(key)) is not kind)
    if not 0 <= record["seed"] < SEED_LIMIT:
        yield "seed"
    if record["dtype"] not in flags.DTYPES:
        yield "dtype"
    yield from (name for name, entry in record["quantization"].items() if not isinstance(entry, str | dict | None))
    for lora in record["loras"]:
        if not (isinstance(lora, dict) and type(lora.get("scale")) in (int, float) and math.isfinite(lora["scale"])):
            yield "loras"


def follow(record: dict[str, Any], options: Namespace, call: dict[str, Any]) -> dict[str, Any]:
    """Fills in the flags that are not given, and returns the call's arguments."""
    options.seed = record["seed"] if options.seed is None else options.seed
    options.dtype = options.dtype or record["dtype"]
    if options.lora and options.lora_scale is None:
        scales = defaultdict(list)  # Trainers give all their files one name, so those pair up in their order.
        for lora in record["loras"]:
            scales[_label(lora)].append(lora["scale"])
        options.lora_scale = [(scales[_label(lora)] or [1.0]).pop(0) for lora in loras_of(options)]
    if not options.specs and options.gguf_model is None:
        entries = _quantization(record, dict(options.file))
        options.specs, options.file = [json.dumps(entries)] if any(entries.values()) else [], []
    usable = {n: value for n, value in record["call"].items() if is_portable(n, value) and n not in flags.RESERVED}
    if lacking := list(_lacking(record, options, usable | call)):
        complain(f"{options.like} was made with {'; '.join(lacking)}. The flags do not give that, so this may differ.")
    return usable | call


def _quantization(record: dict[str, Any], files: dict[str, str]) -> dict[str, Any]:
    """The picture's settings, with the files of the flags."""
    entries: dict[str, Any] = {}
    for name, given in record["quantization"].items():
        # As a method, text is never taken for a reference.
        entry = without_files(given) if isinstance(given, dict) else {"method": given}
        method = str(entry.get("method", entry.get("quant_method"))).strip().lower().removeprefix("omni_")
        if name in files and method == "gguf":
            entries[name] = entry | {"weights": files.pop(name)}
        elif (
            name not in record["files"]
            or name in files
            or method not in ("gguf", "auto", "none")
            or "quant_type" in entry
        ):
            entries[name] = None if method == "none" else entry
    return with_files(entries, files)


def _label(lora: dict[str, Any]) -> str:
    return f"{lora['expert']}={lora.get('name')}" if lora.get("expert") else str(lora.get("name"))


def _lacking(record: dict[str, Any], options: Namespace, call: dict[str, Any]) -> Iterator[str]:
    def differs(name: Any, own: str) -> bool:
        """A download of a repository's file is the same file."""
        return str(name).rpartition("/")[2] != own.rpartition("/")[2]

    if differs(record["model"], public_name(options.model)):
        yield f"the model {record['model']}"
    files, loras = quantization_and_files(options)[1], Counter(map(_label, loras_of(options)))
    entries = {name: entry for name, entry in record["quantization"].items() if isinstance(entry, dict)}
    stray = {name: value for name, entry in entries.items() for key, value in entry.items() if key.lower() in FILE_KEYS}
    for name, file in (stray | record["files"]).items():
        if differs(file, files.get(name, "")):
            yield f"--file {name}={file}"
    yield from (f"--lora {label}" for label in (Counter(map(_label, record["loras"])) - loras).elements())
    yield from (f"its own {name}" for name in map(str, [*record["inputs"], *record["call"]]) if name not in call)
