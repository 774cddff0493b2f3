"""Writes beside what is there, and switches only once everything is written."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import signal
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import filelock

PREFIX = ".omni-quant-partial-"
_TERMINATED = 128 + signal.SIGTERM


@contextlib.contextmanager
def staged(folder: Path, outdated: Callable[[Path], Iterable[Path]] = lambda new: ()) -> Iterator[Path]:
    """Gives an empty folder of the same name, whose files then take their places in `folder`.

    `outdated`, given that folder, lists other files of `folder` that go with the switch, as relative paths.
    """
    folder = folder.absolute()  # As `mkdtemp` makes it from Python 3.12 on.
    created = next((each for each in (*reversed(folder.parents), folder) if not each.exists()), None)
    folder.mkdir(parents=True, exist_ok=True)
    clear_abandoned(folder)
    stage = Path(tempfile.mkdtemp(prefix=PREFIX, dir=folder))
    new = stage / "new" / (folder.resolve().name or "root")  # `push_to_hub=True` names the repository after it.
    try:
        with _handling([signal.SIGTERM], _exit, only_default=True), _lock(stage):
            new.mkdir(parents=True)
            yield new
            moves = list(_moves(new, folder, stage / "old", outdated(new)))
            _switch(stage, moves)
    except BaseException:
        shutil.rmtree(stage, ignore_errors=True)
        if created is not None:
            with contextlib.suppress(OSError):  # Someone else has written there meanwhile.
                for each in (folder, *folder.parents):
                    each.rmdir()
                    if each == created:
                        break
        raise
    shutil.rmtree(stage, ignore_errors=True)


def clear_abandoned(folder: Path) -> None:
    """Remove what killed processes left in `folder`. One that was killed while it switched has its switch undone."""
    for stage in folder.glob(f"{PREFIX}*"):
        if stage.is_symlink():
            continue
        with contextlib.suppress(filelock.Timeout):
            with _lock(stage):
                if (journal := stage / "moves.json").exists():
                    moves = [(folder / source, folder / target) for source, target in json.loads(journal.read_text())]
                    if all(path.parent.resolve().is_relative_to(folder.resolve()) for move in moves for path in move):
                        _undo(moves)
            shutil.rmtree(stage, ignore_errors=True)


def _lock(stage: Path) -> filelock.BaseFileLock:
    return filelock.FileLock(stage / "lock", timeout=0)


def _moves(new: Path, folder: Path, old: Path, outdated: Iterable[Path]) -> Iterator[tuple[Path, Path]]:
    """Renames alone, which replace a symbolic link and never write through it. What they displace goes into `old`."""

    def entries(source: Path) -> Iterator[Path]:
        for entry in sorted(source.iterdir()):
            target = folder / entry.relative_to(new)
            is_merged = entry.is_dir() and target.is_dir() and not target.is_symlink()
            yield from entries(entry) if is_merged else [entry.relative_to(new)]

    old.mkdir()
    # Configs and indexes leave first and arrive last, so that a half-made switch is never taken for a model.
    arriving = sorted(entries(new), key=lambda path: (path.suffix == ".json", -len(path.parts)))
    beyond_links = [path for path in outdated if not any(parent in arriving for parent in path.parents)]
    leaving = dict.fromkeys([*reversed(arriving), *beyond_links])
    yield from ((folder / path, old / str(i)) for i, path in enumerate(leaving) if os.path.lexists(folder / path))
    yield from ((new / path, folder / path) for path in arriving)


def _switch(stage: Path, moves: list[tuple[Path, Path]]) -> None:
    for path in (path for path in (stage / "new").rglob("*") if path.is_file()):
        with path.open("rb+") as file:
            os.fsync(file.fileno())
    journal, draft = stage / "moves.json", stage / "moves.draft"
    draft.write_text(json.dumps([[str(path.relative_to(stage.parent)) for path in move] for move in moves]))
    draft.rename(journal)
    held: list[int] = []
    with _handling([signal.SIGINT, signal.SIGTERM], lambda number, frame: held.append(number)):
        try:
            for source, target in moves:
                source.rename(target)
        except BaseException:
            _undo(moves)
            raise
        journal.unlink()
    for number in held:
        signal.raise_signal(number)


def _undo(moves: list[tuple[Path, Path]]) -> None:
    for source, target in reversed(moves):
        if os.path.lexists(target) and not os.path.lexists(source):
            target.rename(source)


def _exit(number: int, frame: Any) -> None:
    raise SystemExit(_TERMINATED)


@contextlib.contextmanager
def _handling(numbers: list[signal.Signals], handler: Any, only_default: bool = False) -> Iterator[None]:
    before = {number: signal.getsignal(number) for number in numbers}
    before = {n: old for n, old in before.items() if old is not None and (old == signal.SIG_DFL or not only_default)}
    if threading.current_thread() is not threading.main_thread():  # Python lets no other thread set a handler.
        before = {}
    for number in before:
        signal.signal(number, handler)
    try:
        yield
    finally:
        for number, old in before.items():
            signal.signal(number, old)
