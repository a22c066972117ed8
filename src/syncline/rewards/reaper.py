"""The process above each worker, which sees to it that nothing the worker started outlives it.

On Linux it adopts every orphan below it, so a process can't get away by a session of its own or a double fork.
"""

import contextlib
import os
import signal
import traceback
from collections.abc import Collection

import psutil

from syncline.processes import adopt_orphans, signal_on_parents_death

END = signal.SIGQUIT  # tells a reaper to kill its worker. Not a stop signal, which it must outlast
WATCHED = (END, signal.SIGCHLD)  # blocked by the caller of `fork_worker`

_SIGNALLED = 128  # as in a shell, an exit status above this is a signal's number


def fork_worker(fd: int, keeper: int) -> None:
    """Call in a new child of the keeper, which becomes the reaper and never returns. The worker returns."""
    reaper = os.getpid()
    try:
        adopt_orphans()
        _on_parents_death(END, keeper)
        if worker := os.fork():
            os.close(fd)
            status = _outlast(worker)
            end_children()
            os._exit(status if status >= 0 else _SIGNALLED - status)
        os.setpgid(0, 0)
        _on_parents_death(signal.SIGKILL, reaper)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())


def describe_ending(status: int) -> str:
    """How a worker ended, from its reaper's exit status."""
    number = -status if status < 0 else status - _SIGNALLED
    return (number in signal.valid_signals() and signal.strsignal(number)) or f"exit status {status}"


def end_children(spared: Collection[int] = ()) -> None:
    """Kills this process's children, then the orphans that this leaves it, and so on."""
    left = set(spared)
    while children := {child.pid for child in psutil.Process().children()} - left:
        for pid in children:
            try:
                os.kill(pid, signal.SIGKILL)
            except PermissionError:  # it has become another user's, as through sudo
                left.add(pid)
        for pid in children - left:
            os.waitpid(pid, 0)


def _outlast(worker: int) -> int:
    """Collects dead orphans until the worker has ended. Returns its exit status."""
    while True:
        if signal.sigwait(WATCHED) == END:
            os.kill(worker, signal.SIGKILL)
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == worker:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(worker, signal.SIGKILL)
                return os.waitstatus_to_exitcode(ended[1])


def _on_parents_death(number: int, parent: int) -> None:
    signal_on_parents_death(number)
    if os.getppid() != parent:
        os._exit(1)
