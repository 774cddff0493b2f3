"""Compare BF16, INT8, FP8 and GGUF on a bundled miniature model, with no download.

The miniature has FLUX.2's classes and three million parameters, and draws coloured shapes.
"""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import contextmanager

from diffusers.utils import logging as diffusers_logging
from transformers.utils import logging as transformers_logging

from .. import miniature
from ..comparison import compare
from . import options as flags
from .compare import check_out, deliver
from .output import SUCCESS

SPECS = ["int8", "fp8", "Q4_K_M", "Q2_K"]
CAVEAT = (
    "This is a 6 MB miniature of FLUX.2, trained on coloured shapes. Its scores\n"
    "and times do not predict a real model's: run `omni-quant compare` on yours."
)


def add_arguments(parser: ArgumentParser) -> None:
    flags.add_out(parser, "DIR", "where the side-by-side picture and the JSON go", default="demo")
    flags.add_memory(parser)


@contextmanager
def _no_loading_bars() -> Iterator[None]:
    """The miniature loads in a blink, and ten finished bars would bury the tables."""
    shown = [library for library in (diffusers_logging, transformers_logging) if library.is_progress_bar_enabled()]
    for library in shown:
        library.disable_progress_bar()
    try:
        yield
    finally:
        for library in shown:
            library.enable_progress_bar()


def run(options: Namespace) -> int:
    check_out(options)
    with _no_loading_bars():
        comparison = compare(
            miniature.PATH,
            SPECS,
            miniature.PROMPTS,
            local_files_only=True,
            **flags.memory(options),
            **miniature.SETTINGS,
        )
    deliver(options, comparison, CAVEAT)
    return SUCCESS
