"""Asks a run to stop early enough to save before its time is up, going by how long its work has been taking."""

import logging
import math
import os
import time
from collections import deque

from syncline.config.duration import seconds
from syncline.errors import RunError
from syncline.stopping import OUT_OF_TIME, stop_at, stop_signal

logger = logging.getLogger(__name__)

_SLURM_END = "SLURM_JOB_END_TIME"  # in seconds since 1970
_RECENT_BATCHES = 20
_EXIT_S, _EXIT_SHARE = 30.0, 0.05  # left for the processes to end: the less of the two


class TimeLimit:
    """Enter it for each start of the workers. It stops nothing before their first batch, so each job gets further."""

    def __init__(self, setting: str | None, started: float | None = None) -> None:
        """`started` is when the command began, by `time.monotonic`."""
        self._started = time.monotonic() if started is None else started
        own_s = math.inf if setting in (None, "auto") else seconds(str(setting))
        self._allowed_s = min(own_s, math.inf if setting is None else _slurm_end() - self._started)
        self._end = self._started + self._allowed_s - min(_EXIT_S, _EXIT_SHARE * self._allowed_s)
        self._batches_s: deque[float] = deque(maxlen=_RECENT_BATCHES)
        self._start_s = self._save_s = self._batch_began = 0.0
        self._is_armed = self._has_saved = False

    def __enter__(self) -> None:
        self._is_armed = False

    def __exit__(self, *exception: object) -> None:
        stop_at(math.inf, math.inf)

    @property
    def wants_a_save_in_s(self) -> float:
        """At half time, if how long a save takes is still unknown."""
        return math.inf if self._save_s else self._started + self._allowed_s / 2 - time.monotonic()

    @property
    def rules_out_a_restart(self) -> bool:
        return self._has_saved and time.monotonic() + self._start_s > self._times()[0]

    def end_attempt(self, has_saved: bool, ending: BaseException | None) -> None:
        """A job that has completed no save must not ask to be run again, or that could go on for ever."""
        self._has_saved |= has_saved
        if isinstance(ending, SystemExit) and ending.code == os.EX_TEMPFAIL and not self._has_saved:
            raise RunError(
                "The time ran out before a checkpoint could be saved, so the same command would get no further. "
                "Raise time_limit or the job's time, and mend any fault that is shown above."
            ) from None

    def begin_batch(self) -> None:
        self._batch_began = time.monotonic()
        self._start_s = self._start_s or self._batch_began - self._started

    def end_batch(self, has_effect: bool = True) -> None:
        self._batches_s.append(time.monotonic() - self._batch_began)
        self._is_armed |= has_effect
        self._schedule()

    def note_save(self, save_s: float) -> None:
        self._save_s = max(self._save_s, save_s)
        self._schedule()

    def _times(self) -> tuple[float, float]:
        """After the first, no batch starts. At the second, one that isn't yet being trained on is dropped."""
        batch_s = max(self._batches_s, default=0.0)
        # The last save may have to wait for one under way, or be followed by the export.
        overdue_at = self._end - 2 * self._save_s - batch_s
        return overdue_at - batch_s, overdue_at

    def _schedule(self) -> None:
        if self._is_armed and stop_signal() != OUT_OF_TIME:  # a stop that has begun is not called off
            stop_at(*self._times())


def _slurm_end() -> float:
    """By `time.monotonic`."""
    if not (text := os.getenv(_SLURM_END)):
        return math.inf
    if not text.isdecimal() or (left_s := float(text) - time.time()) <= 0:
        # Slurm doesn't change it when a job is given more time.
        logger.warning("%s=%s is no time in the future, so it is ignored. Set time_limit.", _SLURM_END, text)
        return math.inf
    return time.monotonic() + left_s
