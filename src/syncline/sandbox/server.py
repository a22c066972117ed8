"""A clean interpreter that forks one program at a time, and ends it at its limits.

A fork starts sooner than an interpreter does, but holds all of its parent's memory. So the server has none of the
user's environment, and never reads a program, a test or an output: it only passes their descriptors on.
"""

import fcntl
import gc
import importlib
import json
import os
import select
import signal
import site
import socket
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any, NoReturn

from syncline.processes.parents import adopt_orphans, signal_on_parents_death
from syncline.sandbox import programs
from syncline.sandbox.folders import program_folder, remove_abandoned
from syncline.sandbox.landlock import Landlock
from syncline.sandbox.seccomp import Question, Seccomp
from syncline.sandbox.usage import LOOK_S, MOST_FOLDERS, MOST_TASKS, Limits, Usage, descendants

_MESSAGE_BYTES = 2**16
_MOST_DESCRIPTORS = 2**16  # far more than the server ever has open
_USUAL_MODULES = "bisect collections functools heapq itertools math random re string typing"
_ENVIRONMENT = {
    "PATH": f"{os.path.dirname(sys.executable)}:/usr/bin:/bin",
    "LANG": "C.UTF-8",
    "PYTHONHASHSEED": "0",
    **dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1"),
}


def serve(control: int, temporary: str, *packages: str) -> None:
    """An order is `Limits`, with a program's input, output, errors and source, and any test's errors and source."""
    sys.path[:], sys.argv[:] = [*sys.path[1:], *packages], [programs.FILE]  # the first is where we came from
    os.environ.clear()
    os.environ.update(_ENVIRONMENT)
    site.setquit()
    for name in _USUAL_MODULES.split():
        importlib.import_module(name)
    remove_abandoned(temporary)
    server = _Server(caller := socket.socket(fileno=control), temporary, packages)
    gc.freeze()
    with suppress(ConnectionError):
        while (order := socket.recv_fds(caller, _MESSAGE_BYTES, 6))[0]:
            reply = server.run(Limits(*json.loads(order[0])), order[1])
            caller.sendall(json.dumps(reply).encode())


class _Unavailable(Exception):
    """Why this machine can't isolate a program."""


class _Server:
    def __init__(self, caller: socket.socket, temporary: str, packages: Sequence[str]) -> None:
        self._caller, self._temporary, self._lack = caller, temporary, ""
        try:
            self._landlock, self._seccomp = Landlock(packages), Seccomp()
        except OSError as error:
            self._lack = str(error)
        self._woken, waker = os.pipe()
        os.set_blocking(waker, False)
        signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        adopt_orphans()
        self._listeners: dict[int, int] = {}  # the process group that asks on each
        self._statuses: dict[int, int | None] = {}  # of the processes started here, in order
        self._asked: dict[str, int] = {}

    def run(self, limits: Limits, fds: list[int]) -> dict[str, Any]:
        self._listeners, self._statuses, self._asked = {}, {}, {"task": 0, "folder": 0}
        with ExitStack() as stack:
            for fd in fds:
                stack.callback(os.close, fd)
            try:
                folder = stack.enter_context(program_folder(self._temporary))
                stack.callback(self._end_all)
                self._start_all(limits, folder, fds)
            except _Unavailable as lack:
                return {"unavailable": str(lack)}
            except OSError as error:
                return {"error": str(error)}
            test = list(self._statuses)[-1] if fds[4:] else None
            limit = self._watch(Usage(limits, folder, fds[1:3], test))
        return {"limit": limit, "statuses": list(self._statuses.values())}

    def _start_all(self, limits: Limits, folder: str, fds: list[int]) -> None:
        if limits.is_isolated and self._lack:
            raise _Unavailable(self._lack)
        if len(fds) == 4:
            return self._start(programs.run_script, fds, limits, folder)
        ours, theirs = socket.socketpair()
        with ours, theirs, open(os.devnull, "r+b") as nothing:
            self._start(programs.serve_solution, [*fds[:4], ours.fileno()], limits, folder)
            of_test = [nothing.fileno(), nothing.fileno(), *fds[4:], theirs.fileno()]
            self._start(programs.run_test, of_test, limits, folder)

    def _start(self, main: Callable[[], None], fds: list[int], limits: Limits, folder: str) -> None:
        ours, theirs = socket.socketpair()
        with ours:
            with theirs:
                if not (pid := os.fork()):
                    self._become(main, fds, limits, folder, theirs)
            self._statuses[pid] = None
            while (said := socket.recv_fds(ours, _MESSAGE_BYTES, 1))[0]:  # until it is confined
                if not said[1]:
                    raise _Unavailable(said[0].decode())
                self._listeners[said[1][0]] = pid

    def _become(
        self, main: Callable[[], None], fds: list[int], limits: Limits, folder: str, server: socket.socket
    ) -> NoReturn:
        """In the fork. `fds` become its descriptors from 0 up, and it keeps no other."""
        try:
            os.setpgid(0, 0)
            signal_on_parents_death(signal.SIGKILL)
            signal.set_wakeup_fd(-1)
            for number in (signal.SIGCHLD, signal.SIGXFSZ, signal.SIGTERM, signal.SIGHUP):
                signal.signal(number, signal.SIG_DFL)
            os.chdir(folder)
            os.environ.update(HOME=folder, TMPDIR=folder)
            with suppress(OSError), open("/proc/self/oom_score_adj", "wb", 0) as file:
                file.write(b"1000")  # so that a machine short of memory kills it, and not the trainer
            if limits.is_isolated:
                try:
                    self._landlock.enter()
                    self._seccomp.enter(server)
                except OSError as error:
                    server.sendall(f"the kernel refused Landlock or seccomp ({error.strerror})".encode())
                    raise
            server.close()
            copies = [fcntl.fcntl(fd, fcntl.F_DUPFD, len(fds)) for fd in fds]
            for place, fd in enumerate(copies):
                os.dup2(fd, place, inheritable=place < 3)
            os.closerange(len(fds), max(copies) + _MOST_DESCRIPTORS)
            limits.impose()
            main()
        finally:
            os._exit(1)

    def _watch(self, usage: Usage) -> str | None:
        """Until the last process that was started ends, or a limit is passed. Returns that limit."""
        poller, last = select.poll(), list(self._statuses)[-1]
        for fd in (self._caller.fileno(), self._woken, *self._listeners):
            poller.register(fd, select.POLLIN)
        look_at = time.monotonic() + LOOK_S
        while self._statuses[last] is None:
            for fd, event in poller.poll(1000 * max(0, look_at - time.monotonic())):
                if fd == self._caller.fileno():
                    raise ConnectionResetError
                if fd == self._woken:
                    os.read(fd, _MESSAGE_BYTES)
                    usage.ended_cpu_s += self._reap()
                elif not event & select.POLLIN:
                    poller.unregister(fd)
                elif (question := self._seccomp.question(fd)) and (limit := self._answer(fd, question)):
                    return limit
            if time.monotonic() >= look_at and self._statuses[last] is None:
                if limit := usage.exceeded():
                    return limit
                look_at = time.monotonic() + LOOK_S
        return usage.exceeded_in_files()

    def _answer(self, listener: int, question: Question) -> str | None:
        """Returns the limit that the call would pass."""
        is_allowed = question.kind != "signal" or question.target == 0
        if question.kind == "signal":
            with suppress(OSError, OverflowError):
                is_allowed |= os.getpgid(abs(question.target)) == self._listeners[listener]
        else:
            self._asked[question.kind] += 1
        if self._asked["folder"] > MOST_FOLDERS:
            return "disk"
        may_be_full = question.kind == "task" and self._asked["task"] + len(self._statuses) > MOST_TASKS
        if may_be_full and sum(map(len, descendants().values())) >= MOST_TASKS:
            return "processes"
        self._seccomp.answer(listener, question, is_allowed)
        return None

    def _reap(self, options: int = os.WNOHANG) -> float:
        """Returns the processor's time of those that have ended."""
        cpu_s = 0.0
        with suppress(ChildProcessError):
            while (ended := os.wait4(-1, options))[0]:
                pid, status, used = ended
                cpu_s, options = cpu_s + used.ru_utime + used.ru_stime, os.WNOHANG
                if pid in self._statuses:
                    self._statuses[pid] = os.waitstatus_to_exitcode(status)
        return cpu_s

    def _end_all(self) -> None:
        for group in self._statuses:
            with suppress(OSError):
                os.killpg(group, signal.SIGKILL)
        # Without isolation, a process can leave its group.
        while (family := descendants()) or None in self._statuses.values():
            for pid in family:
                with suppress(OSError):
                    os.kill(int(pid), signal.SIGKILL)
            self._reap(0)
        for listener in self._listeners:
            os.close(listener)
