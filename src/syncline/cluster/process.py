"""One rank's process, seen from the host that it runs on. Nothing here waits for the rank's cooperation."""

import os
import socket
import threading
from collections.abc import Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import NamedTuple

from syncline.processes.forkserver import ForkRequest
from syncline.processes.supervisor import Supervisor, shared_supervisor
from syncline.processes.tree import EXIT_TIMEOUT_S, how_it_ended, is_stopped


def rank_supervisor() -> Supervisor:
    return shared_supervisor("ranks", with_scratch=True)


class News(NamedTuple):
    """What a look at a rank found. The texts finish a sentence that starts with the rank's name."""

    message: bytes | None = None
    trouble: str | None = None  # it may pass
    end: str | None = None


class RankProcess:
    """Threads do the reading and the writing, since a rank can be stopped halfway through a message."""

    place = ""  # for messages
    entry = "syncline.cluster.worker:serve"  # a subclass may run another

    def __init__(self, preload: Sequence[str]) -> None:
        self._supervisor = rank_supervisor()
        self._child = self._supervisor.fork(ForkRequest.here(self.entry, *preload))
        self._inbox: SimpleQueue[bytes | None] = SimpleQueue()
        self._outbox: SimpleQueue[bytes | None] = SimpleQueue()
        self._threads = [threading.Thread(target=job, daemon=True) for job in (self._read, self._write)]
        for thread in self._threads:
            thread.start()

    def send(self, payload: bytes) -> None:
        self._outbox.put(payload)

    def poll(self, timeout_s: float) -> News:
        """The next message, or else how the process is doing after `timeout_s`."""
        try:
            message = self._inbox.get(timeout=timeout_s)
        except Empty:
            if not self._child.has_ended():
                # Asked of the system, since a heartbeat would also fall silent in a long call that holds the GIL.
                stopped = is_stopped(self._child.process or self._supervisor.process)
                return News(trouble="has been stopped" if stopped else None)
            message = None
        return News(end=self._death()) if message is None else News(message)

    def kill(self) -> None:
        self._child.kill()

    def close(self) -> None:
        """Kills the process, and waits until it is gone."""
        self._child.end()
        self._outbox.put(None)
        with suppress(OSError), socket.socket(fileno=os.dup(self._child.channel.fileno())) as end:
            end.shutdown(socket.SHUT_RDWR)  # wakes the threads
        for thread in self._threads:
            thread.join()
        self._child.close()

    def _read(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                self._inbox.put(self._child.channel.recv_bytes())
        self._inbox.put(None)

    def _write(self) -> None:
        with suppress(OSError):  # a dead rank is reported by `poll`
            while (payload := self._outbox.get()) is not None:
                self._child.channel.send_bytes(payload)
                del payload

    def _death(self) -> str:
        if not self._child.has_ended(EXIT_TIMEOUT_S):
            return "stopped answering"
        if (code := self._child.exit_code) is None:
            return "was lost, along with the process that started it,"
        return how_it_ended(code)
