"""Starts children that outlast a request to stop, and that never outlast the controller, however it ends.

A scheduler signals every process of a job at once, and the controller needs its ranks in order to save. So a child
begins with those signals ignored, and is ended with SIGKILL.

multiprocessing's fork server wouldn't do: it runs the caller's `__main__` again in each child, hands out the
environment of its own start, and leaves busy children behind when the controller is killed.
"""

import atexit
import itertools
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, NoReturn

import psutil

from syncline.processes.deadline import POLL_S, Deadline
from syncline.processes.forkserver import FORK, ORDER, REPLY, ForkRequest, supervise
from syncline.processes.tree import EXIT_TIMEOUT_S, end_descendants, is_alive
from syncline.stopping import stop_signals_blocked

_REPLY_TIMEOUT_S = 30.0
_BOOTSTRAP = """import sys
_, control, controller, scratch, *sys.path[:] = sys.argv
del sys.argv[1:]
from syncline.processes.forkserver import supervise
supervise(int(control), int(controller), scratch)"""


class Child:
    """The controller's handle on a process that a supervisor has forked. Any thread may use it."""

    def __init__(self, channel: Connection, status: Connection) -> None:
        self.channel = channel
        self.process: psutil.Process | None = None  # once `has_ended` has heard which it is
        self.exit_code: int | None = None  # negative for a signal; stays None if the supervisor is gone
        self._status, self._ended, self._lock = status, False, threading.Lock()

    def has_ended(self, timeout_s: float = 0) -> bool:
        """Whether it has, and all that it started."""
        with self._lock:
            try:
                while not self._ended and self._status.poll(timeout_s):
                    pid, self.exit_code = self._status.recv()
                    self._ended = pid is None
                    with suppress(psutil.NoSuchProcess):
                        self.process = pid and psutil.Process(pid)
            except (EOFError, OSError):
                self._ended = True
            return self._ended

    def kill(self) -> None:
        with suppress(OSError):
            self._status.send_bytes(b"")

    def end(self) -> None:
        """Kills it, and waits until it has ended."""
        self.kill()
        for wait_s in Deadline(EXIT_TIMEOUT_S):
            if self.has_ended(wait_s):
                return
            with suppress(psutil.Error):
                if (process := self.process) and (reaper := process.parent()):
                    reaper.resume()  # it may have been stopped
        self._ended = True  # it is beyond our help, and nobody need wait again

    def close(self) -> None:
        """Ends it, once no thread uses its channel."""
        self.end()
        with self._lock:
            self.channel.close()
            self._status.close()


class Supervisor:
    """The controller's handle on a process that forks children, and is replaced if it is killed.

    It is a new interpreter or, given `inherited` objects for its children, a fork of this process.
    The folder `scratch` is removed however the controller ends. Any thread may use it.
    """

    def __init__(self, scratch: Path | None = None, inherited: tuple[Any, ...] = ()) -> None:
        self._scratch, self._inherited = str(scratch or ""), inherited
        self._owner, self._lock, self._questions = os.getpid(), threading.Lock(), itertools.count(FORK + 1)
        self._signals = 0
        self._launch()

    @property
    def scratch(self) -> Path:
        return Path(self._scratch)

    def fork(self, request: ForkRequest) -> Child:
        """A child with this process's output. It calls the entry with its channel and the inherited objects."""
        with self._lock:
            if not is_alive(self.process):
                self._end()
                self._launch()
            self._control.settimeout(None)
            (channel, their_channel), (status, their_status) = Pipe(), Pipe()
            # If the supervisor has just died, the child's status says so.
            with their_channel, their_status, suppress(ConnectionError):
                fds = [their_channel.fileno(), 1, 2, their_status.fileno()]
                socket.send_fds(self._control, [ORDER.pack(FORK)], fds)
        try:
            with suppress(ConnectionError):
                status.send(request)
        except BaseException:
            status.close()  # or the supervisor would wait for the rest
            raise
        return Child(channel, status)

    def open_files(self) -> set[str]:
        """The regular files that its children inherit."""
        with suppress(psutil.Error):
            return {each.path for each in self.process.open_files()}
        return set()

    def count_stop_signals(self) -> int:
        """How many have reached it. One that has may have reached its children too."""
        with self._lock, suppress(OSError, EOFError):
            self._control.settimeout(POLL_S)
            self._control.sendall(ORDER.pack(asked := next(self._questions)))
            for _ in Deadline(_REPLY_TIMEOUT_S):
                with suppress(TimeoutError):
                    if not (reply := self._control.recv(REPLY.size)):
                        raise EOFError
                    number, signals = REPLY.unpack(reply)
                    if number == asked:  # and not one whose asker was interrupted
                        self._signals = self._earlier_signals + signals
                        break
            else:
                self._end()
        return self._signals

    def close(self) -> None:
        """Ends it and its children."""
        if os.getpid() == self._owner:
            with self._lock:
                self._end()
            if self._scratch:
                shutil.rmtree(self._scratch, ignore_errors=True)

    def _launch(self) -> None:
        # A standard stream that is closed would lend its number to a socket, and a child would print to that.
        while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
            os.set_inheritable(fd, True)
        os.close(fd)
        self._control, theirs = socket.socketpair()
        self._earlier_signals, self._popen = self._signals, None
        arguments = (theirs.fileno(), self._owner, self._scratch)
        with theirs, stop_signals_blocked():  # which it inherits, so that none finds it unready
            if not self._inherited:
                self._popen = subprocess.Popen(
                    [sys.executable, "-c", _BOOTSTRAP, *map(str, (*arguments, *sys.path))],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    stderr=2,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,
                )
            if not (pid := self._popen.pid if self._popen else os.fork()):
                self._control.close()
                _supervise_in_fork(*arguments, *self._inherited)
        self.process = psutil.Process(pid)

    def _end(self) -> None:
        with self._control, suppress(psutil.NoSuchProcess):
            self.process.suspend()  # so that it forks no more, and still adopts orphans
            end_descendants(self.process)
            self.process.kill()
            (self._popen or self.process).wait()


_shared: dict[tuple[str, int], Supervisor] = {}
_shared_lock = threading.Lock()


def shared_supervisor(purpose: str, *, with_scratch: bool = False) -> Supervisor:
    """Started on first use, and kept with what it has imported until this process ends."""
    with _shared_lock:
        if (key := (purpose, os.getpid())) not in _shared:
            _shared[key] = Supervisor(Path(tempfile.mkdtemp(prefix="syncline-")) if with_scratch else None)
            atexit.register(_shared[key].close)
        return _shared[key]


def _supervise_in_fork(*arguments: Any) -> NoReturn:
    """The stack above belongs to the controller."""
    try:
        os.setsid()
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(1)  # OpenMP's pool hangs in a fork
        supervise(*arguments)
        sys.stdout.flush()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)
