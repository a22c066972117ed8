"""Rank processes that serve one group after another, which spares each test their start and their cold caches.

A test module asks for them with `pytestmark = pytest.mark.usefixtures("reused_ranks")`. Every group still gets a new
process group and new workers. A test that kills, stops or patches its ranks takes the `new_ranks` fixture too.
"""

import gc
import os
import threading
import time
from contextlib import contextmanager
from unittest import mock

import psutil
import torch.distributed as dist

from syncline.cluster import local, worker
from syncline.cluster.process import News, RankProcess

RELEASE = b""  # ends a group's lease of a rank, and comes back once the rank is free
RELEASE_TIMEOUT_S = 10
MOST_THREADS = 50  # DTensor's caches keep old process groups, whose threads go on polling


class _LeasedChannel:
    """To the worker, the end of its lease looks like the end of its controller."""

    def __init__(self, channel):
        self._channel, self.released, self.poll = channel, False, channel.poll

    def recv_bytes(self):
        if self.released or (message := self._channel.recv_bytes()) == RELEASE:
            self.released = True
            raise EOFError
        return message

    def send_bytes(self, payload):
        if not self.released:
            self._channel.send_bytes(payload)


def serve(channel):
    while True:
        worker.serve(leased := _LeasedChannel(channel))
        if not leased.released:
            return
        if dist.is_initialized():
            dist.destroy_process_group()
        gc.collect()
        if psutil.Process().num_threads() > MOST_THREADS:
            return
        channel.send_bytes(RELEASE)


class _ReusedProcess(RankProcess):
    entry = f"{__name__}:serve"


class _Lease:
    """A group's line to a rank. Closing it puts the process back among the `idle`."""

    place = ""

    def __init__(self, idle, preload):
        self._process = idle.pop() if idle else _ReusedProcess([*preload, __name__, "pytest", "tests.ranks"])
        self._idle, self._released, self._polling = idle, False, threading.Lock()
        self.send = self._process.send

    def poll(self, timeout_s):
        with self._polling:
            news = News() if self._released else self._process.poll(timeout_s)
            self._released |= news.message == RELEASE
            return News() if self._released else news

    def kill(self):
        self.send(RELEASE)

    def close(self):
        deadline = time.monotonic() + RELEASE_TIMEOUT_S
        while not self._released and time.monotonic() < deadline and not self.poll(0.1).end:
            pass
        if self._released:
            self._idle.append(self._process)
        else:
            self._process.close()


@contextmanager
def reusing_ranks():
    idle = {}

    def lease(preload):
        inherited = os.getcwd(), *(item for item in os.environ.items() if item[0] != "PYTEST_CURRENT_TEST")
        return _Lease(idle.setdefault(inherited, []), preload)

    try:
        with mock.patch.object(local, "RankProcess", lease):
            yield
    finally:
        for process in (process for processes in idle.values() for process in processes):
            process.close()
