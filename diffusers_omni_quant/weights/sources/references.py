"""Takes apart the text that names a checkpoint."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants

from ...common.errors import InputError
from ...common.switching import recover
from .stores import Folder, HubOptions, Repository, Store

_HUB_HOSTS = ("huggingface.co", "www.huggingface.co", "hf.co")
_FILE_SUFFIXES = (".gguf", ".safetensors")
_TAGGED = re.compile(r"(?P<place>.+):(?P<tag>[\w.-]+)")
_IN_REPOSITORY = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(?:/(?P<path>[^\\]*))?", re.ASCII)
_AT_REVISION = re.compile(r"(?:blob|resolve|raw|tree)/(?P<revision>refs/(?:pr|heads|tags)/[^/]+|[^/]+)/?(?P<path>.*)")
_FORMS = "a local file or folder, owner/repo/file, owner/repo:TYPE, or the URL of a file on the Hugging Face Hub"


@dataclass(frozen=True)
class Reference:
    store: Store
    path: str = ""
    """A file or a folder of the store."""
    tag: str | None = None
    """What follows the colon, such as Q4_K_M."""


def parse_reference(reference: str | os.PathLike[str], options: HubOptions) -> Reference:
    text = os.fspath(reference).strip()
    if not text:
        raise InputError(f"The checkpoint reference is empty. Give {_FORMS}.")
    place, tag = text, None
    if (tagged := _TAGGED.fullmatch(text)) and not _local(text).exists():
        place, tag = tagged["place"], tagged["tag"]
    path = _local(place)
    recover(path if path.is_dir() else path.parent)  # A killed export of two files may have taken one away.
    if path.is_dir():
        return Reference(Folder(path), tag=tag)
    if isinstance(reference, str) and not path.exists():
        if "://" in place or place.startswith(tuple(f"{host}/" for host in _HUB_HOSTS)):
            return _parse_url(place, tag, options)
        match = _IN_REPOSITORY.fullmatch(place)
        if match and not match["repo"].lower().endswith(_FILE_SUFFIXES) and not Path(match["repo"]).is_dir():
            return Reference(Repository(match["repo"], None, options), (match["path"] or "").strip("/"), tag)
    if not path.parent.is_dir():
        raise FileNotFoundError(f"{path} does not exist, and neither does its folder. Give {_FORMS}.")
    return Reference(Folder(path.parent, depth=1), path.name, tag)


def _local(text: str) -> Path:
    # Links stay unresolved: in the Hub cache they lead away from a file's name and from its siblings.
    return Path(os.path.expanduser(text)).absolute()  # noqa: PTH111 (pathlib raises on an unknown "~user")


def _parse_url(text: str, tag: str | None, options: HubOptions) -> Reference:
    url = urlsplit(text if "://" in text else f"https://{text}")
    match = _IN_REPOSITORY.fullmatch(url.path.strip("/"))
    if match and url.netloc.lower() in (*_HUB_HOSTS, urlsplit(constants.ENDPOINT).netloc):
        if not match["path"]:
            return Reference(Repository(match["repo"], None, options), tag=tag)
        if at := _AT_REVISION.fullmatch(match["path"]):
            return Reference(Repository(match["repo"], unquote(at["revision"]), options), unquote(at["path"]), tag)
    raise InputError(f"{text} is not in a model repository of the Hugging Face Hub. Download it, and give its path.")
