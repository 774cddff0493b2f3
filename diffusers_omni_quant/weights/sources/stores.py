"""The two places that hold files: a folder and a Hub repository. Both name files by relative POSIX paths."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import BinaryIO, cast
from urllib.parse import quote

import huggingface_hub as hub
from huggingface_hub.errors import LocalEntryNotFoundError, RepositoryNotFoundError, RevisionNotFoundError
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_backoff, validate_repo_id

from ...common.errors import InputError

LISTING_TIMEOUT_SECONDS = 30
_BUSY = (408, 429, 500, 502, 503, 504)
FOLDER_DEPTH = 3  # Keeps a reference such as "~" from walking a whole disk.


@dataclass(frozen=True)
class HubOptions:
    """The download arguments of `from_pretrained`, less `revision`, which belongs to the base repository."""

    token: str | bool | None = None
    cache_dir: str | os.PathLike[str] | None = None
    local_files_only: bool = False
    force_download: bool = False

    def __repr__(self) -> str:
        shown = {**vars(self), "token": "***" if isinstance(self.token, str) else self.token}
        return f"HubOptions({', '.join(f'{name}={value!r}' for name, value in shown.items())})"


class Folder:
    def __init__(self, root: Path, depth: int = FOLDER_DEPTH) -> None:
        self.root, self.depth = root, depth

    def __str__(self) -> str:
        return str(self.root)

    @cached_property
    def files(self) -> list[str]:
        paths = (path for level in range(self.depth) for path in self.root.glob("*/" * level + "*"))
        names = (path.relative_to(self.root).as_posix() for path in paths if path.is_file())
        # Hidden files include the "._model.gguf" that macOS leaves on shared drives.
        return sorted(name for name in names if "/." not in f"/{name}")

    def has(self, name: str) -> bool:
        return (self.root / name).is_file()

    def locate(self, name: str) -> str:
        return str(self.root / name)

    def fetch(self, name: str) -> Path:
        return self.root / name

    def missing_bytes(self, names: Sequence[str]) -> int:
        return 0

    def open(self, name: str) -> BinaryIO:
        return (self.root / name).open("rb")


class Repository:
    def __init__(self, repo_id: str, revision: str | None, options: HubOptions) -> None:
        validate_repo_id(repo_id)
        self.repo_id, self.revision, self.options = repo_id, revision, options
        self.cache_dir = None if options.cache_dir is None else Path(options.cache_dir).expanduser()
        self.why_offline: str | None = None
        if options.local_files_only or hub.is_offline_mode():
            self.why_offline = "local_files_only is set" if options.local_files_only else "HF_HUB_OFFLINE is set"
        self._commit: str | None = None
        self.files = self._list()

    def __str__(self) -> str:
        return f"the local cache of {self.repo_id} ({self.why_offline})" if self.why_offline else self.repo_id

    def has(self, name: str) -> bool:
        return name in self.files

    def locate(self, name: str) -> str:
        return f"{self.repo_id}/{name}"

    def fetch(self, name: str) -> Path:
        path = hub.hf_hub_download(
            self.repo_id,
            name,
            revision=self.revision,
            token=self.options.token,
            cache_dir=self.cache_dir,
            local_files_only=self.why_offline is not None,
            force_download=self.options.force_download,
        )
        # A header may have been read from the commit that was listed, and must not be used with another's bytes.
        if self._commit is not None and self._commit not in Path(path).parts:
            raise InputError(f"{self.repo_id} changed while {name} was in use. Load it again.")
        return Path(path)

    def open(self, name: str) -> BinaryIO:
        """A stream whose reads are range requests, unless the cache has the file."""
        revision = self._commit or self.revision
        cached = hub.try_to_load_from_cache(self.repo_id, name, cache_dir=self.cache_dir, revision=revision)
        if isinstance(cached, str) and not self.options.force_download:
            return Path(cached).open("rb")
        if self.why_offline:
            raise InputError(f"force_download cannot apply to {self.locate(name)}: {self.why_offline}.")
        remote = hub.HfFileSystem(token=self.options.token, skip_instance_cache=True)
        return cast(BinaryIO, remote.open(self.locate(name), revision=revision, cache_type="none"))

    def missing_bytes(self, names: Sequence[str]) -> int:
        """What fetching these files would download, or 0 if the Hub does not say."""
        revision = self._commit or self.revision
        cached = (hub.try_to_load_from_cache(self.repo_id, name, self.cache_dir, revision) for name in names)
        missing = [
            name
            for name, path in zip(names, cached, strict=True)
            if self.options.force_download or not isinstance(path, str)
        ]
        if self.why_offline or not missing:
            return 0
        try:
            found = hub.get_paths_info(self.repo_id, missing, revision=revision, token=self.options.token)
        except Exception:  # As in `_list`. The download will report it.
            return 0
        return sum(getattr(each, "size", 0) for each in found)

    def _list(self) -> list[str]:
        if self.why_offline:
            return self._list_cache(None)
        revision = "" if self.revision is None else f"/revision/{quote(self.revision, safe='')}"
        try:
            # `model_info` makes one attempt, and a busy Hub refuses a few.
            response = http_backoff(
                "GET",
                f"{hub.constants.ENDPOINT}/api/models/{self.repo_id}{revision}",
                headers=build_hf_headers(token=self.options.token),
                timeout=LISTING_TIMEOUT_SECONDS,
                follow_redirects=True,
                retry_on_exceptions=(),
                retry_on_status_codes=_BUSY,
            )
            hf_raise_for_status(response)
            listing = response.json()
        except RevisionNotFoundError:
            raise
        except Exception as error:  # Each major version of huggingface_hub raises another HTTP library's errors.
            status = getattr(getattr(error, "response", None), "status_code", None)
            self.why_offline = (
                f"the Hub answered with status {status}"
                if status
                else f"asking the Hub failed with {type(error).__name__}"
            )
            return self._list_cache(error)
        self._commit = listing.get("sha")
        return sorted(sibling["rfilename"] for sibling in listing.get("siblings") or ())

    def _list_cache(self, hub_error: Exception | None) -> list[str]:
        try:
            snapshot = hub.snapshot_download(
                self.repo_id, revision=self.revision, cache_dir=self.cache_dir, local_files_only=True, allow_patterns=[]
            )
        except LocalEntryNotFoundError:
            if isinstance(hub_error, RepositoryNotFoundError):
                cause = "nor a Hub repository that you may read. Check the spelling, or pass a token with access to it."
            elif hub_error is not None:
                raise FileNotFoundError(
                    f"{self.repo_id} is not in the Hub cache, and {self.why_offline}. "
                    "Try again later, or load it once online."
                ) from hub_error
            else:
                cause = f"nor in the Hub cache, and {self.why_offline}. Check the spelling, or load it once online."
            raise FileNotFoundError(f"{self.repo_id} is neither a folder in {Path.cwd()} {cause}") from hub_error
        root = Path(snapshot)
        return sorted(path.relative_to(root).as_posix() for path in root.rglob("*") if path.is_file())


Store = Folder | Repository
