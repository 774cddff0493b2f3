"""Finds the weights that `save_pretrained` wrote, in a folder or a repository, as diffusers and transformers would."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import NamedTuple

from ...common.errors import InputError
from ...common.strict_json import parse_json
from .file import File
from .stores import Folder, HubOptions, Repository, Store


class WeightNames(NamedTuple):
    safetensors: str
    pickle: str
    prefers_index: bool
    """Whether an index wins over a single file beside it."""


@dataclass
class SavedWeights:
    store: Store
    path: str
    """Of the single file, or of the index."""
    index: dict[str, str] | None = None

    def files(self) -> list[File]:
        if self.index is None:
            return [File(self.store, self.path)]
        shards = [(PurePosixPath(self.path).parent / name).as_posix() for name in sorted(set(self.index.values()))]
        if missing := [shard for shard in shards if not self.store.has(shard)]:
            raise FileNotFoundError(f"{self.store} lacks {missing[0]!r}, which {self.path} lists. Download it again.")
        return [File(self.store, shard) for shard in shards]


def store_at(location: str | os.PathLike[str], revision: str | None, options: HubOptions) -> Store:
    folder = Path(location).expanduser()
    return (
        Folder(folder)
        if folder.exists() or folder.is_absolute()
        else Repository(os.fspath(location), revision, options)
    )


def find_weights(
    location: str | os.PathLike[str],
    names: WeightNames,
    options: HubOptions,
    subfolder: str | None = None,
    revision: str | None = None,
    variant: str | None = None,
    use_safetensors: bool | None = None,
) -> SavedWeights:
    if Path(location).is_file():
        return SavedWeights(Folder(Path(location).parent), Path(location).name)
    store, tag = store_at(location, revision, options), f".{variant}" if variant else ""
    kinds = {None: names[:2], True: names[:1], False: names[1:2]}[use_safetensors]
    tried = []
    for name in kinds:
        stem, suffix = name.rsplit(".", 1)
        single, indexes = f"{stem}{tag}.{suffix}", (f"{name}.index{tag}.json", f"{stem}{tag}.{suffix}.index.json")
        tried.append(single)
        for candidate in (*indexes, single) if names.prefers_index else (single, *indexes):
            if store.has(path := PurePosixPath(subfolder or "", candidate).as_posix()):
                return SavedWeights(store, path, None if candidate == single else _read_index(File(store, path)))
    raise FileNotFoundError(
        f"There is no {' or '.join(tried)}, whole or in shards, in {store.locate(subfolder or '')}."
    )


def _read_index(file: File) -> dict[str, str]:
    index = parse_json(file.download().read_bytes(), str(file))
    shards = index.get("weight_map") if isinstance(index, dict) else None
    if not (shards and isinstance(shards, dict) and all(isinstance(shard, str) for shard in shards.values())):
        raise InputError(f"{file} has no weight_map of tensors to files. Download it again.")
    for shard in set(shards.values()):
        # Windows' rules cover both kinds of separator, and drives.
        if PureWindowsPath(shard).anchor or ".." in PureWindowsPath(shard).parts:
            raise InputError(f"{file} points to {shard!r}, which is outside its folder.")
    return shards
