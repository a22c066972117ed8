"""Finds and kills a process's descendants. Only Linux can keep a daemon among them."""

import os
import signal
import time
from collections.abc import Collection, Iterable
from contextlib import suppress

import psutil

from syncline.processes.deadline import Deadline

EXIT_TIMEOUT_S = 5.0


def end_descendants(parent: psutil.Process, spared: Collection[int] = ()) -> None:
    """Kills all below `parent`, except the children in `spared` and what is below those."""
    tried: set[psutil.Process] = set()
    while True:  # for what they started as they died
        children = (child for child in parent.children() if child.pid not in spared)
        if not (family := [each for each in with_descendants(children) if each not in tried]):
            return
        kill_all(family)
        tried.update(family)


def with_descendants(roots: Iterable[psutil.Process]) -> list[psutil.Process]:
    """Each comes before its children."""
    family = []
    for root in roots:
        with suppress(psutil.Error):
            family += [root, *root.children(recursive=True)]
    return family


def kill_all(family: Collection[psutil.Process], unreaped: Collection[int] = ()) -> None:
    """Kills them, waits until they are dead, and reaps this process's children among them, except `unreaped`."""
    # Python's resource trackers get time to free the others' shared memory.
    trackers = [process for process in family if runs(process, "resource_tracker")]
    _wait([process for process in family if process not in trackers and _kill(process)])
    _wait(trackers)
    _wait(list(filter(_kill, trackers)))
    for process in family:
        if process.pid not in unreaped and not is_alive(process):
            with suppress(ChildProcessError):
                os.waitpid(process.pid, 0)


def is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def is_stopped(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
    return False


def how_it_ended(code: int) -> str:
    """To follow the process's name. `code` is negative for a signal."""
    if code >= 0:
        return f"exited with status {code}"
    hint = ", which the system sends when memory runs out" if -code == signal.SIGKILL else ""
    return f"was ended by signal {-code} ({signal.strsignal(-code)}{hint})"


def runs(process: psutil.Process, module: str) -> bool:
    """Whether it is that helper of multiprocessing's."""
    with suppress(psutil.Error):
        return f"{module} import main" in " ".join(process.cmdline())
    return False


def _kill(process: psutil.Process) -> bool:
    with suppress(psutil.Error):  # it has gone, or become another user's, as through sudo
        process.kill()
        return True
    return False


def _wait(processes: Collection[psutil.Process]) -> None:
    deadline = Deadline(EXIT_TIMEOUT_S)
    while any(map(is_alive, processes)) and not deadline.has_passed():
        time.sleep(0.002)
