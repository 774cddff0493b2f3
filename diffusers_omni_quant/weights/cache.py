"""The folder that keeps quantized models for the next start: a subfolder for each key, within a limit on their size."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import re
import shutil
import time
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock
import huggingface_hub as hub
import psutil

from ..common.errors import InputError, printable
from ..common.sizes import parse_size, size_text
from ..common.staging import staged

logger = logging.getLogger(__name__)

SIZE_VARIABLE, _DEFAULT_SIZE = "OMNI_QUANT_CACHE_SIZE", "100GiB"
KEY_LENGTH = 32

_KEY = re.compile(f"[0-9a-f]{{{KEY_LENGTH}}}")
_RECORD, _LAST_USER = "entry.json", "last_user"
_LEFT_FREE, _SHARE_LEFT_FREE = 10 * 2**30, 0.1  # Of the disk, whichever is less.
_LONGEST_LOAD = 600  # Seconds.

_users: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Entry:
    folder: Path
    size: int
    last_used: float
    description: str | None
    """None for one that is damaged or unfinished."""


def root() -> Path:
    """It is made if need be."""
    try:
        return hub.cached_assets_path("diffusers_omni_quant", "weights", assets_dir=hub.constants.HF_ASSETS_CACHE)
    except ValueError as error:  # A file is in its way.
        raise NotADirectoryError(str(error)) from error


def size_limit() -> int:
    text = os.environ.get(SIZE_VARIABLE, "").strip() or _DEFAULT_SIZE
    try:
        return parse_size(int(text) if text.isdecimal() else text)
    except InputError as error:
        raise InputError(f"{SIZE_VARIABLE}: {error}") from None


def _stamps(folder: Path) -> dict[str, list[int]]:
    """Any write to a file changes these. A checksum would take longer than the load."""
    found = {path.name: path.stat() for path in folder.glob("*.safetensors")}
    return {name: [status.st_size, status.st_mtime_ns, status.st_ctime_ns] for name, status in found.items()}


def _description(folder: Path) -> str | None:
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        record = json.loads((folder / _RECORD).read_bytes())
        if record["key"] == folder.name and record["files"] == _stamps(folder) != {}:
            return str(record["description"])
    return None


def entries() -> list[Entry]:
    """The longest unused first. Nothing else in the folder is ours."""
    found = []
    for folder in root().iterdir():
        if _KEY.fullmatch(folder.name) and folder.is_dir() and not folder.is_symlink():
            with contextlib.suppress(FileNotFoundError):  # Another process is at work on it.
                size = sum(path.lstat().st_size for path in folder.rglob("*") if not path.is_dir())
                used = folder / _LAST_USER if (folder / _LAST_USER).exists() else folder
                found.append(Entry(folder, size, used.stat().st_mtime, _description(folder)))
    return sorted(found, key=lambda entry: entry.last_used)


def use(key: str, user: Any) -> Path | None:
    """The entry's folder, if it is as it was written. This process drops no entry while its `user` lives."""
    if _description(folder := root() / key) is None:
        return None
    _users[user] = key
    with contextlib.suppress(OSError):  # A cache that cannot be written to still serves.
        (folder / _LAST_USER).write_text(str(os.getpid()))
        os.utime(folder / _LAST_USER, ns=(time.time_ns(),) * 2)  # The file system's own clock is coarse.
    return folder


def _is_in_use(entry: Entry) -> bool:
    """Another process needs it only while it loads, since weights that stream from it keep their file open."""
    with contextlib.suppress(OSError, ValueError, OverflowError):
        process = int((entry.folder / _LAST_USER).read_text())
        if process != os.getpid() and time.time() - entry.last_used < _LONGEST_LOAD and psutil.pid_exists(process):
            return True
    return entry.folder.name in _users.values()


def to_drop_for(size: int) -> list[Entry]:
    """The entries that make way for a new one. Raises OSError if that would not be enough."""
    known, disk = entries(), shutil.disk_usage(root())
    if not os.access(root(), os.W_OK):
        raise PermissionError(f"{root()} cannot be written to")
    over_limit = sum(entry.size for entry in known) + size - size_limit()
    over_disk = size + min(_LEFT_FREE, _SHARE_LEFT_FREE * disk.total) - disk.free
    dropped = [entry for entry in known if entry.description is None]
    spare = (entry for entry in known if entry.description is not None and not _is_in_use(entry))
    while (freed := sum(entry.size for entry in dropped)) < max(over_limit, over_disk):
        if (entry := next(spare, None)) is None:
            room = f"{SIZE_VARIABLE}, {size_text(size_limit())}," if freed < over_limit else f"the disk of {root()}"
            raise OSError(f"{room} leaves no room for {size_text(size)} more")
        dropped.append(entry)
    return dropped


def only_writer() -> contextlib.AbstractContextManager[object]:
    """One process writes at a time. So sizes add up, and the second one to want an entry finds it made."""
    lock = filelock.FileLock(root() / "lock")
    with contextlib.suppress(filelock.Timeout):
        return lock.acquire(blocking=False)
    logger.warning(printable(f"Waiting for another process, which is writing to {root()}"))
    return lock.acquire()


@contextlib.contextmanager
def adding(key: str, size: int, description: str) -> Iterator[Path]:
    """Gives a folder to fill with about `size` bytes. Call it as the only writer."""
    folder = root() / key
    for entry in to_drop_for(size):
        shutil.rmtree(entry.folder)
    if folder.is_symlink():
        raise FileExistsError(f"{folder} is a link")
    with staged(folder) as new:
        yield new
        for path in new.glob("*.safetensors"):  # So that even a write within this tick of the clock shows.
            os.utime(path, (time.time(), time.time() - 10))
    (folder / _RECORD).write_text(json.dumps({"key": key, "description": description, "files": _stamps(folder)}))


def clear() -> list[Entry]:
    """Remove every entry, and give them."""
    with only_writer():
        for entry in (removed := entries()):
            shutil.rmtree(entry.folder)
    return removed
