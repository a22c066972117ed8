"""Child processes that outlast a request to stop, and never outlast the run.

A scheduler signals every process of a job at once, and the controller needs its ranks in order to save.
So they take no notice of those signals, and a supervisor ends them with SIGKILL.
"""

import os
import signal
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

import psutil

from syncline.processes import adopt_orphans, signal_on_parents_death
from syncline.stopping import STOP_SIGNALS, stop_signals_blocked

_EXIT_TIMEOUT_S = 5.0


def start_supervisor(module: str, arguments: Sequence[str], **options: Any) -> "subprocess.Popen[bytes]":
    """Runs `module.supervise(*arguments)` in a new Python, which leads a session of its own."""
    count = len(arguments) + 1
    boot = f"import sys; a, sys.path[:] = sys.argv[1:{count}], sys.argv[{count}:]; del sys.argv[1:]; "
    boot += f"from {module} import supervise; supervise(*a)"
    with stop_signals_blocked():
        return subprocess.Popen(
            [sys.executable, "-c", boot, *arguments, *map(str, sys.path)],
            stdin=subprocess.DEVNULL,
            start_new_session=True,
            **options,
        )


def become_supervisor() -> None:
    """From now on, orphans among this process's descendants become its children, so none can be missed."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    adopt_orphans()
    signal_on_parents_death(signal.SIGCONT)  # a stopped process must wake up to notice


def end_session(leader: int, spare: Collection[int] = ()) -> None:
    """Kills the members of a supervisor's session and their descendants, and waits until they are dead.

    The leader and the caller live on, and so do the processes in `spare` with their descendants.
    Python's resource trackers get time to free the others' shared memory.
    """
    started = time.monotonic()
    while (left := _family(leader, spare)) and (waited_s := time.monotonic() - started) < 2 * _EXIT_TIMEOUT_S:
        for process in left:
            with suppress(psutil.Error):
                if waited_s > _EXIT_TIMEOUT_S or "resource_tracker" not in " ".join(process.cmdline()):
                    process.kill()
        time.sleep(0.005)


def is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _family(leader: int, spare: Collection[int]) -> list[psutil.Process]:
    processes, children, members = {}, defaultdict(list), []
    for pid in psutil.pids():
        with suppress(OSError, psutil.Error):
            processes[pid] = psutil.Process(pid)
            children[processes[pid].ppid()].append(pid)
            members += [pid] * (os.getsid(pid) == leader)

    def with_descendants(pids: Collection[int]) -> set[int]:
        found, todo = set(), list(pids)
        while todo:
            if (pid := todo.pop()) not in found:
                found.add(pid)
                todo += children[pid]
        return found

    doomed = with_descendants(members) - with_descendants(spare) - {leader, os.getpid()}
    # Those that have left the session come first: once their ancestors are dead, nobody else can find them.
    return [processes[pid] for pid in sorted(doomed, key=members.__contains__) if is_alive(processes[pid])]
