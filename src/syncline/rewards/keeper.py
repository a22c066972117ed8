"""Starts and ends workers.

A worker that spins in C can't notice that its parent has died. So between the two stands a keeper: a process
that runs none of the user's code, forks each worker, and kills it when told to or when the parent is gone.
"""

import contextlib
import ctypes
import importlib
import os
import select
import signal
import socket
import subprocess
import sys
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

_START, _KILL, _QUIT = b"s", b"k", b"q"
_SLOT_BYTES = 4
_PARENT_POLL_S = 0.2
_EXIT_GRACE_S = 2.0
_PR_SET_PDEATHSIG = 1
_BOOTSTRAP = """import sys
_, control, parent, module, *sys.path[:] = sys.argv
del sys.argv[1:]
from syncline.rewards.keeper import keep
keep(int(control), int(parent), module, None)"""


class Keeper:
    """The parent's handle on a fresh interpreter or, given `inherited`, on a fork that holds it.

    A worker runs `serve(connection, inherited)` of `module`. Workers that live at one time differ in `slot`.
    """

    def __init__(self, inherited: Any, module: str) -> None:
        self._control, theirs = socket.socketpair()
        self._process: subprocess.Popen[bytes] | None = None
        parent = os.getpid()
        with theirs:
            if inherited is None:
                paths = [path for path in sys.path if isinstance(path, str)]
                arguments = [str(theirs.fileno()), str(parent), module, *paths]
                self._process = subprocess.Popen(
                    [sys.executable, "-u", "-c", _BOOTSTRAP, *arguments],
                    stdin=subprocess.DEVNULL,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,
                )
                self._pid = self._process.pid
            else:
                self._pid = os.fork()
                if self._pid == 0:
                    self._control.close()
                    _keep_in_fork(theirs.detach(), parent, module, inherited)

    def start_worker(self, slot: int = 0) -> Connection:
        """Raises ConnectionError if the keeper itself has been killed."""
        ours, theirs = socket.socketpair()
        with ours, theirs:
            socket.send_fds(self._control, [_START + slot.to_bytes(_SLOT_BYTES)], [theirs.fileno()])
            ours.setblocking(True)  # whatever socket.setdefaulttimeout() says
            return Connection(ours.detach())

    def kill_worker(self, slot: int = 0) -> str:
        """Ends the worker and whatever it started. Returns how it ended, in words."""
        try:
            self._control.sendall(_KILL + slot.to_bytes(_SLOT_BYTES))
            self._control.settimeout(30)
            status = int(self._control.recv(16))
        except (OSError, ValueError):
            return "killed from outside"
        return f"exit status {status}" if status >= 0 else signal.strsignal(-status) or f"signal {-status}"

    def close(self) -> None:
        with self._control, contextlib.suppress(OSError):
            self._control.sendall(_QUIT)
        if self._process is not None:
            self._process.wait()
        else:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(self._pid, 0)


def keep(control_fd: int, parent: int, module: str, inherited: Any) -> None:
    """The keeper's life. It returns in each worker too, when that has finished."""
    signal.signal(signal.SIGINT, lambda *_: None)  # unlike SIG_IGN, not passed on to programs a function runs
    signal.signal(signal.SIGTERM, lambda *_: None)  # a scheduler signals every process of a job
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    keeper, serve = os.getpid(), importlib.import_module(module).serve
    workers: dict[bytes, int] = {}
    with socket.socket(fileno=control_fd) as control:
        while True:
            message, fds = _next_order(control, parent)
            order, slot = message[:1], message[1:]
            if order == _START:
                workers[slot] = os.fork()
                if workers[slot] == 0:
                    control.close()
                    _work(fds[0], keeper, serve, inherited)
                    return
                os.close(fds[0])
                continue
            if order != _KILL:
                deadline = time.monotonic() + (_EXIT_GRACE_S if order == _QUIT else 0)
                for worker in workers.values():
                    _end(worker, deadline - time.monotonic())
                return
            status = _end(workers.pop(slot), 0) if slot in workers else 0
            with contextlib.suppress(OSError):
                control.sendall(str(status).encode())


def _next_order(control: socket.socket, parent: int) -> tuple[bytes, list[int]]:
    """An empty order means that the parent is gone."""
    poller = select.poll()
    poller.register(control, select.POLLIN)
    # The socket alone wouldn't tell: the parent's other forks hold its end open.
    while os.getppid() == parent:
        if poller.poll(_PARENT_POLL_S * 1000):
            with contextlib.suppress(ConnectionError):
                return socket.recv_fds(control, 1 + _SLOT_BYTES, 1)[:2]
            break
    return b"", []


def _end(worker: int, grace_s: float) -> int:
    """Kills the worker's process group, after time to flush its files. Returns its exit status."""
    deadline = time.monotonic() + grace_s
    ended, status = os.waitpid(worker, os.WNOHANG)
    while not ended and time.monotonic() < deadline:
        time.sleep(0.005)
        ended, status = os.waitpid(worker, os.WNOHANG)
    if not ended:
        os.kill(worker, signal.SIGKILL)  # by pid too: it may not have formed its group yet
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(worker, signal.SIGKILL)
    if not ended:
        _, status = os.waitpid(worker, 0)
    return os.waitstatus_to_exitcode(status)


def _work(fd: int, keeper: int, serve: Callable[[Connection, Any], None], inherited: Any) -> None:
    os.setpgid(0, 0)
    os.set_inheritable(fd, False)
    if sys.platform == "linux":  # in case the keeper is the one that gets killed
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != keeper:
        return
    os.set_blocking(fd, True)
    serve(Connection(fd), inherited)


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
