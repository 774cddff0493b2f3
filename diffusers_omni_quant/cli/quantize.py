"""Save a quantized pipeline folder, or export the transformer as one GGUF or safetensors file.

omni-quant quantize black-forest-labs/FLUX.2-dev --quantization fp8 --out flux2-fp8
omni-quant quantize ./my-finetune --quantization Q4_K_M --out my-finetune-Q4_K_M.gguf
omni-quant quantize ./my-finetune --calibrate prompts.txt --size 12GiB --out my-finetune.gguf
"""

from __future__ import annotations

import re
import shutil
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from ..calibration.pipeline import calibrate
from ..common.errors import InputError
from ..common.sizes import size_text
from ..common.staging import clear_abandoned, is_scratch, staged
from ..comparison.prompts import read_prompts
from ..export.comfy_file import check_for_comfy, export_safetensors
from ..export.gguf_file import check_for_gguf, export_gguf_files
from ..export.selecting import open_transformers
from ..export.writing import paths_for
from ..hosts.saving import indexed_at
from ..pipeline.index import saved_index
from ..pipeline.opening import check_sources, checked_pipeline, load_pipeline
from ..pipeline.plan import PipelinePlan
from ..placement import best_device
from ..planning.configs import GGUFConfig
from ..planning.spec import Spec, is_json
from ..weights import sources
from . import options as flags
from .model import resolve_model, spec_with_files
from .output import SUCCESS, check_writable, show

_DOCUMENT = re.compile(r"README\.md|[^/]*(LICEN[CS]E|NOTICE|COPYING|POLICY)[^/]*(?<!\.safetensors)", re.IGNORECASE)
_EXPORTS = {".gguf": (export_gguf_files, check_for_gguf), ".safetensors": (export_safetensors, check_for_comfy)}
_OWN_PROMPTS = object()
_CARD = """

## Loading this quantized copy

It was quantized with `diffusers_omni_quant`, and loads once that package is imported:

```python
import diffusers_omni_quant
import torch
{load}
```
"""
_LOAD = """from diffusers import DiffusionPipeline

pipe = DiffusionPipeline.from_pretrained("path/to/this/folder", dtype=torch.bfloat16)"""
_MODULAR_LOAD = """from diffusers import ModularPipeline

pipe = ModularPipeline.from_pretrained("path/to/this/folder")
pipe.load_components(dtype=torch.bfloat16)"""


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=flags.MODEL_HELP)
    flags.add_out(parser, "PATH", "a new folder, or a file whose name ends in .gguf or .safetensors")
    flags.add_quantization(parser)
    flags.add_memory(parser)
    flags.add_dtype(parser)
    flags.add_lora(parser)
    group = parser.add_argument_group("calibration", "Runs the pipeline, to round its transformers with less error.")
    group.add_argument(
        "--calibrate",
        nargs="?",
        const=_OWN_PROMPTS,
        type=flags.path,
        metavar="PROMPTS_FILE",
        help="plain text, a prompt on each line (default: twelve varied prompts)",
    )
    group.add_argument("--size", type=flags.size, help="in place of a type, such as 12GiB for each transformer")
    flags.add_seed(parser)
    flags.add_call(parser)


def _calibrated_type(spec: Spec | None) -> str | None:
    if spec is None:
        return None
    if not isinstance(spec, str) or is_json(spec) or spec.strip().lower().startswith(("fp8", "int8", "auto")):
        raise InputError("--calibrate takes a GGUF type, such as --quantization Q4_K_M.")
    return GGUFConfig(quant_type=spec).quant_type


def _loaded(options: Namespace, spec: Spec | None) -> Any:
    """With its LoRAs fused. It is not to run, so it is placed only if there are limits to keep."""
    spec, memory = spec_with_files(options, spec), flags.memory(options)
    memory |= {"device": best_device()} if memory else {}
    pipe = load_pipeline(options.model, spec, dtype=flags.DTYPES[options.dtype], **memory, **flags.lora(options))
    if options.lora:
        pipe.fuse_lora(components=list(pipe.get_list_adapters()))
        pipe.unload_lora_weights()
    return pipe


def _to_round(options: Namespace) -> Any:
    """With dense transformers in place of any that were published only in FP8."""
    index = saved_index(options.model)
    published = PipelinePlan(index, wanted=set(index.denoisers()) - dict(options.file).keys()).quantized
    pipe = _loaded(options, None)
    for name in published:
        getattr(pipe, name).dequantize()
    return pipe


def _calibration(options: Namespace, spec: Spec | None) -> Callable[[], Any]:
    """Checks the flags now, and runs when it is called."""
    if (spec is None) == (options.size is None):
        raise InputError("--calibrate takes either a type, such as --quantization Q4_K_M, or --size.")
    prompts = None if options.calibrate is _OWN_PROMPTS else read_prompts(options.calibrate)
    checked_pipeline(options.model, call := flags.settings(options))
    target = {"quant_type": _calibrated_type(spec), "size": options.size}
    fixed: dict[str, Any] = target | {"seed": options.seed, "dtype": flags.DTYPES[options.dtype]}
    fixed |= flags.memory(options)
    is_changed = options.lora or options.file
    return lambda: calibrate(_to_round(options) if is_changed else options.model, prompts, **fixed | call)


def _check_files(options: Namespace, names: Iterable[str]) -> None:
    for path in paths_for(names, options.out).values():
        check_writable(path, options.overwrite)


def _export_calibrated(options: Namespace, make: Callable[[], Any]) -> list[Path]:
    _check_files(options, saved_index(options.model).denoisers())
    return export_gguf_files(make(), options.out, None, options.overwrite)


def _export(options: Namespace, spec: Spec, suffix: str) -> list[Path]:
    export, check = _EXPORTS[suffix]
    check_writable(options.out, options.overwrite)
    from_files, named = spec_with_files(options, spec), dict(options.file).keys()
    if named and named & (denoisers := set(saved_index(options.model).denoisers())):
        from_files |= dict.fromkeys(denoisers - named)  # The base's own are not what is being converted.
    if not options.lora:
        return export(options.model, options.out, from_files, options.overwrite)
    _check_files(options, open_transformers(options.model, from_files, check))  # Before the whole pipeline loads.
    return export(_to_round(options), options.out, spec, options.overwrite)


def _save_folder(model: str, make: Callable[[], Any], out: Path) -> list[Path]:
    def nothing_to_replace(new: Path = out) -> list[Path]:
        """The folder may hold the only copy of another checkpoint."""
        if out.exists() and (not out.is_dir() or any(not is_scratch(path) for path in out.iterdir())):
            raise FileExistsError(
                f"{out} exists and is not an empty folder. Folders are never overwritten: name a new one."
            )
        return []

    clear_abandoned(out)
    nothing_to_replace()
    check_writable(out / "model_index.json", overwrite=False)
    pipe = make()
    with staged(out, nothing_to_replace) as new, indexed_at(pipe, new, str(out)):
        pipe.save_pretrained(str(new))
        _keep_documents(model, new)
    return [out]


def _keep_documents(model: str, folder: Path) -> None:
    """The source's licence binds the quantized model too."""
    store = sources.store_at(model, None, sources.HubOptions())
    for name in filter(_DOCUMENT.fullmatch, store.files):
        shutil.copyfile(store.fetch(name), folder / ("README.md" if name.lower() == "readme.md" else name))
    with (folder / "README.md").open("ab") as card:
        is_modular = (folder / "modular_model_index.json").exists()
        card.write(_CARD.format(load=_MODULAR_LOAD if is_modular else _LOAD).encode())


def _write(options: Namespace) -> list[Path]:
    spec, suffix = flags.single_spec(options), options.out.suffix.lower()
    flags.lora(options)  # For its check.
    if options.calibrate is None and (options.size is not None or options.seed or flags.settings(options)):
        raise InputError("--size, --seed and the flags of a pipeline's call go with --calibrate.")
    if suffix in _EXPORTS and not (options.calibrate or options.lora) and options.dtype != "bfloat16":
        raise InputError("A single file keeps the checkpoint's dtype. Leave out --dtype, or name a folder.")
    resolve_model(options)
    check_sources(options.model)
    if options.calibrate is not None:
        if suffix == ".safetensors":
            raise InputError("--calibrate makes GGUF. Name a .gguf file or a folder.")
        make = _calibration(options, spec)
        return (
            _export_calibrated(options, make) if suffix == ".gguf" else _save_folder(options.model, make, options.out)
        )
    if spec is None and (suffix in _EXPORTS or not options.file):
        raise InputError("Give a setting, such as --quantization fp8 or --quantization Q4_K_M.")
    if suffix in _EXPORTS:
        return _export(options, spec, suffix)
    return _save_folder(options.model, lambda: _loaded(options, spec), options.out)


def run(options: Namespace) -> int:
    paths = _write(options)
    size = sum(file.stat().st_size for path in paths for file in (path, *path.rglob("*")) if file.is_file())
    data = {"path": str(options.out), "bytes": size} | ({"others": list(map(str, paths[1:]))} if paths[1:] else {})
    show(options, data, f"Wrote {' and '.join(map(str, paths))} ({size_text(size)})")
    return SUCCESS
