"""The order in which rows are drawn. It depends on the seed, so a resume needs only its counters and any pass rates."""

import logging
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from itertools import count, takewhile
from typing import Generic

import numpy as np

from syncline.config.inputs import PassRateConfig
from syncline.data.mapped import shuffled
from syncline.data.mixture import Mixture
from syncline.data.pass_rates import PassRates
from syncline.data.shares import Shares
from syncline.data.tokenised import T
from syncline.errors import InputError
from syncline.samples import OfflineExample, of_source

logger = logging.getLogger(__name__)

MOST_REPEATS = 65_536  # in one batch, beyond each row once
_FORESEEN_EPOCHS = 8  # of a mixture, in which `most_draws` looks for rows that rest
_SPLIT = (
    "the row is longer than data.max_length={}. Such rows are split, or ended at a turn, "
    "and counted in split_rows; raise data.max_length to keep them whole."
)
_NONE_IN_RANGE = (
    "No row was last seen within data.pass_rate in %s, so its rows are drawn only as they fall due to be tried "
    "again. Widen the range, or use rows that the model gets right some of the time."
)


@dataclass
class _Cursor:
    """Goes through one source's rows again and again."""

    number: int
    rows: range  # among those of all sources
    seed: int | None  # None: in their own order
    position: int = 0  # rows drawn, skipped or passed over, in all passes
    skipped: int = 0
    next_alarm: int = 10  # skipped rows
    out_of_range: int = 0  # rows since the last that was drawn for being in range
    warned: set[str] = field(default_factory=set)
    _order: tuple[int, np.ndarray] | None = None  # with the pass that it is of

    @property
    def epoch(self) -> int:
        return self.position // len(self.rows)

    def row_at(self, position: int) -> int:
        epoch, offset = divmod(position, len(self.rows))
        if self.seed is None:
            return self.rows[offset]
        if self._order is None or self._order[0] != epoch:
            self._order = epoch, shuffled(self.seed, epoch, len(self.rows), self.number)
        return self.rows[self._order[1][offset]]


class PromptStream(Generic[T]):
    """Goes through `epochs` times as many rows as there are, or without end if that is None.

    Sources take turns. With weights, a turn lasts until a row is drawn, so that skipped rows change no share.
    Without, a source has a turn for each of its rows, and so an epoch has each row once.
    """

    def __init__(
        self,
        prompts: Mixture[T],
        *,
        shuffle: bool,
        seed: int,
        epochs: float | None,
        pass_rate: PassRateConfig | None = None,
    ) -> None:
        self.prompts, self.parts, weights = prompts, prompts.parts, prompts.weights
        self._cursors = [
            _Cursor(at, rows, seed if shuffle else None) for at, rows in enumerate(prompts.spans)
        ]
        self._is_weighted, self._shares = bool(weights), Shares(weights or [*map(len, self.parts)])
        self._turns = [0] * len(self.parts)  # that each source has had, since the shares became what they are
        self.rates = PassRates(len(prompts), pass_rate)
        self.passed_over = 0  # times that a row was left out for its pass rate, in all epochs
        self.skipped = 0  # times that a row could not be used
        self.split = 0  # times that a row was drawn which is too long for one sequence
        self._position = 0  # rows drawn, skipped or passed over, in all epochs
        self.gaps = Counter[int]()  # by draw of the last `take`: the rows that were left out just before it
        # In floating point, 1.1 epochs of 100 rows would be 111 rows.
        self.end = math.inf if epochs is None else math.ceil(Fraction(str(epochs)) * len(prompts))

    @property
    def epoch_size(self) -> int:
        return len(self.prompts)

    @property
    def epoch(self) -> float:
        return self._position / self.epoch_size

    @property
    def ended(self) -> bool:
        return self._position >= self.end

    @property
    def listed(self) -> list[str]:
        return self.prompts.listed

    def take(self, count: int) -> list[tuple[int, T]]:
        """The next (draw, prompt) pairs. There are fewer than `count` only once the last epoch ends."""
        if min(count, self.end - self._position) > (most := len(self.prompts) + MOST_REPEATS):
            raise InputError(
                f"batch_size asks for {count:,} rows at once, and {self.prompts.key} has {len(self.prompts):,}. "
                f"The limit is {MOST_REPEATS:,} repeats in a batch. Use {most:,} or less."
            )
        taken: list[tuple[int, T]] = []
        self.gaps.clear()
        while len(taken) < count and self._position < self.end:
            cursor = self._cursors[self._shares.next(self._turns)]
            draw = self._position - self.skipped - self.passed_over
            if (prompt := self._read(cursor)) is None:
                self.gaps[draw] += 1
            else:
                taken.append((draw, prompt))
            self._turns[cursor.number] += prompt is not None or not self._is_weighted
            self._position, cursor.position = self._position + 1, cursor.position + 1
        return taken

    def most_draws(self, start: int) -> float:
        """From the beginning, or from where the stream is, to the end: all the rows but those that the rates so
        far rule out."""
        most, last = self.end - start, self.rates.last_retry_epoch
        if not last or most == math.inf:
            return most
        cursors = [replace(each, position=each.position if start else 0) for each in self._cursors]
        turns = [each if start else 0 for each in self._turns]
        for _ in range(int(min(most, max(last, _FORESEEN_EPOCHS) * len(self.prompts)))):
            cursor = cursors[self._shares.next(turns)]
            rests = self.rates.rests(cursor.row_at(cursor.position), cursor.epoch)
            turns[cursor.number] += not rests or not self._is_weighted
            most, cursor.position = most - rests, cursor.position + 1
        return most

    def note_pass_rate(self, row: int, rate: float | None) -> None:
        cursor = self._cursors[self.prompts.source_of(row)]
        self.rates.note(row, rate, (cursor.position - 1) // len(cursor.rows))

    def forget_pass_rates(self, source: int) -> None:
        self.rates.forget(self._cursors[source].rows)

    def read_pass_rates(self) -> None:
        """Those that the rows have in a column."""
        for part, cursor in zip(self.parts, self._cursors, strict=True):
            self.rates.read_column(part.rows, cursor.rows.start)

    def require_some_in_range(self) -> None:
        """Of each source that must keep its share."""
        if not self._is_weighted:
            return self.rates.require_some_in_range(range(len(self.prompts)), self.prompts.key)
        for part, cursor in zip(self.parts, self._cursors, strict=True):
            self.rates.require_some_in_range(cursor.rows, part.rows.key)

    def source_metrics(self, batch: Iterable[str]) -> dict[str, float]:
        """Given the source of each row of a batch."""
        metrics, rows = dict[str, float](), Counter(batch)
        for name, cursor in zip(self.listed, self._cursors, strict=False):
            epoch = cursor.position / len(cursor.rows)
            metrics |= of_source(name, {"rows": rows[name], "epoch": epoch, "skipped_rows": cursor.skipped})
        return metrics

    def state(self) -> dict[str, int]:
        counts = {"position": self._position, "skipped": self.skipped, "split": self.split}
        for at, cursor in enumerate(self._cursors if len(self.parts) > 1 else ()):
            own = {"size": len(cursor.rows), "position": cursor.position, "skipped": cursor.skipped}
            own |= {"weight": self._shares.weights[at], "turns": self._turns[at]}
            counts |= {f"{at}.{name}": value for name, value in own.items()}
        return counts | ({"passed_over": self.passed_over} if self.passed_over else {})

    def restore(self, state: Mapping[str, int]) -> None:
        """Under other weights each source goes on from its place, and the shares count from here."""
        self._position, self.skipped = state["position"], state["skipped"]
        self.split, self.passed_over = state.get("split", 0), state.get("passed_over", 0)
        is_alike = all(state.get(f"{at}.weight") == each for at, each in enumerate(self._shares.weights))
        for at, cursor in enumerate(self._cursors):
            cursor.position = state.get(f"{at}.position", self._position)
            cursor.skipped = state.get(f"{at}.skipped", self.skipped)
            self._turns[at] = state[f"{at}.turns"] if is_alike else 0

    def past_each_source(self) -> list[int]:
        """A position in each, beyond the row that it may be reading."""
        return [cursor.position + 1 for cursor in self._cursors]

    def rows_ahead(self, state: Mapping[str, int], stops: Sequence[int]) -> Iterator[int]:
        """Those that a stream in that state has never come to, or comes to before these positions in its sources."""
        for cursor, stop in zip(self._cursors, stops, strict=True):
            start = state.get(f"{cursor.number}.position", state["position"])
            yield from map(cursor.row_at, range(start, max(stop, len(cursor.rows))))

    def _read(self, cursor: _Cursor) -> T | None:
        """The source's next row, unless it is passed over or skipped."""
        index, part = cursor.row_at(cursor.position), self.parts[cursor.number]
        if self._passes_over(cursor, index):
            self.passed_over += 1
            return None
        if (prompt := self.prompts[index]) is None:
            self._skip(cursor, index)
            return None
        cursor.out_of_range *= self.rates.is_out_of_range(index)
        if isinstance(prompt, OfflineExample) and prompt.is_split:
            self.split += 1
            self._warn_once(cursor, index, _SPLIT.format(part.max_length))
        return prompt

    def _passes_over(self, cursor: _Cursor, index: int) -> bool:
        """Every row falls due within a few epochs, so a draw passes over only a few, on average."""
        if not self.rates.is_out_of_range(index):
            return False
        cursor.out_of_range += 1
        is_every_row = cursor.out_of_range > len(cursor.rows) * (1 if cursor.seed is None else 2)
        if is_every_row and _NONE_IN_RANGE not in cursor.warned:
            cursor.warned.add(_NONE_IN_RANGE)
            logger.warning(_NONE_IN_RANGE, self.parts[cursor.number].rows.key if self.listed else "the data")
        return self.rates.rests(index, cursor.epoch)

    def _skip(self, cursor: _Cursor, index: int) -> None:
        self.skipped, cursor.skipped = self.skipped + 1, cursor.skipped + 1
        part, drawn = self.parts[cursor.number], cursor.position + 1
        self._warn_once(cursor, index, part.why_skipped(index - cursor.rows.start))
        if cursor.skipped >= cursor.next_alarm and cursor.skipped > drawn / 2:
            cursor.next_alarm = 4 * cursor.skipped
            logger.warning(
                "%s: most rows are skipped, %d of the %d drawn so far. The model learns only from the rest.",
                part.rows.key,
                cursor.skipped,
                drawn,
            )

    def _warn_once(self, cursor: _Cursor, index: int, reason: str) -> None:
        if reason not in cursor.warned:
            cursor.warned.add(reason)
            logger.warning("%s: %s", self.parts[cursor.number].rows.place(index - cursor.rows.start), reason)


def source_sizes(state: Mapping[str, int]) -> list[int]:
    """Of the stream whose state that is. Empty if it had one source."""
    return [state[key] for key in takewhile(state.__contains__, (f"{at}.size" for at in count()))]
