"""Puts finished files in place by renames, under a lock, and with a journal from which a killed switch is undone."""

from __future__ import annotations

import contextlib
import json
import os
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import filelock

from .errors import printable
from .interrupts import uninterrupted

LOCK, JOURNAL = ".omni-quant-lock", ".omni-quant-journal"
_KEPT = "interrupted-save-"


class _Move(NamedTuple):
    source: Path
    target: Path
    identity: Any


def _identity(path: Path) -> list[list[int]] | None:
    """What a rename keeps and a write changes, of a file or of all files in a folder. None if nothing is there."""
    if not os.path.lexists(path):
        return None
    files = (each for each in path.rglob("*") if each.is_file()) if is_folder(path) else [path]
    return sorted([status.st_size, status.st_mtime_ns] for status in map(os.lstat, files))


def _sizes(identity: Any) -> list[int] | None:
    return None if identity is None else [size for size, _ in identity]


def is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Waits for any switch in `folder` to end, and undoes one that was killed."""
    with filelock.FileLock(folder / LOCK, mode=0o666):
        try:
            if (folder / JOURNAL).exists():
                _undo(folder)
            yield
        finally:
            with contextlib.suppress(OSError):  # On Windows an open file stays, and filelock removes it.
                (folder / LOCK).unlink()


def recover(folder: Path) -> None:
    """Undo a killed switch in `folder`, or in the pipeline's folder above it. Where there is none, write nothing."""
    named, real = Path(os.path.abspath(folder)), Path(os.path.realpath(folder))  # noqa: PTH100 (it follows no link)
    for place in (named.parent, real.parent, named):
        if os.path.lexists(place / JOURNAL):
            try:
                with locked(place):
                    pass
            except OSError as error:
                raise OSError(
                    f"A save into {place} was killed, and what it displaced cannot be put back: {error}. Try again "
                    f"with the right to write there, or delete {place / JOURNAL} and save again."
                ) from error


@contextlib.contextmanager
def _naming_an_open_file() -> Iterator[None]:
    try:
        yield
    except PermissionError as error:
        if getattr(error, "winerror", None) is None:
            raise
        raise PermissionError(
            f"Windows does not replace a file that a program or a loaded model has open: {error}. "
            "Close that, or write somewhere else."
        ) from error


@_naming_an_open_file()
def switch(folder: Path, stage: Path, new: Path, arriving: Iterable[Path], outdated: Iterable[Path]) -> None:
    """Give `folder`, which is locked, the `arriving` paths of `new`. What they displace goes into `stage`.

    A rename replaces a symbolic link and never writes through it.
    """
    # Configs and indexes leave first and arrive last, so that a half-made switch is never taken for a model.
    arriving = sorted(arriving, key=lambda path: (path.suffix == ".json", -len(path.parts)))
    outdated = [path for path in outdated if not any(parent in arriving for parent in path.parents)]
    leaving = [path for path in dict.fromkeys([*reversed(arriving), *outdated]) if os.path.lexists(folder / path)]
    if len(arriving) == 1 and not outdated and (new / arriving[0]).is_file():
        (new / arriving[0]).replace(folder / arriving[0])  # Whole by itself, and no reader finds the name vacant.
        return
    for path in leaving:
        (stage / "old" / path).parent.mkdir(parents=True, exist_ok=True)
    moves = [(folder / path, stage / "old" / path) for path in leaving]
    moves += [(new / path, folder / path) for path in arriving]
    entries = [[a.relative_to(folder).as_posix(), b.relative_to(folder).as_posix(), _identity(a)] for a, b in moves]
    with (draft := stage / "journal").open("w", encoding="utf-8") as file:
        json.dump({"stage": stage.name, "moves": entries}, file)
        file.flush()
        os.fsync(file.fileno())
    with uninterrupted():
        draft.rename(folder / JOURNAL)
        try:
            for source, target in moves:
                source.rename(target)
        except BaseException:
            _undo(folder)
            raise
        (folder / JOURNAL).unlink()


def _read_journal(folder: Path) -> tuple[Path, list[_Move]]:
    """A folder may come from anyone, so its journal gets to move nothing outside it."""
    try:
        journal = json.loads((folder / JOURNAL).read_bytes())
        stage, moves = folder / journal["stage"], [_Move(folder / a, folder / b, c) for a, b, c in journal["moves"]]
        paths = [stage, *(path for move in moves for path in move[:2])]
        if all(path.name != ".." and path.parent.resolve().is_relative_to(folder.resolve()) for path in paths):
            return stage, moves
    except (ValueError, KeyError, TypeError):
        pass
    raise OSError(f"{folder / JOURNAL} is damaged")


@uninterrupted()
def _undo(folder: Path) -> None:
    """Old files do not return to a folder that has been written since: an old index would overrule new weights."""
    stage, moves = _read_journal(folder)
    # Nobody writes into a stage, so other times there mean that the folder is a copy, in which only sizes tell.
    staged = ((path, identity) for *paths, identity in moves for path in paths if stage in path.parents)
    is_copy = any(_identity(path) not in (None, identity) for path, identity in staged)

    def is_same(path: Path, identity: Any) -> bool:
        found = _identity(path)
        return _sizes(found) == _sizes(identity) if is_copy else bool(found == identity)

    own: dict[Path, list[Any]] = {}
    for source, target, identity in moves:
        own.setdefault(source if stage in target.parents else target, [None]).append(identity)
    rewritten = {path.parent for path, known in own.items() if not any(is_same(path, each) for each in known)}
    is_withheld = False
    for source, target, identity in reversed(moves):
        if not is_same(target, identity):
            continue
        if source.parent in rewritten or not source.parent.is_dir():
            is_withheld = True
        elif not os.path.lexists(source):
            target.rename(source)
    kept = folder / f"{_KEPT}{stage.name.rpartition('-')[2]}"
    if is_kept := (is_withheld or is_copy) and is_folder(stage):
        stage.rename(kept)
    (folder / JOURNAL).unlink()
    if is_kept:
        outcome = "files have been written there since. Those stay" if is_withheld else "its old files are back"
        message = f"A save into {folder} was killed, and {outcome}. What else it left is in {kept}, for you to delete."
        warnings.warn(printable(message), stacklevel=2)
