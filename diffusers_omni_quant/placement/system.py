"""What placement has to know of the operating system. Nothing else in it asks which one this is."""

from __future__ import annotations

import bisect
import functools
import platform
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

PROC, CGROUPS = Path("/proc/self"), Path("/sys/fs/cgroup")
PROCESS_MARGIN = 2 * 2**30  # Of the free memory, for all that is not weights.

_WINDOWS_PIN_SHARE = 0.4  # Pinning fails near half of the memory, and the driver needs some of that allowance.
# A cgroup's files in versions 2 and 1: its limit, its use, and the entries of memory.stat that it can reclaim.
_CGROUP_V2 = "memory.max", "memory.current", ("active_file", "inactive_file")
_CGROUP_V1 = "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")


def has_windows_driver() -> bool:
    """It pages GPU memory out in place of refusing it, and other programs take and return that memory all the time."""
    return sys.platform == "win32" or "microsoft" in platform.release().lower()


def driver_margin() -> int:
    """The GPU memory to leave free. Kernels and libraries take some that torch does not count."""
    return (700 if has_windows_driver() else 384) * 2**20


def pin_limit() -> float:
    return _WINDOWS_PIN_SHARE * total_memory() if has_windows_driver() else float("inf")


def maps_checkpoints() -> bool:
    """Whether weights that are loaded as they were saved cost no memory. Windows charges such a mapping in full."""
    return sys.platform != "win32"


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="surrogateescape")
    except OSError:
        return ""


def _cgroups() -> Iterator[tuple[int, int]]:
    """The limit, and the use beyond the page cache, of each group that the process is in."""
    for line in _text(PROC / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        root, (limit_file, use_file, cached) = (
            (CGROUPS / "memory", _CGROUP_V1) if controllers else (CGROUPS, _CGROUP_V2)
        )
        own = Path(path.lstrip("/"))
        for folder in (root / each for each in (own, *own.parents)):  # A container may see its group as the root.
            if (limit := _text(folder / limit_file).strip()).isdecimal():
                counts = dict(entry.split() for entry in _text(folder / "memory.stat").splitlines())
                use = int(_text(folder / use_file) or 0) - sum(int(counts.get(name, 0)) for name in cached)
                yield int(limit), max(use, 0)


def total_memory() -> int:
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _cgroups())])


def spare_memory() -> int:
    """What more weights may take. In a container, psutil tells of the whole machine."""
    available = min([psutil.virtual_memory().available, *(limit - use for limit, use in _cgroups())])
    return max(available - PROCESS_MARGIN, 0)


class Mappings:
    """The files that the process has mapped, as of the first question."""

    @functools.cached_property
    def _lines(self) -> list[str]:
        """Thousands, in the order of their addresses."""
        return _text(PROC / "maps").splitlines()

    def file_at(self, address: int) -> str | None:
        index = bisect.bisect(self._lines, address, key=lambda line: int(line.partition("-")[0], 16)) - 1
        if index < 0:
            return None
        fields = self._lines[index].split(maxsplit=5)
        path, end = "".join(fields[5:]), int(fields[0].partition("-")[2], 16)
        is_file = path.startswith("/") and (not path.startswith("/dev/") or path.startswith("/dev/shm/"))
        return path if is_file and address < end else None
