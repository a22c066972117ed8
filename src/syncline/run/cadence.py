"""`eval.every` and `checkpoint.every`, where they count steps or epochs."""

from dataclasses import dataclass
from typing import Any

from syncline.data.stream import PromptStream
from syncline.run.resume import RunState


@dataclass(frozen=True)
class Cadence:
    every: int | str | None  # with a time, or None, no period ever ends
    stream: PromptStream[Any]

    def has_passed(self, before: RunState, after: RunState) -> bool:
        """Whether a period ended between the two."""
        return self._periods(after) > self._periods(before)

    def is_ahead(self, state: RunState, steps: int, rows_per_step: float) -> bool:
        """Whether one will end within so many more steps."""
        return self._periods(state, steps, int(steps * rows_per_step)) > self._periods(state)

    def _periods(self, state: RunState, more_steps: int = 0, more_rows: int = 0) -> int:
        if self.every == "epoch":
            return (state.rows_done + more_rows) // self.stream.epoch_size
        return (state.step + more_steps) // self.every if isinstance(self.every, int) else 0
