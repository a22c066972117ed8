"""Turns the ordinary ways of ending a job into a request to stop where nothing is lost.

Signals belong to the process, so the request does too, and any thread may ask about it.
"""

import os
import select
import signal
import stat
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

from syncline.errors import Stopped

# Ctrl-C, `kill`, a closed terminal, and the notices that Slurm, LSF and Grid Engine give before a time limit.
STOP_SIGNALS = (
    signal.SIGINT,
    signal.SIGTERM,
    signal.SIGHUP,
    signal.SIGUSR1,
    signal.SIGUSR2,
    signal.SIGXCPU,
)
_NOTICE = b"\nStopping: saving first. Press Ctrl-C again to stop without saving.\n"
# Slurm and Kubernetes kill a job 30 s after they signal it, and the save needs the rest of that.
PATIENCE_S = 10.0

_signal: int | None = None
_signalled_at = 0.0
_pipes: list[int] = []  # copies of the standard streams that are pipes, while requests are taken


@contextmanager
def stop_requests() -> Iterator[None]:
    """While entered, the first signal is only noted, and a second Ctrl-C stops at once."""
    global _signal
    if threading.current_thread() is not threading.main_thread():  # no other thread may set handlers
        yield
        return
    # A signal that `nohup` ignores, or that the calling program uses, would not have ended the run.
    taken = [n for n in STOP_SIGNALS[2:] if signal.getsignal(n) == signal.SIG_DFL]
    previous: dict[int, Any] = {n: signal.signal(n, _note) for n in (*STOP_SIGNALS[:2], *taken)}
    _pipes[:] = [os.dup(fd) for fd in (1, 2) if _is_pipe(fd)]
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        while _pipes:
            os.close(_pipes.pop())
        _signal = None


def stop_signal() -> int | None:
    """What has asked the run to stop, if anything has. SIGPIPE means that the reader of its output has gone."""
    return _signal or (signal.SIGPIPE if _has_lost_output() else None)


def raise_if_spoilt(*, disturbed: bool) -> None:
    """Call before accepting what the user's code gave. Raises `Stopped` if a stop may have changed it.

    `disturbed` says that a stop signal reached that code's processes too, or that the code failed. They share
    the run's output, so a closed pipe or terminal disturbs them as well.
    """
    if stop_signal() and (disturbed or _signal == signal.SIGHUP or _has_lost_output()):
        raise Stopped("The run was stopped while the user's code was running.")


def raise_if_overdue() -> None:
    """Call while waiting for work that a resume can do again. Raises `Stopped` once a stop has waited enough."""
    if _signal and time.monotonic() - _signalled_at > PATIENCE_S:
        raise Stopped("The run was stopped before its batch was ready.")


def exit_as_asked() -> NoReturn:
    """Ends the program as the signal would have."""
    number = stop_signal() or signal.SIGTERM
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)


def _note(number: int, frame: object) -> None:
    global _signal, _signalled_at
    if _signal is None:
        _signalled_at, _signal = time.monotonic(), number
        # Not through sys.stderr, whose lock the interrupted code may hold. The same signal may
        # have ended whatever read our output, such as `tee`.
        with suppress(OSError):
            os.write(2, _NOTICE)
    elif number == signal.SIGINT:
        raise KeyboardInterrupt


def _is_pipe(fd: int) -> bool:
    with suppress(OSError):
        return stat.S_ISFIFO(os.fstat(fd).st_mode)
    return False


def _has_lost_output() -> bool:
    poller = select.poll()
    for fd in _pipes:
        poller.register(fd, 0)
    return any(events & (select.POLLERR | select.POLLHUP) for _, events in poller.poll(0))
