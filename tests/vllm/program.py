"""A `vllm` for a run to start. It only relays to a mock, but its processes are real."""

import json
import sys
from pathlib import Path

import psutil

from tests.vllm.mock_server import LOAD


class Program:
    def __init__(self, folder, mock):
        self.mock, self._notes, self.path = mock, folder / "starts.jsonl", folder / "vllm"
        relay = Path(__file__).with_name("relay.py")
        self.path.write_text(
            f'#!/bin/sh\nexec "{sys.executable}" "{relay}" "{self._notes}" {mock.port} "$@"\n'
        )
        self.path.chmod(0o755)
        self.key = f"rollout.vllm.executable={self.path}"

    def starts(self):
        return [json.loads(line) for line in self._notes.read_text().splitlines()]

    def leftovers(self):
        folders = [Path(start["env"]["VLLM_RPC_BASE_PATH"]) for start in self.starts()]
        folders += [Path(body["kwargs"]["weights_path"]).parent for r, body in self.mock.calls if r == LOAD]
        pids = [pid for start in self.starts() for pid in start["pids"]]
        return [folder for folder in folders if folder.exists()] + [pid for pid in pids if is_running(pid)]


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
