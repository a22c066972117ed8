"""The processes that run the user's code. Each makes one call at a time, so a deadline ends only that call."""

import contextlib
import itertools
import threading
import time
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

from syncline.config.secrets import scrub, scrub_keys
from syncline.episodes import host
from syncline.episodes.host import Answer, Contents, Sources
from syncline.errors import InputError, RunError, Stopped
from syncline.rewards.keeper import SIGNAL_SPREAD_S, Keeper
from syncline.rewards.user_code import LOAD_TIMEOUT_S, refuse_while_loading, remember_bound, try_pickling
from syncline.rewards.values import scrubbed
from syncline.stopping import stop_signal

_POLL_S = 0.1


class Lost(RunError):
    """A call gave no answer, and its process is gone."""


class Signalled(Lost):
    """A signal came that was no request to stop. What was under way can't be trusted, and may be tried again."""


@dataclass
class Process:
    slot: int
    connection: Connection
    signals: int  # the keeper's count when it started
    settles_at: float = 0.0  # by when a stop that changed its last answer will be known


class Pool:
    """Starts a process whenever none is idle. Only they import the user's files. Any thread may use it."""

    def __init__(self, sources: Sources) -> None:
        refuse_while_loading()
        self._sources, self._lock, self._slots = sources, threading.Lock(), itertools.count()
        self._idle: list[Process] = []
        self._closed = False
        for source in (*sources.tools, sources.environment_factory):
            remember_bound(source)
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
        if stop_signal():
            self._keeper.check_stop()
        while True:
            with self._lock:
                process = self._idle.pop() if self._idle else None
            if process is None:
                return self._start()[0]
            if process.signals == self._keeper.signals and not process.connection.poll():
                return process
            self._kill(process)  # it died or was signalled while idle, which is no call's fault

    def give_back(self, process: Process) -> None:
        with self._lock:
            if not self._closed:
                self._idle.append(process)
                return
        process.connection.close()

    def ask(self, process: Process, timeout_s: float, method: str, seed: int, *arguments: Any) -> Any:
        """Calls a method of `Host`. Raises InputError with what the user's code did wrong.

        After Lost or Stopped, the process is gone.
        """
        try:
            answer = self._exchange(process, timeout_s, (method, seed, arguments))
            if answer.kind == "crashed":
                self._kill(process)
            if answer.kind != "done":
                time.sleep(SIGNAL_SPREAD_S)
            failed = answer.kind != "done" or (method == "call" and not answer.value[0])
            if self._keeper.check_stop(failed=failed) != process.signals:
                raise Signalled("was interrupted by a signal")
        except (Signalled, Stopped):
            self._kill(process)
            raise
        process.settles_at = time.monotonic() + SIGNAL_SPREAD_S if failed or answer.ran_programs else 0.0
        if method == "attributes" and answer.kind == "done":
            return answer.value  # for the user's own rewards
        is_for_user = answer.kind != "done" and method != "call"  # the rest is the task's own text
        value = scrubbed(answer.value, scrub if is_for_user else scrub_keys)
        if answer.kind != "done":
            raise Lost(value) if answer.kind == "crashed" else InputError(value)
        return value

    def settle(self, settles_at: float) -> None:
        """Raises Stopped if a stop may have changed the answers that settle by then."""
        time.sleep(max(0.0, settles_at - time.monotonic()))
        self._keeper.check_stop()

    def close(self) -> None:
        with self._lock:
            self._closed, idle, self._idle = True, self._idle, []
            for process in idle:
                with process.connection, contextlib.suppress(OSError):
                    process.connection.send(None)  # closing isn't enough when a fork holds a copy of this end
            self._keeper.close()

    def _exchange(self, process: Process, timeout_s: float, question: tuple[Any, ...]) -> Answer:
        connection, left_s = process.connection, timeout_s
        try:
            connection.send(question)
            # Counted in polls, so that the time this job spends suspended is no function's fault.
            while not connection.poll(min(_POLL_S, left_s)):
                if stop_signal():
                    self._keeper.check_stop()
                if (left_s := left_s - _POLL_S) <= 0:
                    return Answer("crashed", f"gave no answer in {timeout_s:g} s", False)
            return connection.recv()
        except (EOFError, OSError):
            return Answer("crashed", f"crashed its process ({self._kill(process)})", False)

    def _new_keeper(self) -> Keeper:
        return Keeper(None if self._pickled else self._sources, host.__name__)

    def _start(self) -> tuple[Process, Contents | None]:
        with self._lock:
            if self._closed:
                raise RunError("The tools were closed while an episode was using them.")
            slot = next(self._slots)
            try:
                connection = self._keeper.start_worker(slot)
            except OSError as error:
                raise RunError(
                    f"Another process for tools can't be started ({error}). Lower episodes.max_concurrency."
                ) from None
            process = Process(slot, connection, self._keeper.signals)
        try:
            return process, self.ask(process, LOAD_TIMEOUT_S, "load", 0, self._pickled)
        except Signalled:
            raise
        except Lost as loss:
            raise InputError(f"episodes: loading the tools {loss}. See what importing them does.") from None
        except BaseException:
            self._kill(process)
            raise

    def _kill(self, process: Process) -> str:
        ending = self._keeper.kill_worker(process.slot)
        process.connection.close()
        return ending
