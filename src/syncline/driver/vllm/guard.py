"""A small process that runs a command, and ends it and removes its folder however the controller ends.

It leads a process group of its own, which finds a server's helpers even after the server itself has died.
This file is also the guard's script, so it imports nothing of syncline.
"""

import ctypes
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

_LOG, _STATUS = "output.log", "exit-status"
_POLL_S = 0.1
_EXIT_TIMEOUT_S = 5.0
_PR_SET_PDEATHSIG = 1


class Guard:
    """The controller's handle. With no command, the guard only sees to the folder."""

    def __init__(
        self, folder: Path, command: Sequence[str] = (), environment: Mapping[str, str] | None = None
    ) -> None:
        self.folder = folder
        with (folder / _LOG if command else Path(os.devnull)).open("wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-P", __file__, str(os.getpid()), str(folder), *command],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=environment,
                start_new_session=True,
            )
        self._handle = psutil.Process(self._process.pid)

    def exit_status(self) -> int | None:
        """The command's, negative for a signal. None while it runs."""
        with suppress(OSError, ValueError):
            return int((self.folder / _STATUS).read_text())
        # Not `poll`: a guard that hasn't been waited for keeps the group's id from being given out again.
        return None if _is_alive(self._handle) else -signal.SIGKILL

    def is_stopped(self) -> bool:
        with suppress(psutil.Error):
            stopped = (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
            return any(child.status() in stopped for child in self._handle.children(recursive=True))
        return False

    def output(self) -> str:
        with suppress(OSError):
            return (self.folder / _LOG).read_text(errors="replace")
        return ""

    def close(self) -> None:
        if self._process.returncode is None:
            _end_group(self._process.pid)
            self._process.kill()
            self._process.wait()
        shutil.rmtree(self.folder, ignore_errors=True)


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _end_group(leader: int) -> None:
    """Kills all but the leader. Python's resource trackers get time to free the others' shared memory."""
    started = time.monotonic()
    while (members := _members(leader)) and (waited_s := time.monotonic() - started) < 2 * _EXIT_TIMEOUT_S:
        for member in members:
            with suppress(psutil.Error):
                if waited_s > _EXIT_TIMEOUT_S or "resource_tracker" not in " ".join(member.cmdline()):
                    member.kill()
        time.sleep(_POLL_S / 5)


def _members(leader: int) -> list[psutil.Process]:
    members = []
    for pid in psutil.pids():
        with suppress(OSError, psutil.Error):
            if pid != leader and os.getpgid(pid) == leader and _is_alive(process := psutil.Process(pid)):
                members.append(process)
    return members


def _main(controller: int, folder: Path, command: Sequence[str]) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):  # a handler, since the command would inherit SIG_IGN
        signal.signal(number, lambda *_: None)
    if sys.platform == "linux":  # a stopped process must wake up to notice
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGCONT))
    child = None
    try:
        child = subprocess.Popen(command) if command else None
    except OSError as error:
        print(error, flush=True)
        (folder / _STATUS).write_text("126")
    try:
        while os.getppid() == controller:
            if child and (status := child.poll()) is not None:
                (folder / _STATUS).write_text(str(status))
                child = None
            time.sleep(_POLL_S)
    finally:
        _end_group(os.getpid())
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    _main(int(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:])
