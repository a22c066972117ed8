"""A small process that runs a command, and ends it and removes its folder however the controller ends.

It leads a session of its own, which finds a server's helpers even after the server itself has died.
The command starts with the signals that stop a run both blocked and ignored.
"""

import os
import shutil
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from syncline.cluster.lifetime import become_supervisor, end_session, is_alive, start_supervisor

_LOG, _STATUS = "output.log", "exit-status"
_POLL_S = 0.1


class Guard:
    """The controller's handle. With no command, the guard only sees to the folder."""

    def __init__(
        self, folder: Path, command: Sequence[str] = (), environment: Mapping[str, str] | None = None
    ) -> None:
        self.folder = folder
        with (folder / _LOG if command else Path(os.devnull)).open("wb") as log:
            arguments = [str(os.getpid()), str(folder), *command]
            self._process = start_supervisor(__name__, arguments, stdout=log, stderr=log, env=environment)
        self._handle = psutil.Process(self._process.pid)

    def exit_status(self) -> int | None:
        """The command's, negative for a signal. None while it runs."""
        with suppress(OSError, ValueError):
            return int((self.folder / _STATUS).read_text())
        # Not `poll`: a guard that hasn't been waited for keeps the session's id from being given out again.
        return None if is_alive(self._handle) else -signal.SIGKILL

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
            end_session(self._process.pid)
            self._process.kill()
            self._process.wait()
        shutil.rmtree(self.folder, ignore_errors=True)


def supervise(controller: str, place: str, *command: str) -> None:
    """The guard's main."""
    become_supervisor()
    folder = Path(place)
    child = None
    try:
        child = subprocess.Popen(command) if command else None
    except OSError as error:
        print(error, flush=True)
        (folder / _STATUS).write_text("126")
    try:
        while os.getppid() == int(controller):
            if child and (status := child.poll()) is not None:
                (folder / _STATUS).write_text(str(status))
                child = None
            time.sleep(_POLL_S)
    finally:
        end_session(os.getpid())
        shutil.rmtree(folder, ignore_errors=True)
