"""The one way to write a file or a folder: beside what is there, with a switch once everything is written."""

from __future__ import annotations

import contextlib
import errno
import os
import re
import shutil
import signal
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import filelock
from safetensors import SafetensorError

from .interrupts import handling
from .switching import JOURNAL, LOCK, is_folder, locked, recover, switch

PREFIX = ".omni-quant-partial-"
_TERMINATED = 128 + signal.SIGTERM
_NO_ROOM = {
    errno.ENOSPC: "the disk is full",
    errno.EDQUOT: "the disk is full, as far as your quota goes",
    errno.EFBIG: "the disk is full, or takes no file this large",
}
_WINDOWS_DISK_FULL = 112
_LEAST_FREE_BYTES = 2**20


@contextlib.contextmanager
def staged_file(path: Path, overwrite: bool = True) -> Iterator[Path]:
    """Gives a path of the same name to write, whose file then takes the place of `path`."""
    check_vacant(path, overwrite)
    with staged(path.parent, overwrite=overwrite) as new:
        yield new / path.name


@contextlib.contextmanager
def staged(
    folder: Path, outdated: Callable[[Path], Iterable[Path]] = lambda new: (), *, overwrite: bool = True
) -> Iterator[Path]:
    """Gives an empty folder of the same name, whose files then take their places in `folder`: all, or none.

    `outdated`, given that folder, lists other files of `folder` that go with the switch, as relative paths.
    No other switch there runs meanwhile, so it is also the place for a last check.
    """
    folder = folder.absolute()  # As `mkdtemp` makes it from Python 3.12 on.
    with (
        handling([signal.SIGTERM], _exit, only_default=True),
        _created(folder),
        contextlib.ExitStack() as stack,
        _naming_a_full_disk(folder),
    ):
        clear_abandoned(folder)
        with locked(folder):  # Or another writer could find the stage before it is held, and clear it.
            stage = Path(tempfile.mkdtemp(prefix=PREFIX, dir=folder))
            stack.callback(_remove, stage)
            stack.enter_context(_held(stage))
        new = stage / "new" / (folder.resolve().name or "root")  # `push_to_hub` names the repository after it.
        new.mkdir(parents=True)
        yield new
        _flush(new, folder)
        recover(folder)
        with contextlib.ExitStack() as locks:
            arriving = list(_arriving(new, folder, Path(), overwrite, locks))
            switch(folder, stage, new, arriving, outdated(new))


def check_vacant(path: Path, overwrite: bool) -> None:
    if is_folder(path):
        raise IsADirectoryError(f"{path} is a folder. Name a file.")
    if not overwrite and os.path.lexists(path):
        raise FileExistsError(f"{path} already exists. Choose another path, or ask to overwrite it.")


def is_scratch(path: Path) -> bool:
    """Whether it is a writer's own, and no content of its folder."""
    return path.name == LOCK or path.name.startswith(PREFIX)


def clear_abandoned(folder: Path) -> None:
    """Remove what killed writers left in `folder`."""
    recover(folder)
    if not any(folder.glob(f"{PREFIX}*")):
        return
    with locked(folder):
        for stage in filter(is_folder, folder.glob(f"{PREFIX}*")):
            with contextlib.suppress(OSError):  # It is in use, or another user's.
                with _held(stage):
                    pass
                _remove(stage)
        for place in filter(is_folder, (lock.parent for lock in folder.glob(f"*/{LOCK}"))):
            with contextlib.suppress(OSError), locked(place):  # Letting go of a lock removes its file.
                pass


def _held(stage: Path) -> filelock.BaseFileLock:
    return filelock.FileLock(stage / "lock", timeout=0)


def _remove(stage: Path) -> None:
    """Unless its switch could not be undone, so that it still holds the old files."""
    with contextlib.suppress(OSError):
        if stage.name.encode() in (stage.parent / JOURNAL).read_bytes():
            return
    shutil.rmtree(stage, ignore_errors=True)


@contextlib.contextmanager
def _created(folder: Path) -> Iterator[None]:
    """A failure takes away the folders that were made for the write."""
    made = [each for each in (folder, *folder.parents) if not each.exists()]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    except BaseException:
        for each in made:
            with contextlib.suppress(OSError):  # Someone else has written there meanwhile.
                each.rmdir()
        raise


def _flush(new: Path, folder: Path) -> None:
    """Onto the disk, and with the permissions of the file that each replaces."""
    for path in (path for path in new.rglob("*") if path.is_file()):
        with path.open("rb+") as file:
            os.fsync(file.fileno())
        with contextlib.suppress(OSError):
            if (old := folder / path.relative_to(new)).is_file() and not old.is_symlink():
                shutil.copymode(old, path)


def _arriving(new: Path, folder: Path, place: Path, overwrite: bool, locks: contextlib.ExitStack) -> Iterator[Path]:
    """Folders that exist are merged. Each is locked too, since a model may be saved into a pipeline's subfolder."""
    locks.enter_context(locked(folder / place))
    for path in sorted(place / entry.name for entry in (new / place).iterdir()):
        if not (new / path).is_dir():
            check_vacant(folder / path, overwrite)
        elif is_folder(folder / path):
            yield from _arriving(new, folder, path, overwrite, locks)
            continue
        elif (folder / path).is_file():
            raise NotADirectoryError(f"{folder / path} is a file, and a folder is to be written there. Move it away.")
        yield path


@contextlib.contextmanager
def _naming_a_full_disk(folder: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # safetensors and tokenizers raise errors of their own with the system's number in the text. torch gives none.
        is_from_rust = isinstance(error, SafetensorError) or type(error) is Exception
        quoted = re.search(r"os error (\d+)", str(error)) if is_from_rust else None
        number = getattr(error, "errno", None) if quoted is None else int(quoted[1])
        may_be_full = is_from_rust or type(error) is RuntimeError
        is_full = may_be_full and shutil.disk_usage(folder).free < _LEAST_FREE_BYTES
        if number not in _NO_ROOM and (is_full or (os.name == "nt" and number == _WINDOWS_DISK_FULL)):
            number = errno.ENOSPC
        if number in _NO_ROOM:
            raise OSError(number, f"Cannot write to {folder}: {_NO_ROOM[number]}. Nothing there changed.") from error
        if quoted:
            raise OSError(f"Cannot write to {folder}: {error}. Nothing there changed.") from error
        raise


def _exit(number: int, frame: Any) -> None:
    raise SystemExit(_TERMINATED)
