"""What runs in a supervisor's process, and in the reaper that it puts above each child.

    controller -> supervisor -> reaper -> child -> whatever that starts

A child that spins in C can't notice that its parent has died, so these two run none of its code. The supervisor
imports heavy modules once, and forks. The reaper adopts every orphan below it, so that none can get away by a
session of its own or a double fork, and kills them when the child ends. Each of the two cleans up if the other is
killed. Both keep the stop signals blocked, and the supervisor counts them.
"""

import gc
import importlib
import io
import os
import pkgutil
import select
import shutil
import signal
import socket
import struct
import sys
import traceback
from collections.abc import Iterator
from contextlib import closing, suppress
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import psutil

from syncline.processes.parents import adopt_orphans, signal_on_parents_death
from syncline.processes.tree import end_descendants
from syncline.stopping import STOP_SIGNALS

# An order is FORK, or else any number, which comes back with the count of stop signals.
FORK, ORDER, REPLY = 0, struct.Struct("q"), struct.Struct("qq")

# Only Linux signals a parent's death. There, hundreds of reapers that woke each second would slow the sampler.
_PARENT_POLL_MS = 20_000 if sys.platform == "linux" else 1000
_WAKERS = (signal.SIGCHLD, signal.SIGCONT)


class ForkRequest(NamedTuple):
    """Comes over the child's status connection, which then carries its pid, and at last its exit code."""

    entry: str  # the MODULE:FUNCTION that the child calls
    preload: tuple[str, ...]  # imported once for all children, as that module is
    folder: str
    environment: dict[str, str]
    path: list[str]

    @classmethod
    def here(cls, entry: str, *preload: str) -> "ForkRequest":
        """With this process's folder, environment and import path, as they are now."""
        return cls(entry, preload, os.getcwd(), dict(os.environ), list(map(str, sys.path)))


def supervise(control: int, controller: int, scratch: str, *inherited: Any) -> None:
    """The supervisor's main. It returns only in a child, whose work is then done."""
    gc.disable()  # imports make little garbage, and looking for it takes a fifth of their time
    signal.pthread_sigmask(signal.SIG_SETMASK, STOP_SIGNALS)
    for number in signal.valid_signals():
        if number in STOP_SIGNALS or callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    # A fork's streams may be a notebook's or a progress display's, whose threads it lacks.
    # They stay referenced: collecting them would flush the controller's pending output again.
    _inherited_streams = sys.stdout, sys.stderr
    sys.stdout, sys.stderr = _text_output(1), _text_output(2)
    with socket.socket(fileno=control) as orders, closing(_Watch(controller, control)) as watch:
        forked = _serve(orders, watch)
    if forked is None:
        end_descendants(psutil.Process())
        if scratch:
            shutil.rmtree(scratch, ignore_errors=True)
        os._exit(0)
    entry, status, fds = forked
    _fork_child(status, fds, watch.pid)
    pkgutil.resolve_name(entry)(_prepare_child(*fds), *inherited)


class _Watch:
    """Wakes when a child ends or `fd` can be read, and says whether it can. It ends when the parent is gone."""

    def __init__(self, parent: int, fd: int) -> None:
        self.pid, self._parent, self._fd = os.getpid(), parent, fd
        self._woken, self._waker = os.pipe()
        os.set_blocking(self._waker, False)
        signal.set_wakeup_fd(self._waker, warn_on_full_buffer=False)
        for number in _WAKERS:
            signal.signal(number, lambda *_: None)
        adopt_orphans()
        signal_on_parents_death(signal.SIGCONT)  # a stopped process must wake up to notice

    def __iter__(self) -> Iterator[bool]:
        poller = select.poll()
        for fd in (self._fd, self._woken):
            poller.register(fd, select.POLLIN)
        # `fd` alone wouldn't tell: the controller's forks hold its end open.
        while os.getppid() == self._parent:
            ready = dict(poller.poll(_PARENT_POLL_MS))
            if self._woken in ready:
                os.read(self._woken, 4096)
            yield self._fd in ready

    def close(self) -> None:
        signal.set_wakeup_fd(-1)
        for number in _WAKERS:
            signal.signal(number, signal.SIG_DFL)
        os.close(self._woken)
        os.close(self._waker)


def _serve(orders: socket.socket, watch: _Watch) -> tuple[str, Connection, list[int]] | None:
    """Returns None when the controller has gone. In a new reaper, it returns what the child is to be."""
    statuses: dict[int, Connection] = {}  # by reaper
    signals = 0
    with suppress(ConnectionError):
        for has_order in watch:
            for pid, code in _reap():
                if code and pid in statuses:  # it was killed, and its orphans have come here
                    end_descendants(psutil.Process(), spared=statuses)
                    _report(statuses[pid], code=code)
                statuses.pop(pid, None)
            if not has_order:
                continue
            order, fds, _, _ = socket.recv_fds(orders, ORDER.size, 4)
            if not order:
                break
            if (number := ORDER.unpack(order)[0]) != FORK:
                signals += len([signal.sigwait([each]) for each in signal.sigpending() & {*STOP_SIGNALS}])
                orders.sendall(REPLY.pack(number, signals))
                continue
            status = Connection(fds.pop())
            with suppress(EOFError, ConnectionError):  # the controller was interrupted while it asked
                entry = _adopt(status.recv())
                if not (pid := os.fork()):
                    return entry, status, fds
                statuses[pid] = status
            del status  # a connection closes when it is dropped
            for fd in fds:
                os.close(fd)
    return None


def _adopt(request: ForkRequest) -> str:
    os.environ.clear()
    os.environ.update(request.environment)
    sys.path[:] = request.path
    importlib.invalidate_caches()
    with suppress(OSError):
        os.chdir(request.folder)
    for name in (request.entry.partition(":")[0], *request.preload):
        if name not in sys.modules:
            with suppress(Exception):  # the child imports it again, and has a channel to report on
                importlib.import_module(name)
    gc.freeze()  # or a child's collections would copy every page that holds an object
    return request.entry


def _fork_child(status: Connection, fds: list[int], supervisor: int) -> None:
    """The reaper's main. It returns only in the child."""
    with status, closing(_Watch(supervisor, status.fileno())) as watch:
        if not (child := os.fork()):
            os.setpgid(0, 0)
            signal_on_parents_death(signal.SIGKILL)
            if os.getppid() != watch.pid:
                os._exit(1)
            return
        try:
            for fd in fds:
                os.close(fd)
            _report(status, pid=child)
            code = _outlast(child, watch)
            if os.getppid() == supervisor:
                _report(status, code=code)
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)


def _outlast(child: int, watch: _Watch) -> int:
    """Waits for the child's end, or for a request to bring it about. Ends the rest, and returns its exit code."""
    code = None
    for is_asked in watch:
        if (code := dict(_reap()).get(child)) is not None or is_asked:
            break
    if code is None:
        os.kill(child, signal.SIGKILL)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    with suppress(ChildProcessError, ProcessLookupError, PermissionError):
        if sys.platform != "linux":
            os.killpg(child, signal.SIGKILL)
        os.waitpid(-1, os.WNOHANG)  # raises if nothing is left, which spares a search of all processes
        end_descendants(psutil.Process())
    return code


def _prepare_child(channel: int, stdout: int, stderr: int) -> Connection:
    gc.enable()
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    for theirs, ours in ((stdout, 1), (stderr, 2)):
        os.dup2(theirs, ours)
        os.close(theirs)
    sys.stdout, sys.stderr = _text_output(1), _text_output(2)
    os.set_inheritable(channel, False)
    return Connection(channel)


def _reap() -> Iterator[tuple[int, int]]:
    """The pids and exit codes of the children that have ended."""
    with suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            yield ended[0], os.waitstatus_to_exitcode(ended[1])


def _report(status: Connection, pid: int | None = None, code: int | None = None) -> None:
    with suppress(OSError):
        status.send((pid, code))


class _Output(io.FileIO):
    """A standard stream that drops what it can't write: the controller decides what a lost reader means."""

    def write(self, data: Any) -> int:
        with suppress(OSError):
            return super().write(data)
        return len(data)


def _text_output(fd: int) -> io.TextIOWrapper:
    buffer = io.BufferedWriter(_Output(fd, "w", closefd=False))
    return io.TextIOWrapper(buffer, errors="backslashreplace", line_buffering=True)
