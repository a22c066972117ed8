"""The processes that run the user's code. Each makes one call at a time, so a deadline ends only that call."""

import contextlib
import itertools
import threading
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

from syncline.errors import InputError, RunError
from syncline.rewards.keeper import Keeper
from syncline.rewards.user_code import LOAD_TIMEOUT_S, refuse_while_loading, try_pickling
from syncline.tools import host
from syncline.tools.host import Contents, Sources

_POLL_S = 0.1


class Lost(Exception):
    """A call gave no answer, and its process is gone."""


@dataclass(frozen=True)
class Process:
    keeper: Keeper
    slot: int
    connection: Connection


class Pool:
    """Starts a process whenever none is idle. Only they import the user's files. Any thread may use it."""

    def __init__(self, sources: Sources) -> None:
        refuse_while_loading()
        self._sources, self._lock, self._slots = sources, threading.Lock(), itertools.count()
        self._idle: list[Process] = []
        self._closed = False
        self._pickled = try_pickling(sources)
        self._keeper = self._new_keeper()
        try:
            process, contents = self._start()
            if contents is None:
                self._kill(process)
                self._keeper.close()
                self._pickled = None
                self._keeper = self._new_keeper()
                process, contents = self._start()
        except BaseException:
            self.close()
            raise
        assert contents is not None
        self.contents = contents
        self.give_back(process)

    def take(self) -> Process:
        while True:
            with self._lock:
                process = self._idle.pop() if self._idle else None
            if process is None:
                return self._start()[0]
            if not process.connection.poll():
                return process
            self._kill(process)  # it died while idle, which is no call's fault

    def give_back(self, process: Process) -> None:
        with self._lock:
            if not self._closed:
                self._idle.append(process)
                return
        process.connection.close()

    def ask(self, process: Process, timeout_s: float, method: str, seed: int, *arguments: Any) -> Any:
        """Calls a method of `Host`. Raises Lost, or InputError with what the user's code did wrong."""
        connection, left_s = process.connection, timeout_s
        try:
            connection.send((method, seed, arguments))
            # Counted in polls, so that the time this job spends suspended is no function's fault.
            while not connection.poll(min(_POLL_S, left_s)):
                if (left_s := left_s - _POLL_S) <= 0:
                    self._kill(process)
                    raise Lost(f"gave no answer in {timeout_s:g} s")
            worked, value = connection.recv()
        except (EOFError, OSError):
            raise Lost(f"crashed its process ({self._kill(process)})") from None
        if not worked:
            raise InputError(value)
        return value

    def close(self) -> None:
        with self._lock:
            self._closed, idle, self._idle = True, self._idle, []
            for process in idle:
                with process.connection, contextlib.suppress(OSError):
                    process.connection.send(None)  # closing isn't enough when a fork holds a copy of this end
            self._keeper.close()

    def _new_keeper(self) -> Keeper:
        return Keeper(None if self._pickled else self._sources, host.__name__)

    def _start(self) -> tuple[Process, Contents | None]:
        with self._lock:
            if self._closed:
                raise RunError("The tools were closed while an episode was using them.")
            slot = next(self._slots)
            try:
                connection = self._keeper.start_worker(slot)
            except ConnectionError:
                self._keeper.close()
                self._keeper = self._new_keeper()
                connection = self._keeper.start_worker(slot)
            except OSError as error:
                raise RunError(
                    f"Another process for tools can't be started ({error}). Lower episodes.max_concurrency."
                ) from None
            process = Process(self._keeper, slot, connection)
        try:
            return process, self.ask(process, LOAD_TIMEOUT_S, "load", 0, self._pickled)
        except Lost as loss:
            raise InputError(f"episodes: loading the tools {loss}. See what importing them does.") from None
        except BaseException:
            self._kill(process)
            raise

    def _kill(self, process: Process) -> str:
        with self._lock, process.connection:
            return process.keeper.kill_worker(process.slot)
