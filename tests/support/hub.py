"""A stand-in for the Hugging Face Hub on loopback: it serves folders as repositories and logs every request.

Use the `hub` fixture, or:

    with serve_hub(tmp_path / "cache") as hub:
        hub.add("owner/repo", folder)
        DiffusionPipeline.from_pretrained("owner/repo")
        assert "vae/config.json" in hub.downloads("owner/repo")
"""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

import pytest
from huggingface_hub import constants, hf_api

_API = re.compile(
    r"/api/models/(?P<repo>[^/]+/[^/]+)(/(?P<verb>revision|tree|paths-info)/(?P<rev>[^/]+)/?(?P<path>.*))?"
)
_FILE = re.compile(r"/(?P<repo>[^/]+/[^/]+)/(?P<verb>resolve)/(?P<rev>[^/]+)/(?P<path>.+)")


@dataclass
class Request:
    method: str
    url: str
    user_agent: str
    repo: str | None = None
    file: str | None = None
    bytes_sent: int = 0
    partial: bool = False


class Hub:
    def __init__(self, url):
        self.url = url
        self.requests = []
        self.revisions = {}
        self.tokens = {}
        self.refusals = []  # Statuses with which to answer the next requests.
        self.down = False  # Set it to drop every connection.

    def add(self, repo_id, folder, revision="main", token=None):
        """Serve `folder`. With `token` the repository is gated: anyone may list it, but files need the token."""
        self.revisions.setdefault(repo_id, {})[revision] = Path(folder)
        self.tokens[repo_id] = token

    def downloads(self, repo_id=None):
        """The files of which any bytes were asked for."""
        wanted = (request for request in self.requests if repo_id in (None, request.repo))
        return {request.file for request in wanted if request.method == "GET" and request.file}


def _files(folder):
    return {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*")) if path.is_file()}


def _digest(*paths):
    state = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in paths]
    return hashlib.sha1(repr(state).encode()).hexdigest()


def _commit(folder):
    return _digest(*_files(folder).values())


def _entry(folder, path):
    kind = "file" if path.is_file() else "directory"
    return {
        "type": kind,
        "path": path.relative_to(folder).as_posix(),
        "size": path.stat().st_size,
        "oid": _digest(path),
    }


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        """Requests go to `Hub.requests`, not to stderr."""

    def answer(self):
        hub, url = self.server.hub, urlsplit(self.path)
        self.logged = Request(self.command, self.path, self.headers.get("User-Agent", ""))
        hub.requests.append(self.logged)
        form = parse_qs(self.rfile.read(int(self.headers.get("Content-Length", 0))).decode())
        if hub.down:
            return None
        if hub.refusals:
            return self.send(hub.refusals.pop(), b"", {})
        route = _API.fullmatch(url.path) or _FILE.fullmatch(url.path)
        if route is None:
            return self.refuse(404, "NotFound")
        repo, verb, name = route["repo"], route["verb"], unquote(route["path"] or "")
        self.logged.repo, self.logged.file = repo, name if verb == "resolve" else None
        if repo not in hub.revisions:
            return self.refuse(404, "RepoNotFound")
        by_commit = {_commit(folder): folder for folder in hub.revisions[repo].values()}
        folder = (by_commit | hub.revisions[repo]).get(unquote(route["rev"] or "main"))
        if folder is None:
            return self.refuse(404, "RevisionNotFound")

        if verb == "resolve":
            if hub.tokens[repo] and self.headers.get("Authorization") != f"Bearer {hub.tokens[repo]}":
                return self.refuse(401, "GatedRepo")
            return self.send_file(folder, name)
        if verb == "paths-info":
            return self.send_json([_entry(folder, folder / path) for path in form["paths"] if (folder / path).exists()])
        if verb == "tree":
            if not (folder / name).is_dir():
                return self.refuse(404, "EntryNotFound")
            paths = (folder / name).glob("**/*" if "recursive=true" in url.query.lower() else "*")
            return self.send_json([_entry(folder, path) for path in sorted(paths)])
        siblings = [{"rfilename": name} for name in _files(folder)]
        return self.send_json({"id": repo, "sha": _commit(folder), "siblings": siblings, "tags": []})

    do_GET = do_HEAD = do_POST = answer

    def send_file(self, folder, name):
        headers = {"X-Repo-Commit": _commit(folder)}
        if name not in _files(folder):
            return self.send(404, b"", headers | {"X-Error-Code": "EntryNotFound"})
        data = (folder / name).read_bytes()
        headers |= {"ETag": f'"{_digest(folder / name)}"', "Accept-Ranges": "bytes"}
        if span := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            self.logged.partial = True
            first, last = int(span[1]), min(int(span[2] or len(data)), len(data) - 1)
            headers["Content-Range"] = f"bytes {first}-{last}/{len(data)}"
            return self.send(206, data[first : last + 1], headers)
        return self.send(200, data, headers)

    def send_json(self, value):
        self.send(200, json.dumps(value).encode(), {"Content-Type": "application/json"})

    def refuse(self, status, code):
        self.send(status, b"", {"X-Error-Code": code})

    def send(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.logged.bytes_sent = len(body)
            self.wfile.write(body)


@contextmanager
def serve_hub(cache_dir):
    """Point this process and its children at an empty Hub, with `cache_dir` as the default cache and no token."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server, pytest.MonkeyPatch.context() as patch:
        url = f"http://127.0.0.1:{server.server_port}"
        server.hub = Hub(url)
        settings = {
            "HF_HUB_CACHE": str(cache_dir),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }
        for name, value in settings.items():
            patch.setattr(constants, name, value)
            patch.setenv(name, str(value))
        patch.setenv("HF_ENDPOINT", url)
        patch.setattr(constants, "ENDPOINT", url)
        patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        # These two clients keep the endpoint that they were made with.
        patch.setattr(hf_api.api, "endpoint", url)
        patch.setattr("transformers.utils.hub._hf_api", None, raising=False)

        thread = threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01})
        thread.start()
        try:
            yield server.hub
        finally:
            server.shutdown()
            thread.join()


@pytest.fixture
def hub(tmp_path):
    with serve_hub(tmp_path / "hub-cache") as served:
        yield served
