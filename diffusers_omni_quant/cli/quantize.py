"""Save a quantized pipeline folder, or export the transformer as a GGUF file.

omni-quant quantize black-forest-labs/FLUX.2-dev --quantization fp8 --out flux2-fp8
omni-quant quantize ./my-finetune --quantization Q4_K_M --out my-finetune-Q4_K_M.gguf
"""

from __future__ import annotations

import tempfile
from argparse import ArgumentParser, Namespace
from pathlib import Path

from ..errors import InputError
from ..export import export_gguf
from ..planning.spec import Spec
from ..quality.pipelines import load_pipeline
from ..report import size_text
from . import options as flags
from .output import SUCCESS, check_writable, show


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=flags.MODEL_HELP)
    flags.add_out(parser, "PATH", "a new folder, or a file whose name ends in .gguf")
    flags.add_quantization(parser)


def _export_file(model: str, spec: Spec, out: Path, overwrite: bool) -> int:
    if not isinstance(spec, str) or spec.lstrip().lower().startswith(("{", "fp8", "int8")):
        raise InputError(
            "A .gguf file takes a GGUF type, such as --quantization Q4_K_M. For other settings, name a folder."
        )
    check_writable(out, overwrite)
    out.parent.mkdir(parents=True, exist_ok=True)
    export_gguf(model, out, quant_type=spec, overwrite=overwrite)
    return out.stat().st_size


def _save_folder(model: str, spec: Spec, out: Path) -> int:
    # Saving over another checkpoint would leave its shards among the new ones, and it may be the only copy.
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise FileExistsError(
            f"{out} exists and is not an empty folder. Folders are never overwritten: name a new one."
        )
    out = out.resolve()
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out.parent, prefix=f".{out.name}-") as partial:
        load_pipeline(model, spec).save_pretrained(partial)
        out.mkdir(exist_ok=True)
        # The index goes last, since it is what makes a folder a pipeline.
        for entry in sorted(Path(partial).iterdir(), key=Path.is_file):
            entry.rename(out / entry.name)
    return sum(file.stat().st_size for file in out.rglob("*") if file.is_file())


def run(options: Namespace) -> int:
    if (spec := flags.single_spec(options)) is None:
        raise InputError("Give a setting, such as --quantization fp8 or --quantization Q4_K_M.")
    if options.out.suffix.lower() == ".gguf":
        size = _export_file(options.model, spec, options.out, options.overwrite)
    else:
        size = _save_folder(options.model, spec, options.out)
    show(options, {"path": str(options.out), "bytes": size}, f"Wrote {options.out} ({size_text(size)})")
    return SUCCESS
