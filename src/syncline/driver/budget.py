"""The step budget, which counts only optimizer steps that happened."""

import logging
from dataclasses import dataclass

from syncline.errors import RunError

logger = logging.getLogger(__name__)

MAX_IDLE_BATCHES = 20


@dataclass
class Budget:
    total: int  # max_steps; with epochs, the steps that the data makes if none is skipped
    step: int = 0
    idle_batches: int = 0  # in a row

    @property
    def left(self) -> int:
        return max(0, self.total - self.step)

    @property
    def can_idle(self) -> bool:
        """Whether the run goes on if the next batch makes no step."""
        return self.idle_batches + 1 < MAX_IDLE_BATCHES

    def spend(self, steps: int, idle_reason: str) -> None:
        """Commits one batch. `idle_reason` says why it made no step, if it made none."""
        self.step += steps
        self.idle_batches = 0 if steps else self.idle_batches + 1
        if self.idle_batches >= MAX_IDLE_BATCHES:
            raise RunError(f"{self.idle_batches} batches in a row made no optimizer step: {idle_reason}.")
        if not steps:
            logger.warning("A batch after step %d made no optimizer step: %s.", self.step, idle_reason)
