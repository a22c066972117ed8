"""As much of a W&B server, on loopback, as its own client needs to open, feed and resume runs."""

import gzip
import json
import struct
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest


class Server(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.history = {}  # by run id
        self.status = 200  # of uploads

    def rows(self, run_id, metric):
        return [(row["step"], row[metric]) for row in self.history[run_id] if metric in row]

    def answer(self, query, variables):
        project = {"id": "p", "name": "syncline", "entity": {"id": "e", "name": "me"}}
        if "RunResumeStatus" in query:
            if (rows := self.history.get(name := variables["name"])) is None:
                return {"model": {**project, "bucket": None}}
            counts = {"historyLineCount": len(rows), "eventsLineCount": 0, "logLineCount": 0}
            tails = {"historyTail": json.dumps([json.dumps(row) for row in rows[-1:]]), "eventsTail": "[]"}
            texts = {"summaryMetrics": "{}", "config": "{}", "wandbConfig": '{"t": 1}'}
            return {"model": {**project, "bucket": {"id": name, "name": name, **counts, **tails, **texts}}}
        if "upsertBucket" in query:
            self.history.setdefault(name := variables.get("name") or variables["id"], [])
            return {"upsertBucket": {"bucket": {"id": name, "name": name, "project": project}}}
        if "createRunFiles" in query:
            return {"createRunFiles": {"runID": "r", "uploadHeaders": [], "files": []}}
        return {
            "viewer": {"id": "v", "entity": "me", "username": "me", "flags": "{}", "teams": {"edges": []}}
        }


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = gzip.decompress(body) if self.headers.get("Content-Encoding") == "gzip" else body
        status, answer = 200, {}
        if self.path.endswith("/graphql"):
            request = json.loads(body)
            answer = {"data": self.server.answer(request["query"], request.get("variables"))}
        elif self.path.endswith("/file_stream") and (status := self.server.status) == 200:
            chunk = json.loads(body).get("files", {}).get("wandb-history.jsonl", {})
            self.server.history[self.path.split("/")[-2]] += map(json.loads, chunk.get("content", []))
        self.send_response(status)
        self.send_header("Content-Length", str(len(text := json.dumps(answer).encode())))
        self.end_headers()
        self.wfile.write(text)

    def log_message(self, *_):
        pass


def private_environment(folder):
    """Keeps W&B's client from the user's settings, from reporting errors and from probing the machine."""
    folders = {f"WANDB_{kind}_DIR": str(folder) for kind in ("CACHE", "CONFIG", "DATA")}
    return {
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "WANDB__DISABLE_STATS": "true",
        **folders,
    }


@contextmanager
def serving(folder):
    wandb = pytest.importorskip("wandb")
    with Server() as server, pytest.MonkeyPatch.context() as patch:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        online = {"WANDB_MODE": "online", "WANDB_BASE_URL": url, "WANDB_API_KEY": "a1" * 20}
        for name, value in (private_environment(folder) | online).items():
            patch.setenv(name, value)
        patch.setenv("WANDB__STATS_COREWEAVE_METADATA_BASE_URL", url)
        try:
            yield server
        finally:
            wandb.teardown()
            server.shutdown()


def wandb_records(path):
    """Its file is a LevelDB log: blocks of 32 KiB, holding pieces of records under 7-byte headers."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, pieces = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if (left := -at % 32768) and left < 7:
            at += left
            continue
        _, length, kind = struct.unpack_from("<IHB", data, at)
        pieces, at = pieces + data[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):  # whole, or last
            yield Record.FromString(pieces)
            pieces = b""
