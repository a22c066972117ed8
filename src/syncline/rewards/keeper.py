"""Starts and ends workers, and knows whether a stop signal has come their way.

A worker that spins in C can't notice that its parent has died. So between the two stands a keeper: a process
that runs none of the user's code, forks each worker under a reaper, and ends it when told to or when the parent
is gone. It outlasts stop signals and counts them: one that reached it has reached the user's processes too.
"""

import contextlib
import importlib
import os
import select
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
from multiprocessing.connection import Connection
from typing import Any

from syncline.errors import RunError
from syncline.processes import adopt_orphans
from syncline.rewards import reaper
from syncline.stopping import STOP_SIGNALS, raise_if_spoilt, stop_signals_blocked

# A scheduler signals a job's processes one after another, so the user's may die this long before ours hear.
SIGNAL_SPREAD_S = 0.1

_START, _KILL, _COUNT, _QUIT = b"s", b"k", b"c", b"q"
_NUMBER_BYTES = 4
_NO_WORKER = -(2**16)
_PARENT_POLL_S = 0.2
_EXIT_GRACE_S = 2.0
_REPLY_TIMEOUT_S = 30.0
_BOOTSTRAP = """import sys
_, control, parent, module, *sys.path[:] = sys.argv
del sys.argv[1:]
from syncline.rewards.keeper import keep
keep(int(control), int(parent), module, None)"""


class Keeper:
    """The parent's handle on a fresh interpreter or, given `inherited`, on a fork that holds it.

    A worker runs `serve(connection, inherited)` of `module`. Workers that live at one time differ in `slot`.
    Any thread may use it.
    """

    def __init__(self, inherited: Any, module: str) -> None:
        self._inherited, self._module = inherited, module
        self._lock, self._closed = threading.Lock(), False
        self.signals = 0  # the stop signals that had reached it at the last `check_stop`
        self._launch()

    def start_worker(self, slot: int = 0) -> Connection:
        ours, theirs = socket.socketpair()
        order = [_START + slot.to_bytes(_NUMBER_BYTES)], [theirs.fileno()]
        with self._lock, ours, theirs:
            self._require_open()
            try:
                socket.send_fds(self._control, *order)
            except ConnectionError:  # the keeper itself has been killed
                self._quit()
                self._launch(unneeded=(ours, theirs))
                socket.send_fds(self._control, *order)
            ours.setblocking(True)  # whatever socket.setdefaulttimeout() says
            return Connection(ours.detach())

    def kill_worker(self, slot: int = 0) -> str:
        """Ends the worker and whatever it started. Returns how it ended, in words."""
        with self._lock:
            status = self._ask(_KILL, slot)
        return "killed from outside" if status in (None, _NO_WORKER) else reaper.describe_ending(status or 0)

    def check_stop(self, *, failed: bool = False) -> int:
        """Raises `Stopped` if a stop may have changed what the workers gave. Otherwise returns `signals`."""
        with self._lock:
            self.signals += self._ask(_COUNT) or 0
        raise_if_spoilt(disturbed=failed or self.signals > 0)
        self._require_open()
        return self.signals

    def close(self) -> None:
        with self._lock:
            if not self._closed:
                self._closed = True
                self._quit()

    def _require_open(self) -> None:
        if self._closed:
            raise RunError("The processes for the user's code were closed while they were in use.")

    def _launch(self, unneeded: tuple[socket.socket, ...] = ()) -> None:
        """A fork closes `unneeded`, or the death of the worker that they are for would go unnoticed."""
        self._control, theirs = socket.socketpair()
        self._control.settimeout(_REPLY_TIMEOUT_S)
        self._process: subprocess.Popen[bytes] | None = None
        parent = os.getpid()
        with theirs, stop_signals_blocked():  # which the keeper inherits, so that none finds it unready
            if self._inherited is None:
                paths = [path for path in sys.path if isinstance(path, str)]
                arguments = [str(theirs.fileno()), str(parent), self._module, *paths]
                self._process = subprocess.Popen(
                    [sys.executable, "-u", "-c", _BOOTSTRAP, *arguments],
                    stdin=subprocess.DEVNULL,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,
                )
                return
            self._pid = os.fork()
            if self._pid == 0:
                for each in (self._control, *unneeded):
                    each.close()
                _keep_in_fork(theirs.detach(), parent, self._module, self._inherited)

    def _ask(self, order: bytes, slot: int = 0) -> int | None:
        """None if the keeper is gone."""
        with contextlib.suppress(OSError):
            self._control.sendall(order + slot.to_bytes(_NUMBER_BYTES))
            if reply := self._control.recv(_NUMBER_BYTES):
                return int.from_bytes(reply, signed=True)
        with contextlib.suppress(OSError):  # a late reply must not pass for the next one
            self._control.shutdown(socket.SHUT_RDWR)
        return None

    def _quit(self) -> None:
        with self._control, contextlib.suppress(OSError):
            self._control.sendall(_QUIT)
        if self._process is not None:
            self._process.wait()
        else:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(self._pid, 0)


def keep(control_fd: int, parent: int, module: str, inherited: Any) -> None:
    """The keeper's life. It returns in each worker too, when that has finished."""
    _reset_signals()
    adopt_orphans()
    keeper, serve = os.getpid(), importlib.import_module(module).serve
    reapers: dict[bytes, int] = {}
    with socket.socket(fileno=control_fd) as control:
        while True:
            message, fds = _next_order(control, parent)
            order, slot = message[:1], message[1:]
            if order == _START:
                reapers[slot] = os.fork()
                if reapers[slot] == 0:
                    control.close()
                    reaper.fork_worker(fds[0], keeper)
                    os.set_inheritable(fds[0], False)
                    os.set_blocking(fds[0], True)
                    with contextlib.suppress(EOFError, ConnectionError, KeyboardInterrupt):
                        serve(Connection(fds[0]), inherited)
                    return
                os.close(fds[0])
            elif order in (_KILL, _COUNT):
                reply = _kill(slot, reapers) if order == _KILL else _take_stop_signals()
                with contextlib.suppress(OSError):
                    control.sendall(reply.to_bytes(_NUMBER_BYTES, signed=True))
            else:
                deadline = time.monotonic() + (_EXIT_GRACE_S if order == _QUIT else 0)
                if min((_end(pid, deadline) for pid in reapers.values()), default=0) < 0:
                    reaper.end_children()
                return


def _reset_signals() -> None:
    """To what a new Python program has, for the workers to inherit. Here, those that matter stay blocked."""
    signal.pthread_sigmask(signal.SIG_BLOCK, (*STOP_SIGNALS, *reaper.WATCHED))
    for number in signal.valid_signals():
        if number in (*STOP_SIGNALS, reaper.END) or callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGCHLD, lambda *_: None)  # POSIX may drop a blocked signal that has no handler


def _take_stop_signals() -> int:
    pending = signal.sigpending().intersection(STOP_SIGNALS)
    for number in pending:
        signal.sigwait([number])
    return len(pending)


def _next_order(control: socket.socket, parent: int) -> tuple[bytes, list[int]]:
    """An empty order means that the parent is gone."""
    poller = select.poll()
    poller.register(control, select.POLLIN)
    # The socket alone wouldn't tell: the parent's other forks hold its end open.
    while os.getppid() == parent:
        if poller.poll(_PARENT_POLL_S * 1000):
            with contextlib.suppress(ConnectionError):
                return socket.recv_fds(control, 1 + _NUMBER_BYTES, 1)[:2]
            break
    return b"", []


def _kill(slot: bytes, reapers: dict[bytes, int]) -> int:
    if slot not in reapers:
        return _NO_WORKER
    if (status := _end(reapers.pop(slot), 0)) < 0:  # the reaper was killed, and its orphans have come here
        reaper.end_children(spared=reapers.values())
    return status


def _end(pid: int, deadline: float) -> int:
    """Ends a reaper, whose worker has until `deadline` to flush its files. Returns its exit status."""
    ended, status = os.waitpid(pid, os.WNOHANG)
    while not ended and time.monotonic() < deadline:
        time.sleep(0.005)
        ended, status = os.waitpid(pid, os.WNOHANG)
    if not ended:
        os.kill(pid, reaper.END)
        os.kill(pid, signal.SIGCONT)
        _, status = os.waitpid(pid, 0)
    return os.waitstatus_to_exitcode(status)


def _keep_in_fork(control_fd: int, parent: int, module: str, inherited: Any) -> None:
    """Never returns: the stack above belongs to the parent."""
    try:
        os.setsid()
        signal.set_wakeup_fd(-1)
        # The parent's streams may be a notebook's or a progress display's, whose threads a fork lacks.
        # They stay referenced: collecting them would flush the parent's pending output again.
        _parents_streams = sys.stdout, sys.stderr
        sys.stdout, sys.stderr = (os.fdopen(fd, "w", buffering=1, closefd=False) for fd in (1, 2))
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(1)  # OpenMP's pool hangs in a fork
        keep(control_fd, parent, module, inherited)
        sys.stdout.flush()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)
