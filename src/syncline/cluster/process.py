"""One rank's process, seen from the host that it runs on. Nothing here waits for the rank's cooperation."""

import signal
import threading
from collections.abc import Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import NamedTuple

import psutil

from syncline.cluster.forkserver import shared_server

_WORKER = "syncline.cluster.worker"
_EXIT_TIMEOUT_S = 5.0


class News(NamedTuple):
    """What a look at a rank found. The texts finish a sentence that starts with the rank's name."""

    message: bytes | None = None
    trouble: str | None = None  # it may pass
    end: str | None = None


class RankProcess:
    """Threads do the reading and the writing, since a rank can be stopped halfway through a message."""

    place = ""  # for messages

    def __init__(self, preload: Sequence[str]) -> None:
        self._server = shared_server()
        self._child = self._server.fork(f"{_WORKER}:serve", (_WORKER, *preload))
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
            if not self._child.has_ended(0):
                return News(trouble="has been stopped" if self._stopped() else None)
            message = None
        return News(end=self._death()) if message is None else News(message)

    def kill(self) -> None:
        self._child.kill()

    def close(self) -> None:
        """After `kill`: waits until the process is gone."""
        self._child.has_ended(_EXIT_TIMEOUT_S)
        self._outbox.put(None)
        self._child.hang_up()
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

    def _stopped(self) -> bool:
        # Asked of the system, since a heartbeat would also fall silent in a long call that holds the GIL.
        with suppress(psutil.NoSuchProcess):
            process = self._child.process or psutil.Process(self._server.pid)
            return process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
        return False

    def _death(self) -> str:
        if not self._child.has_ended(_EXIT_TIMEOUT_S):
            return "stopped answering"
        if (code := self._child.exit_code) is None:
            self._server.stop()  # while it is dying, the next group could still take it for alive
            return "was lost, along with the process that started it,"
        if code >= 0:
            return f"exited with status {code}"
        hint = ", which the system sends when memory runs out" if -code == signal.SIGKILL else ""
        return f"was ended by signal {-code} ({signal.strsignal(-code)}{hint})"
