"""List the cache of quantized weights, or empty it.

omni-quant cache
omni-quant cache --clear
"""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from datetime import datetime

from ..common.sizes import size_text
from ..weights import cache
from .output import SUCCESS, show


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--clear", action="store_true", help="remove every entry; downloaded models stay")


def run(options: Namespace) -> int:
    limit, entries = (None, cache.clear()) if options.clear else (cache.size_limit(), cache.entries())
    rows = [
        {
            "folder": str(entry.folder),
            "bytes": entry.size,
            "last_used": datetime.fromtimestamp(entry.last_used).astimezone().isoformat(timespec="seconds"),
            "description": entry.description,
        }
        for entry in entries
    ]
    total = sum(entry.size for entry in entries)
    lines = [
        f"{size_text(entry.size):>10}  {datetime.fromtimestamp(entry.last_used):%Y-%m-%d %H:%M}  "
        f"{entry.description or 'Damaged or unfinished'}"
        for entry in entries
    ]
    summary = f"Removed {size_text(total)} from" if limit is None else f"{size_text(total)} of {size_text(limit)} in"
    listed = {"removed": rows} if limit is None else {"limit_bytes": limit, "entries": rows}
    show(options, {"folder": str(cache.root()), "bytes": total, **listed}, *lines, f"{summary} {cache.root()}")
    return SUCCESS
