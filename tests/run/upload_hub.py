"""As much of the Hugging Face Hub as a push needs, and a download of what was pushed, on loopback."""

import base64
import hashlib
import json
import re
from dataclasses import dataclass, field
from http.server import ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from tests.data import hub

TOKEN = "hf_" + "AbCdEfGhIjKlMnOpQrStUvWxYz01234567"


@dataclass
class Repository:
    private: bool
    files: dict = field(default_factory=dict)
    commits: int = 0


class Hub(ThreadingHTTPServer):
    """TOKEN may write under ada/. Weights go through LFS."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        # `failing`: parts of the paths that give 500.
        self.repositories, self.blobs, self.failing = {}, {}, ()


def is_large(name):
    return name.endswith(".safetensors")


def oid(name, data):
    if is_large(name):
        return hashlib.sha256(data).hexdigest()
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


class Handler(hub.Handler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        path, server = unquote(urlsplit(self.path).path), self.server
        if any(part in path for part in server.failing):
            return self.answer({"error": "Out of order"}, 500)
        if path.startswith("/blobs/"):
            server.blobs[hashlib.sha256(body).hexdigest()] = body
            return self.answer({})
        if self.headers.get("Authorization") != f"Bearer {TOKEN}":
            return self.answer({"error": "Invalid credentials"}, 401)
        if path == "/api/validate-yaml":
            return self.answer({})
        if path == "/api/repos/create":
            return self.create(json.loads(body))
        route = re.fullmatch(r"(?:/api/models)?/([\w-]+/[\w-]+)(?:\.git)?/?([\w-]*)/?([^/]*)/?(.*)", path)
        if not route or route[1] not in server.repositories:
            return self.send(404, b"", {"X-Error-Code": "RepoNotFound"})
        self.in_repository(server.repositories[route[1]], route[1], route[2], route[4], body)

    do_HEAD = do_POST = do_PUT = do_GET

    def create(self, asked):
        name, known = f"{asked['organization']}/{asked['name']}", self.server.repositories
        if not name.startswith("ada/"):
            return self.answer({"error": "You don't have the rights"}, 403)
        status = 409 if name in known else 200
        known.setdefault(name, Repository(asked.get("private") or asked.get("visibility") == "private"))
        self.answer({"url": f"{self.server.url}/{name}"}, status)

    def in_repository(self, repository, name, action, file, body):
        files, commit = repository.files, f"{repository.commits:040}"
        if action == "resolve" and file in files:
            return self.send(200, files[file], {"X-Repo-Commit": commit, "ETag": oid(file, files[file])})
        if action in ("resolve", "tree"):
            return self.send(404, b"", {"X-Repo-Commit": commit, "X-Error-Code": "EntryNotFound"})
        if action in ("", "revision"):
            siblings = [{"rfilename": each} for each in files]
            return self.answer(
                {"id": name, "sha": commit, "private": repository.private, "siblings": siblings}
            )
        if not name.startswith("ada/"):
            return self.answer({"error": "You may only read"}, 403)
        if action == "preupload":
            modes = [
                {"path": path, "uploadMode": "lfs" if is_large(path) else "regular", "shouldIgnore": False}
                | ({"oid": oid(path, files[path])} if path in files else {})
                for path in (each["path"] for each in json.loads(body)["files"])
            ]
            return self.answer({"files": modes})
        if action == "info":
            upload = {"actions": {"upload": {"href": f"{self.server.url}/blobs/"}}}
            wanted = json.loads(body)["objects"]
            return self.answer(
                {"objects": [o if o["oid"] in self.server.blobs else o | upload for o in wanted]}
            )
        if action == "commit":
            repository.commits += 1
            for kind, value in ((each["key"], each["value"]) for each in map(json.loads, body.splitlines())):
                if kind == "file":
                    files[value["path"]] = base64.b64decode(value["content"])
                elif kind == "lfsFile":
                    files[value["path"]] = self.server.blobs[value["oid"]]
                elif kind == "deletedFile":
                    del files[value["path"]]
        url = f"{self.server.url}/{name}/commit/{commit}"
        self.answer({"commitUrl": url, "commitOid": commit})

    def answer(self, value, status=200):
        self.send(status, json.dumps(value).encode(), {"Content-Type": "application/json"})
