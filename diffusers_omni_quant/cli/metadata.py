"""What a PNG says of how it was made: as JSON for `--like`, and as the `parameters` text that picture sites read."""

from __future__ import annotations

import json
import re
from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from PIL.Image import Image
from PIL.PngImagePlugin import PngInfo

from ..hosts.models import config_of, models_of
from ..pipeline.calling import accepted_by
from ..pipeline.loras import scaled_loras
from ..planning.configs import AutoConfig, BaseConfig, GGUFConfig, last_part
from ..planning.spec import component_config, with_files
from . import options as flags

KEY, VERSION = "omni_quant", 1
FILE_KEYS = GGUFConfig.references
_ON_THE_HUB = re.compile(r"\w[\w.-]*/[\w./:-]+", re.ASCII)
_PROSE = re.compile(r".*(prompt|message|caption)(_\d)?")
_WORD = re.compile(r"[\w -]{0,32}", re.ASCII)
_MAY_LOAD = re.compile(r"image|video|audio|mask|reference|path|file|url|dir|folder|repo|model|lora|adapter|token|key")


def public_name(reference: Any) -> str:
    """A name on the Hub whole. Of a path only its end, and of a URL no query."""
    text = str(reference).strip()
    if _ON_THE_HUB.fullmatch(text) and not Path(text.partition("/")[0]).exists():
        return text
    return Path(text).resolve().name if text.rstrip("/").endswith(".") else last_part(text)


def is_portable(name: str, value: Any) -> bool:
    """Whether a call's argument is plain data that cannot be a path, a URL or a token. Some pipelines open those."""
    if isinstance(value, list):
        return all(is_portable(name, item) for item in value)
    if isinstance(value, dict):
        return all(_WORD.fullmatch(key) and is_portable(f"{name} {key}", item) for key, item in value.items())
    if isinstance(value, str):
        return not _MAY_LOAD.search(name.lower()) and bool(_PROSE.fullmatch(name) or _WORD.fullmatch(value))
    return isinstance(value, int | float | None)


def quantization_and_files(options: Namespace) -> tuple[dict[str, Any], dict[str, str]]:
    """The flags' settings by component with no file in them, and the names of those files."""
    entries, files = with_files(flags.single_spec(options), dict(options.file)), {}
    for name, entry in list(entries.items()):
        if (config := component_config(entry)) is None or config.source is None:
            continue
        del entries[name]
        component = "transformer" if name == "default" else name
        files[component] = public_name(config.source)
        entries[component] = without_files(entry) if isinstance(entry, Mapping) else {"method": "auto"}
    return entries, files


def without_files(entry: Mapping[str, Any]) -> dict[str, Any]:
    return {key.lower(): value for key, value in entry.items() if key.lower() not in (*FILE_KEYS, "cache")}


def _as_chosen(entries: dict[str, Any], files: Mapping[str, str], pipe: Any) -> dict[str, Any]:
    """What "auto" came to, since another machine may choose otherwise."""
    kept = {n: e for n, e in entries.items() if n in files or not isinstance(component_config(e), AutoConfig)}
    for name, model in models_of(pipe).items() if len(kept) < len(entries) else ():
        if name not in kept and isinstance(config := config_of(model), BaseConfig):
            arguments = {key: value for key in config.arguments() if (value := getattr(config, key, None)) is not None}
            kept[name] = {"method": config.quant_method.removeprefix("omni_")} | without_files(arguments)
    return kept


def loras_of(options: Namespace) -> list[dict[str, Any]]:
    given = flags.lora(options)
    loras = scaled_loras(given["lora"], given["lora_scale"])
    return [{"name": public_name(lora.source), "scale": lora.scale, "expert": lora.expert} for lora in loras]


def describe(options: Namespace, call: Mapping[str, Any], pipe: Any) -> dict[str, Any]:
    """What all the pictures of one command share."""
    entries, files = quantization_and_files(options)
    portable = {name: value for name, value in call.items() if is_portable(name, value)}
    return {
        "version": VERSION,
        "call": portable,
        "inputs": [name for name in call if name not in portable],
        "dtype": options.dtype,
        "quantization": _as_chosen(entries, files, pipe),
        "model": public_name(options.model),
        "files": files,
        "loras": loras_of(options),
    }


def png_text(record: Mapping[str, Any], picture: Image, pipe: Any) -> PngInfo:
    """`record` is `describe`'s, with a prompt and a seed."""
    call = {name: each.default for name, each in accepted_by(pipe).items() if each.default is not each.empty}
    call |= record["call"]
    guided = "true_cfg_scale" in call and call.get("negative_prompt") is not None
    scheduler = getattr(pipe, "scheduler", None)
    fields = {
        "Steps": call.get("num_inference_steps"),
        "Sampler": None if scheduler is None else type(scheduler).__name__.removesuffix("Scheduler"),
        "CFG scale": call.get("true_cfg_scale" if guided else "guidance_scale"),
        "Seed": record["seed"],
        "Size": f"{picture.width}x{picture.height}",
        "Model": record["model"],
        "Files": ", ".join(f"{name}: {file}" for name, file in record["files"].items()) or None,
        "Loras": ", ".join(f"{lora['name']}: {lora['scale']:g}" for lora in record["loras"]) or None,
        "Quantization": json.dumps(record["quantization"]) if record["quantization"] else None,
    }
    lines = [record["prompt"], *([f"Negative prompt: {text}"] if (text := call.get("negative_prompt")) else [])]
    lines.append(", ".join(f"{name}: {_quoted(str(value))}" for name, value in fields.items() if value is not None))
    info = PngInfo()
    info.add_text("parameters", "\n".join(lines).encode(errors="replace").decode())  # A file's name may be no UTF-8.
    info.add_text(KEY, json.dumps(record))
    return info


def _quoted(value: str) -> str:
    return json.dumps(value, ensure_ascii=False) if re.search(r'[,:"\n]', value) else value
