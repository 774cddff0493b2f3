"""Check this machine's GPU in about a minute, with no download, and name the setting to use.

It runs every kernel against its reference, times layers and attention against BF16, and measures the bus.
"""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from typing import Any

from rich.text import Text

from ..common.errors import printable
from ..common.sizes import size_text
from ..common.tables import Table
from ..doctor import examine
from ..doctor.checks import RIGHT, UNUSED
from ..pipeline.opening import checked_device
from .output import SUCCESS, WRONG_KERNEL, show


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--device", metavar="NAME", help="such as cpu or cuda:1 (default: the best there is)")


def _machine(found: dict[str, Any]) -> Iterator[str]:
    system, gpu, bus = found["system"], found["gpu"], found["bus"]
    yield "System: {name} {release}, {machine}, {cores} cores, ".format(**system) + size_text(system["bytes"])
    facts = ["none"] if gpu is None else [gpu["name"], gpu["architecture"], gpu["bytes"] and size_text(gpu["bytes"])]
    yield "GPU: " + ", ".join(filter(None, facts))
    yield "Versions: " + ", ".join(f"{name} {version}" for name, version in found["versions"].items() if version)
    if bus is not None:
        speed = f"{bus['bytes_per_second'] / 1e9:.1f} GB/s" if bus["bytes_per_second"] else "not measured"
        yield f"Bus: {speed}, and memory {'pins' if bus['pins'] else 'does not pin'}"


def _kernels(kernels: list[dict[str, Any]]) -> Iterator[str | Table]:
    if all(kernel["status"] == UNUSED for kernel in kernels):
        yield f"Kernels: none of the {len(kernels)} runs here, so torch does their work ({kernels[0]['cause']})"
        return
    others = [kernel for kernel in kernels if kernel["status"] != RIGHT]
    yield f"Kernels: {len(kernels) - len(others)} of {len(kernels)} agree with their references"
    rows: list[tuple[str, ...]] = []
    for kernel in others:
        error = "not finite, or of another shape" if kernel["error"] is None else f"off by {kernel['error']:.1%}"
        rows.append((kernel["name"], kernel["status"], ", ".join(kernel["types"]), kernel["cause"] or error))
    if rows:
        yield Table(("Kernel", "Result", "Types", "Details"), rows)


def _timings(found: dict[str, Any]) -> Table:
    rows: list[tuple[str, ...]] = [
        (
            f"{label}, {row['name']}",
            f"{row['milliseconds']:.2f} ms" if row["milliseconds"] else "",
            f"{row['speed']:.2f}" if row["speed"] else "",
            row["cause"] or "",
        )
        for label, key in (("Layer", "products"), ("Attention", "attention"))
        for row in found[key]
    ]
    return Table(("Operation", "Time", "Speed", "Note"), rows, ("Time", "Speed"))


def run(options: Namespace) -> int:
    found = examine(checked_device(options.device))
    told = {kernel["cause"] for kernel in found["kernels"]}
    remarks = [each for each in (*found["notes"], *found["errors"]) if each not in told]
    advice = (Text(printable(each)) for each in found["advice"])
    show(options, found, *_machine(found), *_kernels(found["kernels"]), *remarks, _timings(found), *advice)
    return SUCCESS if found["is_right"] else WRONG_KERNEL
