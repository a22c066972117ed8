"""How many waiting samples may start, so that the KV cache is full and seldom runs out."""

from collections.abc import Collection, Iterable, Sequence
from itertools import accumulate, chain

from syncline.rollout.branches import Branch
from syncline.rollout.forecast import Forecast
from syncline.rollout.pages import PAGE_TOKENS, PagePool, pages_for


class Room:
    """The pages that running branches leave for others, now and as they grow. Sessions' pages count as free."""

    def __init__(
        self,
        pool: PagePool,
        running: Collection[Branch],
        waiting: Collection[Branch],
        ended: Sequence[int],
        *,
        is_recurrent: bool,
        has_sessions: bool,
    ) -> None:
        """`ended` are the lengths of samples that have ended. `has_sessions`: any hold pages, also in the queue."""
        self._pool, self._is_recurrent, capacity = pool, is_recurrent, pool.capacity
        self._forecast: Forecast | None = None  # if they might not all fit
        self._used: set[int] | None = None  # by running branches, if others hold pages too
        self._started, self._is_paced = 0, False
        most = (len(b.samples) * (pages_for(b.longest or len(b.tokens)) + 1) for b in chain(running, waiting))
        if _exceeds(most, capacity):
            self._forecast = Forecast(ended, [branch.progress for branch in running])
            if length := self._forecast.mean_length:  # with less of a backlog, the slow start would not pay
                self._is_paced = _exceeds(
                    (len(b.samples) * length for b in waiting), 2 * capacity * PAGE_TOKENS
                )
            if has_sessions:
                self._used = set(chain.from_iterable(branch.pages for branch in running))

    def fitting(self, branch: Branch, prefix: list[int]) -> int:
        """How many of its samples there is room for."""
        if self._forecast is None:
            return len(branch.samples)
        free = self._pool.available
        if self._used is not None:
            free = self._pool.capacity - len(self._used) - len({*branch.pages, *prefix} - self._used)
        count = self._forecast.room_for(branch.progress, (free - _missing(branch, prefix)) * PAGE_TOKENS)
        return 0 if count < len(branch.samples) and self._starts_whole(branch, prefix) else count

    def due(self, branch: Branch, prefix: list[int]) -> int:
        """How many may start in this pass, so that the samples of a long queue don't all grow at once."""
        if (
            self._forecast
            and self._is_paced
            and not (branch.progress.sampled or self._starts_whole(branch, prefix))
        ):
            return max(
                0, self._forecast.due(branch.progress, self._pool.capacity * PAGE_TOKENS) - self._started
            )
        return len(branch.samples)

    def take(self, branch: Branch) -> None:
        self._started += len(branch.samples)
        if self._forecast is not None:
            self._forecast.add(branch.progress)
        if self._used is not None:
            self._used.update(branch.pages)

    def _starts_whole(self, branch: Branch, prefix: list[int]) -> bool:
        """Samples that start later compute a recurrent model's prompt again, and keep a long one's pages longer."""
        return self._is_recurrent or 8 * _missing(branch, prefix) > self._pool.capacity


def _exceeds(parts: Iterable[int], limit: int) -> bool:
    """Reads no more of them than it must, as a queue may be far longer than the cache."""
    return any(total > limit for total in accumulate(parts))


def _missing(branch: Branch, prefix: list[int]) -> int:
    return pages_for(len(branch.tokens)) - len(branch.pages) - len(prefix)
