"""A model that is given by its files, as in ComfyUI's folders: `MODEL` as a file, `--file` and `--base`."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from ..common.errors import InputError
from ..hosts.diffusers.models import family_of
from ..loading.opening import open_file
from ..pipeline.index import saved_index
from ..pipeline.opening import check_sources
from ..planning.configs import GGUF_SUFFIX, suffix_of
from ..planning.spec import with_files
from ..reporting.preview import describe_file
from ..weights.checkpoints.identifying import components_in
from ..weights.sources import locate
from .output import complain


def _named_file(text: str) -> tuple[str, str]:
    name, _, reference = text.partition("=")
    if not (name.strip().isidentifier() and reference):
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=REF, such as vae=ae.safetensors")
    return name.strip().lower(), reference


def add_files(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("single files")
    group.add_argument(
        "--file", type=_named_file, action="append", default=[], metavar="NAME=REF", help="a component's weights"
    )
    group.add_argument("--base", metavar="REPO", help="the configs and tokenizers for a MODEL that is a file")


def resolve_model(options: argparse.Namespace) -> None:
    """Afterwards `model` is a folder or a repository, and `file` has each component that comes from a file."""
    if suffix_of(options.model) is not None and not Path(options.model).is_dir():
        reference, options.model = options.model, options.base or _base_of(options.model)
        check_sources(options.model)
        index = saved_index(options.model)
        if not (denoisers := index.denoisers()):
            raise InputError(f"{options.model} has no transformer or UNet for {reference} to stand for.")
        options.file = [*options.file, (denoisers[0], reference)]
        given = {*dict(options.file), *_held_by(reference, index.classes[denoisers[0]])}
        if others := [name for name in index.sources if name not in given]:
            complain(f"{options.model} supplies {', '.join(others)}. To use your own, add --file {others[0]}=REF.")
    elif options.base is not None:
        raise InputError(f"--base goes with a MODEL that is a .safetensors or .gguf file, not {options.model}.")
    elif Path(options.model).is_file():
        raise InputError(f"{options.model} is neither a pipeline's folder nor a .safetensors or .gguf file.")
    if twice := next((name for name, reference in options.file if dict(options.file)[name] != reference), None):
        raise InputError(f"{twice} is given two files.")


def _held_by(reference: str, denoiser: type) -> list[str]:
    """The other components that the denoiser's file supplies."""
    if not family_of(denoiser).components:
        return []
    suffix = suffix_of(reference) or GGUF_SUFFIX
    return components_in(open_file(locate(reference, suffix), suffix))


def _base_of(reference: str) -> str:
    file = describe_file(reference)
    if len(bases := file["bases"]) == 1:
        return bases[0]
    if bases:
        raise InputError(f"{file['file']} fits several models. Add --base with one of: {', '.join(bases)}.")
    kind = f"a {file['family']} model" if file["family"] else "no model that is known here"
    raise InputError(f"{file['file']} holds {kind}. MODEL is the transformer's file; add --base REPO if it is that.")


def spec_with_files(options: argparse.Namespace, spec: Any) -> Any:
    return with_files(spec, dict(options.file)) if options.file else spec
