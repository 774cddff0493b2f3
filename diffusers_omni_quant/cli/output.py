"""Results go to stdout, all else to stderr, and no file is replaced unasked."""

from __future__ import annotations

import io
import json
import os
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

from rich.console import Console

from ..common.errors import printable

SUCCESS, MISTAKE, GATE_FAILED, INTERRUPTED = 0, 2, 3, 130
WRONG_KERNEL = 1  # Python's own code for a bug.


class _Console(Console):
    def on_broken_pipe(self) -> None:
        raise BrokenPipeError  # rich would exit with 1.


def show(options: Namespace, data: dict[str, Any], *readable: object) -> None:
    if options.json:
        print(json.dumps(data, indent=2))
        return
    if isinstance(sys.stdout, io.TextIOWrapper):  # A prompt may not fit the terminal's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    console = _Console(markup=False, emoji=False, highlight=False)
    for item in readable:
        console.print(printable(item) if isinstance(item, str) else item, soft_wrap=isinstance(item, str))


def complain(message: str) -> None:
    print("omni-quant:", *printable(message).split(), file=sys.stderr)


def check_writable(path: Path, overwrite: bool) -> None:
    """Fail before the slow work whose result would have nowhere to go."""
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder; name a file.")
    if os.path.lexists(path) and not overwrite:
        raise FileExistsError(f"{path} exists; pass --overwrite to replace it.")
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise PermissionError(f"Cannot write {path}: {folder} is not a writable folder.")
