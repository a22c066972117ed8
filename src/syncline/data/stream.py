"""The order in which rows are drawn. It depends on the seed, so a resume needs only its counters and any pass rates."""

import logging
import math
from collections.abc import Mapping
from fractions import Fraction
from typing import Generic

import numpy as np

from syncline.config.inputs import PassRateConfig
from syncline.data.mapped import shuffled
from syncline.data.pass_rates import PassRates
from syncline.data.tokenised import T, Tokenised
from syncline.errors import InputError
from syncline.samples import OfflineExample

logger = logging.getLogger(__name__)

MOST_REPEATS = 65_536  # in one batch, beyond each row once
_SPLIT = (
    "the row is longer than data.max_length={}. Such rows are split, or ended at a turn, "
    "and counted in split_rows; raise data.max_length to keep them whole."
)
_NONE_IN_RANGE = (
    "No row was last seen within data.pass_rate, so rows are drawn only as they fall due to be tried again. "
    "Widen the range, or use rows that the model gets right some of the time."
)


class PromptStream(Generic[T]):
    """Goes through the prompts `epochs` times, or without end if that is None."""

    def __init__(
        self,
        prompts: Tokenised[T],
        *,
        shuffle: bool,
        seed: int,
        epochs: float | None,
        pass_rate: PassRateConfig | None = None,
    ) -> None:
        self.prompts = prompts
        self.shuffle = shuffle
        self.seed = seed
        self.rates = PassRates(len(prompts), pass_rate)
        self.passed_over = 0  # times that a row was left out for its pass rate, in all epochs
        self.skipped = 0  # times that a row could not be used
        self.split = 0  # times that a row was drawn which is too long for one sequence
        self._position = 0  # rows drawn, skipped or passed over, in all epochs
        # In floating point, 1.1 epochs of 100 rows would be 111 rows.
        self.end = math.inf if epochs is None else math.ceil(Fraction(str(epochs)) * len(prompts))
        self._order_epoch = -1
        self._order = np.arange(0)
        self._reasons: set[str] = set()
        self._next_alarm = 10  # skipped rows
        self._out_of_range = 0  # rows since the last that was drawn for being in range

    @property
    def epoch_size(self) -> int:
        return len(self.prompts)

    @property
    def epoch(self) -> float:
        return self._position / self.epoch_size

    @property
    def ended(self) -> bool:
        return self._position >= self.end

    def take(self, count: int) -> list[tuple[int, T]]:
        """The next (draw, prompt) pairs. There are fewer than `count` only once the last epoch ends."""
        if min(count, self.end - self._position) > (most := len(self.prompts) + MOST_REPEATS):
            raise InputError(
                f"batch_size asks for {count:,} rows at once, and {self.prompts.rows.key} has {len(self.prompts):,}. "
                f"The limit is {MOST_REPEATS:,} repeats in a batch. Use {most:,} or less."
            )
        taken: list[tuple[int, T]] = []
        while len(taken) < count and self._position < self.end:
            index = self.row_at(self._position)
            if self._passes_over(index):
                self.passed_over, self._position = self.passed_over + 1, self._position + 1
                continue
            prompt = self.prompts[index]
            if prompt is None:
                self._skip(index)
            else:
                taken.append((self._position - self.skipped - self.passed_over, prompt))
                self._out_of_range *= self.rates.is_out_of_range(index)
            if isinstance(prompt, OfflineExample) and prompt.is_split:
                self.split += 1
                self._warn_once(index, _SPLIT.format(self.prompts.max_length))
            self._position += 1
        return taken

    def most_draws(self, start: int) -> float:
        """From that position to the end: all the rows but those that the rates so far rule out."""
        size, most = len(self.prompts), self.end - start
        for epoch in range(start // size, self.rates.last_retry_epoch):
            if (stop := int(min(size, self.end - epoch * size))) > 0:
                order = shuffled(self.seed, epoch, size) if self.shuffle else np.arange(size)
                most -= self.rates.resting(order[max(0, start - epoch * size) : stop], epoch)
        return most

    def note_pass_rate(self, row: int, rate: float | None) -> None:
        self.rates.note(row, rate, (self._position - 1) // len(self.prompts))

    def state(self) -> dict[str, int]:
        counts = {"position": self._position, "skipped": self.skipped, "split": self.split}
        return counts | ({"passed_over": self.passed_over} if self.passed_over else {})

    def restore(self, state: Mapping[str, int]) -> None:
        self._position, self.skipped = state["position"], state["skipped"]
        self.split, self.passed_over = state.get("split", 0), state.get("passed_over", 0)

    def row_at(self, position: int) -> int:
        epoch, offset = divmod(position, len(self.prompts))
        if not self.shuffle:
            return offset
        if epoch != self._order_epoch:
            self._order_epoch, self._order = epoch, shuffled(self.seed, epoch, len(self.prompts))
        return int(self._order[offset])

    def _passes_over(self, index: int) -> bool:
        """Every row falls due within a few epochs, so a draw passes over only a few, on average."""
        if not self.rates.is_out_of_range(index):
            return False
        self._out_of_range += 1
        if (
            self._out_of_range > len(self.prompts) * (1 + self.shuffle)
            and _NONE_IN_RANGE not in self._reasons
        ):
            self._reasons.add(_NONE_IN_RANGE)
            logger.warning(_NONE_IN_RANGE)
        return not self.rates.is_due(index, self._position // len(self.prompts))

    def _skip(self, index: int) -> None:
        self.skipped += 1
        self._warn_once(index, self.prompts.why_skipped(index))
        drawn = self._position + 1
        if self.skipped >= self._next_alarm and self.skipped > drawn / 2:
            self._next_alarm = 4 * self.skipped
            logger.warning(
                "%s: most rows are skipped, %d of the %d drawn so far. The model learns only from the rest.",
                self.prompts.rows.key,
                self.skipped,
                drawn,
            )

    def _warn_once(self, index: int, reason: str) -> None:
        if reason not in self._reasons:
            self._reasons.add(reason)
            logger.warning("%s: %s", self.prompts.rows.place(index), reason)
