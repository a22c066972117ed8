"""Time limits that don't run while the job is suspended."""

import time
from collections.abc import Iterator

POLL_S = 0.1


class Deadline:
    """Look at it every `poll_s`. A much longer gap means that this process was suspended, and doesn't count."""

    def __init__(self, timeout_s: float, poll_s: float = POLL_S) -> None:
        self._left_s, self._poll_s, self._last = timeout_s, poll_s, time.monotonic()

    def __iter__(self) -> Iterator[float]:
        """How long to wait before the next look: at least once, and until the time is up."""
        yield min(self._left_s, self._poll_s)
        while not self.has_passed():
            yield min(self._left_s, self._poll_s)

    def has_passed(self) -> bool:
        self.advance()
        return self._left_s <= 0

    def skip(self) -> None:
        """The time since the last look doesn't count."""
        self._last = time.monotonic()

    def advance(self) -> float:
        """Counts the seconds since the last look, and returns them."""
        now = time.monotonic()
        elapsed_s, self._last = min(now - self._last, 2 * self._poll_s), now
        self._left_s -= elapsed_s
        return elapsed_s
