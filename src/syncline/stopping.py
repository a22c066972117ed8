"""Turns the ordinary ways of ending a job into a request to stop where nothing is lost.

Signals belong to the process, so the request does too, and any thread may ask about it.
"""

import math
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
OUT_OF_TIME = signal.SIGALRM  # stands for a stop by the clock, and is never sent

_signal: int | None = None
_signalled_at = 0.0
_stop_at = _overdue_at = math.inf  # of a stop by the clock
_pipes: list[int] = []  # copies of the standard streams that are pipes, while requests are taken
_previous: dict[int, Any] = {}  # the handlers to go back to, at the end and in a fork
_forking = threading.local()


@contextmanager
def stop_requests() -> Iterator[None]:
    """While entered, the first signal is only noted, and a second Ctrl-C stops at once."""
    # No other thread may set handlers, and a run inside a run shares the outer one's.
    if threading.current_thread() is not threading.main_thread() or _previous:
        yield
        return
    # A signal that `nohup` ignores, or that the calling program uses, would not have ended the run.
    taken = [n for n in STOP_SIGNALS[2:] if signal.getsignal(n) == signal.SIG_DFL]
    for number in (*STOP_SIGNALS[:2], *taken):
        _previous[number] = signal.getsignal(number) or signal.SIG_DFL
        signal.signal(number, _note)
    _pipes[:] = [os.dup(fd) for fd in (1, 2) if _is_pipe(fd)]
    try:
        yield
    finally:
        _hand_back()


@contextmanager
def interrupt_deferred() -> Iterator[None]:
    """Where Ctrl-C would raise, the first one does so only on leaving."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    ours = lambda *_: signal.signal(signal.SIGINT, signal.default_int_handler)  # noqa: E731
    signal.signal(signal.SIGINT, ours)
    try:
        yield
    finally:
        was_interrupted = signal.signal(signal.SIGINT, signal.default_int_handler) is not ours
    if was_interrupted:
        raise KeyboardInterrupt


@contextmanager
def stop_signals_blocked() -> Iterator[None]:
    """Threads and programs that this thread starts meanwhile never get them, whatever handlers they set."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@contextmanager
def terminable_children() -> Iterator[None]:
    """A rank ignores SIGTERM, and so would all that it starts. While entered, only the rank itself does."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGTERM) != signal.SIG_IGN:
        yield
        return
    _previous[signal.SIGTERM] = signal.SIG_DFL
    signal.signal(signal.SIGTERM, lambda *_: None)  # a new program keeps no handler
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        _previous.pop(signal.SIGTERM, None)


def stop_at(when: float, overdue_at: float) -> None:
    """From `when` on, by `time.monotonic`, the run is asked to stop. At `overdue_at`, that has waited enough."""
    global _stop_at, _overdue_at
    _stop_at, _overdue_at = when, overdue_at


def stop_signal() -> int | None:
    """What has asked the run to stop, if anything has. SIGPIPE means that the reader of its output has gone."""
    if _signal or _has_lost_output():
        return _signal or signal.SIGPIPE
    return OUT_OF_TIME if time.monotonic() >= _stop_at else None


def raise_if_spoilt(*, disturbed: bool) -> None:
    """Call before accepting what the user's code gave. Raises `Stopped` if a stop may have changed it.

    `disturbed` says that a stop signal reached that code's processes too, or that the code failed. They share
    the run's output, so a closed pipe or terminal disturbs them as well.
    """
    if stop_signal() and (disturbed or _signal == signal.SIGHUP or _has_lost_output()):
        raise Stopped("The run was stopped while the user's code was running.")


def raise_if_overdue() -> None:
    """Call while waiting for work that a resume can do again. Raises `Stopped` once a stop has waited enough."""
    if (now := time.monotonic()) > _overdue_at or (_signal and now - _signalled_at > PATIENCE_S):
        raise Stopped("The run was stopped before its batch was ready.")


def exit_as_asked() -> NoReturn:
    """Ends the program as the signal would have, or with a status that asks for it to be run again."""
    number = stop_signal() or signal.SIGTERM
    if number == OUT_OF_TIME:
        raise SystemExit(os.EX_TEMPFAIL)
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


def _hand_back() -> None:
    global _signal
    while _previous:
        signal.signal(*_previous.popitem())
    while _pipes:
        os.close(_pipes.pop())
    _signal = None


def _before_fork() -> None:
    """Python drops a signal that reaches a fork before its handlers are back, as a prompt `terminate()` does."""
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    signal.pthread_sigmask(signal.SIG_BLOCK, list(_previous))


def _after_fork() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _in_fork() -> None:
    """The request to stop is the run's, and a fork is no part of the run."""
    _hand_back()
    stop_at(math.inf, math.inf)
    _after_fork()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_fork)


def _is_pipe(fd: int) -> bool:
    with suppress(OSError):
        return stat.S_ISFIFO(os.fstat(fd).st_mode)
    return False


def _has_lost_output() -> bool:
    poller = select.poll()
    for fd in _pipes:
        poller.register(fd, 0)
    return any(events & (select.POLLERR | select.POLLHUP) for _, events in poller.poll(0))
