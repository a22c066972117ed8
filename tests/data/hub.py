"""As much of the Hugging Face Hub as `datasets` and `snapshot_download` need, on loopback."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import PurePosixPath
from urllib.parse import parse_qs, unquote, urlsplit

import datasets
import huggingface_hub.constants
import pytest

CARD = b"""---
configs:
- config_name: main
  default: true
  data_files: [%s]
---
"""


class Hub(ThreadingHTTPServer):
    """It has one dataset, and one model, owner/model."""

    def __init__(self, dataset):
        super().__init__(("127.0.0.1", 0), Handler)
        self.dataset, self.url = dataset, f"http://127.0.0.1:{self.server_port}"
        self.commits, self.refs, self.model_refs = {}, {}, {}

    def commit(self, files, *tags):
        """Each file is named after its split."""
        splits = ", ".join(f"{{split: {name.partition('.')[0]}, path: {name}}}" for name in files)
        return self.commit_folder({"README.md": CARD % splits.encode(), **files}, *tags)

    def commit_folder(self, files, *tags):
        """With the files as they are, and a card only if they have one."""
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        self.commits[commit] = files
        self.refs |= dict.fromkeys(["main", commit, *tags], commit)
        return commit

    def commit_model(self, files):
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        self.commits[commit] = files
        self.model_refs |= dict.fromkeys(["main", commit], commit)
        return commit


def _tree(files, folder, is_recursive):
    folders = {str(parent) for each in files for parent in PurePosixPath(each["path"]).parents} - {"."}
    entries = [{"type": "directory", "path": path, "oid": "0" * 40} for path in sorted(folders)] + files
    inside = slice(None if is_recursive else 1)
    return [each for each in entries if PurePosixPath(folder) in PurePosixPath(each["path"]).parents[inside]]


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_): ...

    def do_GET(self):
        asked = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        path = urlsplit(self.path).path
        route = re.fullmatch(
            rf"(?:/api)?(/datasets/{self.server.dataset}|(?:/models)?/owner/model)(?:/([\w-]+)/([^/]+)/?(.*))?",
            path,
        )
        if not route:
            return self.send(404, b"", {"X-Error-Code": "RepoNotFound"})
        repository, kind, revision, name = (part and unquote(part) for part in route.groups())
        refs = self.server.refs if "datasets" in repository else self.server.model_refs
        if not (commit := refs.get(revision or "main")):
            return self.send(404, b"", {"X-Error-Code": "RevisionNotFound"})
        files, headers = self.server.commits[commit], {"X-Repo-Commit": commit}
        listing = [
            {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
            for name, data in files.items()
        ]
        if kind == "resolve" and name in files:
            return self.send(200, files[name], headers | {"ETag": hashlib.sha1(files[name]).hexdigest()})
        if kind == "tree":
            listing = _tree(listing, name, "recursive=true" in self.path.lower())
        if name and not (kind == "tree" and listing):
            return self.send(404, b"", headers | {"X-Error-Code": "EntryNotFound"})
        if kind == "paths-info":
            listing = [
                entry for entry in _tree(listing, "", True) if entry["path"] in parse_qs(asked)["paths"]
            ]
        answer = (
            listing
            if kind in ("tree", "paths-info")
            else {"id": "/".join(repository.split("/")[-2:]), "sha": commit}
        )
        self.send(200, json.dumps(answer).encode(), headers)

    do_HEAD = do_POST = do_GET

    def send(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)


@contextmanager
def serving(caches, dataset="owner/set"):
    """Meanwhile the two libraries take it for the real one."""
    with Hub(dataset) as hub, pytest.MonkeyPatch.context() as monkeypatch:
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        for name, value in {
            "HF_ENDPOINT": hub.url,
            "HF_DATASETS_CACHE": caches / "datasets",
            "DOWNLOADED_DATASETS_PATH": caches / "downloads",
            "HF_HUB_OFFLINE": False,
            "HF_UPDATE_DOWNLOAD_COUNTS": False,  # these two would call other hosts
            "USE_PARQUET_EXPORT": False,
        }.items():
            monkeypatch.setattr(datasets.config, name, value)
        for name, value in {
            "ENDPOINT": hub.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(caches / "hub"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        yield hub
        hub.shutdown()
