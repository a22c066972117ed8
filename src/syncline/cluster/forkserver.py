"""A process that imports heavy modules once, forks workers, and ends them when the controller goes.

multiprocessing's fork server runs the caller's `__main__` again in each child, hands out the environment
of its own start, and leaves busy children behind when the controller is killed.
"""

import atexit
import gc
import importlib
import io
import os
import pkgutil
import shutil
import signal
import socket
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe, wait
from subprocess import DEVNULL
from typing import Any, NamedTuple, NoReturn

import psutil

from syncline.cluster.lifetime import become_supervisor, end_session, start_supervisor
from syncline.stopping import STOP_SIGNALS, stop_signals_blocked

_PARENT_POLL_S = 0.2


class _Request(NamedTuple):
    entry: str  # module:function, which the child calls with its end of the channel
    preload: tuple[str, ...]
    folder: str
    environment: dict[str, str]
    path: list[str]


class Child:
    """The controller's handle on a forked process. Any thread may use it."""

    def __init__(self, channel: Connection, status: Connection) -> None:
        self.channel = channel
        self.process: psutil.Process | None = None  # once the server has said which it is
        self.exit_code: int | None = None  # negative for a signal; stays None if the server is gone
        self._status = status  # the server sends the process's id, and later its exit code
        self._ended = False
        self._lock = threading.Lock()

    def kill(self) -> None:
        with suppress(OSError):
            self._status.send_bytes(b"")
        if self.process is not None:  # the server may be busy with imports
            with suppress(psutil.NoSuchProcess):
                self.process.kill()

    def has_ended(self, timeout_s: float) -> bool:
        with self._lock:
            try:
                while not self._ended and self._status.poll(timeout_s):
                    pid, self.exit_code = self._status.recv()
                    self._ended = self.exit_code is not None
                    if not self._ended:
                        with suppress(psutil.NoSuchProcess):
                            self.process = psutil.Process(pid)
            except (EOFError, OSError):
                self._ended = True
            return self._ended

    def hang_up(self) -> None:
        """Wakes the threads that are reading from the channel or writing to it."""
        with suppress(OSError), socket.socket(fileno=os.dup(self.channel.fileno())) as end:
            end.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        with self._lock:
            self._ended, self.exit_code = True, self.exit_code or 0
            self.channel.close()
            self._status.close()


class ForkServer:
    """The controller's side of the server."""

    def __init__(self) -> None:
        self.scratch = tempfile.mkdtemp(prefix="syncline-")  # removed however the controller ends
        self._owner = os.getpid()
        self._socket, theirs = socket.socketpair()
        with theirs:
            arguments = [str(theirs.fileno()), str(self._owner), self.scratch]
            self._process = start_supervisor(__name__, arguments, pass_fds=[theirs.fileno()], stdout=DEVNULL)
        self.pid = self._process.pid
        atexit.register(self.stop)

    @property
    def usable(self) -> bool:
        return os.getpid() == self._owner and self._process.poll() is None

    def fork(self, entry: str, preload: Sequence[str]) -> Child:
        """A process with this one's folder, environment, import path and output, as they are now."""
        (channel, their_channel), (status, their_status) = Pipe(), Pipe()
        # If the server has died, the child's status says so.
        with their_channel, their_status, suppress(ConnectionError):
            socket.send_fds(self._socket, [b"f"], [their_status.fileno(), their_channel.fileno(), 1, 2])
            status.send(_Request(entry, tuple(preload), os.getcwd(), dict(os.environ), _path()))
        return Child(channel, status)

    def stop(self) -> None:
        if self.usable:
            end_session(self.pid)
            with suppress(ProcessLookupError):  # another thread was first
                os.killpg(self.pid, signal.SIGKILL)
            self._process.wait()
        if os.getpid() == self._owner:
            shutil.rmtree(self.scratch, ignore_errors=True)
        self._socket.close()


_server: ForkServer | None = None
_server_lock = threading.Lock()


def shared_server() -> ForkServer:
    """This process's server, started on first use and kept for later groups."""
    global _server
    with _server_lock:
        if _server is None or not _server.usable:
            _server = ForkServer()
        return _server


def _path() -> list[str]:
    return [str(entry) for entry in sys.path]


def supervise(control: str, controller: str, scratch: str) -> None:
    """The server's main."""
    gc.disable()  # imports make little garbage, and looking for it takes a fifth of their time
    _end_with_parent(int(controller), scratch)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)  # they are ignored now, by the workers too
    # Kept to the end, since signals are written to its socket.
    server = _Server(socket.socket(fileno=int(control)), scratch)
    try:
        server.run()
    except Exception:
        traceback.print_exc()
    _end_session(scratch)


def _end_with_parent(parent: int, scratch: str) -> None:
    # Polled, since a pipe from the parent would stay open in any process that the parent has forked.
    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(_PARENT_POLL_S)
        _end_session(scratch)

    become_supervisor()
    with stop_signals_blocked():  # a child that blocks them can do so only for its own thread
        threading.Thread(target=watch, daemon=True).start()


def _end_session(scratch: str) -> None:
    try:
        # Ranks that have lost the server come here all at once, and may kill each other.
        shutil.rmtree(scratch, ignore_errors=True)
        end_session(os.getsid(0))
        shutil.rmtree(scratch, ignore_errors=True)
    finally:
        os.killpg(0, signal.SIGKILL)


class _Output(io.FileIO):
    """A standard stream that drops what it can't write: the controller decides what a lost reader means."""

    def write(self, data: Any) -> int:
        with suppress(OSError):
            return super().write(data)
        return len(data)


class _Server:
    def __init__(self, control: socket.socket, scratch: str) -> None:
        self._control = control
        self._scratch = scratch
        self._pid = os.getpid()
        self._children: dict[int, Connection] = {}
        self._woken, self._waker = socket.socketpair()
        self._waker.setblocking(False)
        signal.set_wakeup_fd(self._waker.fileno())
        signal.signal(signal.SIGCHLD, lambda *_: None)

    def run(self) -> None:
        """Returns when the controller has closed its end."""
        while True:
            ready = wait([self._control, self._woken, *self._children.values()])
            if self._woken in ready:
                self._woken.recv(4096)
                self._reap_orphans()
            for pid, status in list(self._children.items()):
                self._tend(pid, kill=status in ready)
            if self._control in ready:
                message, fds, _, _ = socket.recv_fds(self._control, 1, 4)
                if not message:
                    return
                self._fork(Connection(fds[0]), fds[1:])

    def _tend(self, pid: int, kill: bool) -> None:
        if kill:
            os.kill(pid, signal.SIGKILL)
        ended, wait_status = os.waitpid(pid, os.WNOHANG)
        if ended:
            self._end_orphans()
            with self._children.pop(pid) as status, suppress(OSError):
                status.send((pid, os.waitstatus_to_exitcode(wait_status)))
        elif kill:
            time.sleep(0.002)  # the request stays readable until the child is gone

    def _end_orphans(self) -> None:
        """Whatever a child started stays below it while it lives, and comes to the server when it dies."""
        if self._orphans():
            end_session(self._pid, spare=self._children)
            self._reap_orphans()

    def _reap_orphans(self) -> None:
        for pid in self._orphans():
            os.waitpid(pid, os.WNOHANG)

    def _orphans(self) -> set[int]:
        return {child.pid for child in psutil.Process().children()} - self._children.keys()

    def _fork(self, status: Connection, fds: list[int]) -> None:
        with suppress(EOFError):  # the controller was interrupted while it asked
            request = status.recv()
            _adopt(request)
            with suppress(Exception):  # the child tries again, and has a channel to report on
                for name in request.preload:
                    importlib.import_module(name)
            gc.freeze()  # or a child's collections would copy every page that holds an object
            if not (pid := os.fork()):
                status.close()
                self._become_child(request.entry, *fds)
            self._children[pid] = status
            with suppress(OSError):
                status.send((pid, None))
        for fd in fds:
            os.close(fd)

    def _become_child(self, entry: str, channel: int, stdout: int, stderr: int) -> NoReturn:
        try:
            gc.enable()
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            for status in self._children.values():
                status.close()
            for inherited in (self._control, self._woken, self._waker):
                inherited.close()
            for theirs, ours in ((stdout, 1), (stderr, 2)):
                os.dup2(theirs, ours)
                os.close(theirs)
            sys.stdout, sys.stderr = _text_output(1), _text_output(2)
            os.set_inheritable(channel, False)
            _end_with_parent(self._pid, self._scratch)
            pkgutil.resolve_name(entry)(Connection(channel))
            os._exit(0)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)


def _text_output(fd: int) -> io.TextIOWrapper:
    buffer = io.BufferedWriter(_Output(fd, "w", closefd=False))
    return io.TextIOWrapper(buffer, errors="backslashreplace", line_buffering=True)


def _adopt(request: _Request) -> None:
    os.chdir(request.folder)
    os.environ.clear()
    os.environ.update(request.environment)
    sys.path[:] = request.path
    importlib.invalidate_caches()
