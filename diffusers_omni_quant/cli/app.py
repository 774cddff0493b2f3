"""Parse the command line, run a command, and turn a user's mistake into one line and an exit code."""

from __future__ import annotations

import contextlib
import importlib.metadata
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ..common.errors import InputError, printable
from ..placement import CallTooLargeError
from . import cache, compare, demo, doctor, generate, inspect, quantize
from .options import Parser
from .output import INTERRUPTED, MISTAKE, SUCCESS, complain
from .wording import in_flags

COMMANDS = {
    "demo": demo,
    "compare": compare,
    "generate": generate,
    "inspect": inspect,
    "quantize": quantize,
    "cache": cache,
    "doctor": doctor,
}
_SMALLER = "Try automatic placement (no --offload), a smaller type or a smaller picture."


def _version() -> str:
    return next((found.version for found in importlib.metadata.distributions(name="diffusers_omni_quant")), "unknown")


def build_parser() -> Parser:
    parser = Parser(prog="omni-quant", description="INT8, FP8 and GGUF quantization for diffusers pipelines.")
    parser.add_argument("--version", action="version", version=_version())
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, module in COMMANDS.items():
        description = module.__doc__ or ""
        command = commands.add_parser(name, help=description.partition("\n")[0], description=description)
        module.add_arguments(command)
        command.add_argument("--json", action="store_true", help="print the result as JSON")
    return parser


@contextlib.contextmanager
def _warnings_in_one_line() -> Iterator[None]:
    def one_line(message: Warning | str, *origin: Any, **line: Any) -> str:
        return f"omni-quant: warning: {printable(in_flags(str(message)))}\n"

    usual, warnings.formatwarning = warnings.formatwarning, one_line
    try:
        yield
    finally:
        warnings.formatwarning = usual


def main(arguments: Sequence[str] | None = None) -> int:
    options = build_parser().parse_args(arguments)
    try:
        with _warnings_in_one_line():
            code = COMMANDS[options.command].run(options)
        sys.stdout.flush()
        return code
    except BrokenPipeError:  # As under `| head`. Python would flush once more as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return SUCCESS
    except (InputError, OSError, ImportError) as error:
        if sys.flags.dev_mode:
            raise
        complain(f"error: {in_flags(str(error))}")
    except torch.OutOfMemoryError as error:
        if sys.flags.dev_mode:
            raise
        remedy = in_flags(str(error)) if isinstance(error, CallTooLargeError) else _SMALLER
        complain(f"error: the GPU ran out of memory. {remedy}")
    except KeyboardInterrupt:
        return INTERRUPTED
    return MISTAKE
