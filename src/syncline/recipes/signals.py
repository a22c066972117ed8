"""Turns Ctrl-C and SIGTERM into a request to stop where nothing is lost."""

import os
import signal
import threading
from contextlib import suppress
from typing import Any, NoReturn, Self

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_NOTICE = b"\nStopping: saving at the end of this step. Press Ctrl-C again to stop without saving.\n"


class StopRequest:
    """While entered, the first signal is only noted, and a second Ctrl-C stops at once."""

    def __init__(self) -> None:
        self.signal: int | None = None
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():  # no other thread may set handlers
            self._previous = {number: signal.signal(number, self._note) for number in _SIGNALS}
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _note(self, number: int, frame: object) -> None:
        if self.signal is None:
            self.signal = number
            # Not through sys.stderr, whose lock the interrupted code may hold. The same signal may
            # have ended whatever read our output, such as `tee`.
            with suppress(OSError):
                os.write(2, _NOTICE)
        elif number == signal.SIGINT:
            raise KeyboardInterrupt

    def stop(self) -> NoReturn:
        """Ends the program as the signal would have."""
        raise KeyboardInterrupt if self.signal == signal.SIGINT else SystemExit(128 + signal.SIGTERM)
