"""Another program, such as a server, run under a supervisor."""

import os
import signal
from collections.abc import Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

from syncline.processes.forkserver import ForkRequest
from syncline.processes.supervisor import Supervisor
from syncline.processes.tree import is_stopped, with_descendants
from syncline.stopping import STOP_SIGNALS


class Command:
    """It starts with the stop signals blocked and ignored. `folder` holds its output, and is removed with it."""

    def __init__(self, folder: Path, arguments: Sequence[str], environment: Mapping[str, str]) -> None:
        self._log = folder / "output.log"
        self._supervisor = Supervisor(folder)
        self._child = self._supervisor.fork(ForkRequest.here(f"{__name__}:_execute"))
        with suppress(ConnectionError):  # `exit_status` reports it
            self._child.channel.send((arguments, environment, self._log))

    def exit_status(self) -> int | None:
        """Negative for a signal. None while it runs."""
        if not self._child.has_ended():
            return None
        return -signal.SIGKILL if self._child.exit_code is None else self._child.exit_code

    def is_stopped(self) -> bool:
        """Whether any of its processes is."""
        return any(map(is_stopped, with_descendants([self._supervisor.process])))

    def output(self) -> str:
        with suppress(OSError):
            return self._log.read_text(errors="replace")
        return ""

    def close(self) -> None:
        self._child.close()
        self._supervisor.close()


def _execute(channel: Connection) -> None:
    arguments, environment, log = channel.recv()
    with log.open("wb") as file:
        for fd in (1, 2):
            os.dup2(file.fileno(), fd)
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # which Python ignores
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(arguments[0], arguments, environment)
    except OSError as error:
        print(f"{error.strerror}: {arguments[0]}")
        os._exit(126)
