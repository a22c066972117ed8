"""The step budget, which counts only optimizer steps that happened."""

import logging
from dataclasses import dataclass, field

from syncline.errors import RunError

logger = logging.getLogger(__name__)

MAX_IDLE_BATCHES = 20


@dataclass
class Budget:
    total: int  # max_steps; with epochs, the steps that the data makes if none is skipped
    step: int = 0
    idle_batches: int = 0  # in a row
    failed_batches: int = 0  # in all: those that a fault, and not the lack of anything to learn, left idle
    is_stopped: bool = False  # by early stopping or a callback, which leaves no step
    _faults: list[str] = field(default_factory=list)  # of the failed batches since the last step

    @property
    def left(self) -> int:
        return 0 if self.is_stopped else max(0, self.total - self.step)

    def spend(self, steps: int, idle_reason: str, is_fault: bool = True) -> None:
        """Commits one batch. `idle_reason` says why it made no step, if it made none."""
        self.step += steps
        if steps:
            self.idle_batches, self._faults = 0, []
            return
        self.idle_batches += 1
        if is_fault:
            self.failed_batches += 1
            self._faults = [*self._faults, idle_reason]
        if self.idle_batches >= MAX_IDLE_BATCHES:
            raise RunError(f"{self.idle_batches} batches in a row made no optimizer step: {idle_reason}.")
        logger.warning("A batch after step %d made no optimizer step: %s.", self.step, idle_reason)

    def require_progress(self, steps_per_batch: int) -> None:
        """For a run whose data has run out. A failed batch here and there is borne; more is not a result."""
        if len(self._faults) > 1:
            raise RunError(
                f"The data ran out at step {self.step} of {self.total}, and the last {len(self._faults)} batches "
                f"made no optimizer step: {self._faults[-1]}."
            )
        if self.step == 0:
            raise RunError(
                "The data ran out before any batch made an optimizer step. See the warnings above."
            )
        if self.failed_batches * steps_per_batch > self.step:
            raise RunError(
                f"The data ran out at step {self.step} of {self.total}: most batches ({self.failed_batches}) made "
                "no optimizer step, as their scoring failed or their gradient was not finite. Mend that and choose "
                f"another output_dir, or take the model as it is with max_steps={self.step} epochs=null."
            )
