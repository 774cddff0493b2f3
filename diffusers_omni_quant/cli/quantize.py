"""Save a quantized pipeline folder, or export the transformer as one GGUF or safetensors file.

omni-quant quantize black-forest-labs/FLUX.2-dev --quantization fp8 --out flux2-fp8
omni-quant quantize ./my-finetune --quantization Q4_K_M --out my-finetune-Q4_K_M.gguf
"""

from __future__ import annotations

import re
import shutil
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from .. import sources
from ..errors import InputError
from ..export import export_gguf, export_safetensors
from ..hosts.saving import staging_saves
from ..planning.configs import FP8Config, INT8Config
from ..planning.spec import Spec, pipeline_config
from ..quality.pipelines import load_pipeline
from ..sizes import size_text
from ..staging import clear_abandoned
from . import options as flags
from .output import SUCCESS, check_writable, show

_DOCUMENT = re.compile(r"README\.md|[^/]*(LICEN[CS]E|NOTICE|COPYING|POLICY)[^/]*(?<!\.safetensors)", re.IGNORECASE)
_CARD = """

## Loading this quantized copy

It was quantized with `diffusers_omni_quant`, and loads once that package is imported:

```python
import diffusers_omni_quant
import torch
from diffusers import DiffusionPipeline

pipe = DiffusionPipeline.from_pretrained("path/to/this/folder", dtype=torch.bfloat16)
```
"""


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=flags.MODEL_HELP)
    flags.add_out(parser, "PATH", "a new folder, or a file whose name ends in .gguf or .safetensors")
    flags.add_quantization(parser)
    flags.add_lora(parser)


def _export_file(model: str, spec: Spec, out: Path, overwrite: bool) -> int:
    if not isinstance(spec, str) or spec.lstrip().lower().startswith(("{", "fp8", "int8", "auto")):
        raise InputError(
            "A .gguf file takes a GGUF type, such as --quantization Q4_K_M. For other settings, name a folder."
        )
    check_writable(out, overwrite)
    export_gguf(model, out, quant_type=spec, overwrite=overwrite)
    return out.stat().st_size


def _export_for_comfy(model: str, spec: Spec, out: Path, overwrite: bool) -> int:
    settings = pipeline_config(spec)
    config: Any = settings.quant_mapping.get("transformer") or settings.default
    if type(config) not in (FP8Config, INT8Config) or config.source is not None:
        raise InputError("A .safetensors file takes --quantization int8 or fp8. For other settings, name a folder.")
    check_writable(out, overwrite)
    export_safetensors(model, out, config, overwrite)
    return out.stat().st_size


def _save_folder(model: str, spec: Spec, out: Path, lora: dict[str, Any]) -> int:
    clear_abandoned(out)
    # It may hold the only copy of another checkpoint.
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise FileExistsError(
            f"{out} exists and is not an empty folder. Folders are never overwritten: name a new one."
        )
    with staging_saves(out) as new:
        pipe = load_pipeline(model, spec, **lora)
        if lora["lora"]:
            pipe.fuse_lora(components=list(pipe.get_list_adapters()))
            pipe.unload_lora_weights()
        pipe.save_pretrained(new)
        _keep_documents(model, new)
    return sum(file.stat().st_size for file in out.rglob("*") if file.is_file())


def _keep_documents(model: str, folder: Path) -> None:
    """The source's licence binds the quantized model too."""
    store = sources.store_at(model, None, sources.HubOptions())
    for name in filter(_DOCUMENT.fullmatch, store.files):
        shutil.copyfile(store.fetch(name), folder / ("README.md" if name.lower() == "readme.md" else name))
    with (folder / "README.md").open("ab") as card:
        card.write(_CARD.encode())


def run(options: Namespace) -> int:
    if (spec := flags.single_spec(options)) is None:
        raise InputError("Give a setting, such as --quantization fp8 or --quantization Q4_K_M.")
    if options.lora and options.out.suffix.lower() in (".gguf", ".safetensors"):
        raise InputError("A single file cannot hold a LoRA. Name a folder, or leave out --lora.")
    if options.out.suffix.lower() == ".gguf":
        size = _export_file(options.model, spec, options.out, options.overwrite)
    elif options.out.suffix.lower() == ".safetensors":
        size = _export_for_comfy(options.model, spec, options.out, options.overwrite)
    else:
        size = _save_folder(options.model, spec, options.out, flags.lora(options))
    show(options, {"path": str(options.out), "bytes": size}, f"Wrote {options.out} ({size_text(size)})")
    return SUCCESS
