"""What gives a run its batches, and its simplest kind: rows as they are, with no sampler."""

import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from pydantic import BaseModel

from syncline.data.stream import PromptStream
from syncline.driver.batch import Batch, OfflineBatch
from syncline.driver.budget import Budget
from syncline.rewards.scorer import TrainerState

T = TypeVar("T")


class Pending(BaseModel):
    """A row that was drawn and not yet trained on."""

    draw: int
    row: int  # among those of all sources
    version: int
    step: int | None = None  # with `epoch`, where the run stood when it was drawn, as rewards are told
    epoch: float | None = None
    gap: int = 0  # the rows that were skipped or passed over just before it


class DriverState(BaseModel):
    """What a checkpoint holds of the driver, beside the sampled groups of `pending` and the pass rates."""

    version: int = 0
    unpublished: int = 0  # above 0, the checkpoint also holds the weights of `version`
    stream: dict[str, int] = {"position": 0, "skipped": 0}
    pending: list[Pending] = []
    off_policy_consumed: int = 0
    dropped_stale: int = 0
    graders: dict[int, str | None] = {}  # for each source, the reward by which its pass rates were found

    @property
    def rows_done(self) -> int:
        """The stream's position, less all that the driver has gone through to draw ahead."""
        return self.stream["position"] - sum(1 + each.gap for each in self.pending)


class Driver:
    """An offline run's, in which nothing is ever in flight or unpublished. `RolloutDriver` adds a sampler."""

    def __init__(self, stream: PromptStream[Any], budget: Budget, batch_size: int) -> None:
        self.stream, self.budget, self._batch_size = stream, budget, batch_size
        self.unpublished = 0  # batches that made a step since the sampler last got the weights
        self._batch_started, self._source_metrics = 0.0, dict[str, float]()

    @property
    def trainer_state(self) -> TrainerState:
        return TrainerState(self.budget.step, self.budget.total, self.stream.epoch)

    @property
    def is_done(self) -> bool:
        return not self.budget.left or self.stream.ended

    def batches(self) -> Iterator[Batch]:
        """Until the budget or the data is spent. Each must be committed before the next is asked for."""
        while not self.is_done:
            self._batch_started = time.perf_counter()
            if draws := self.stream.take(self._batch_size):
                examples = [example for _, example in draws]
                self._source_metrics = self.stream.source_metrics(each.source for each in examples)
                yield OfflineBatch(examples, self.budget.left)

    def commit(
        self, steps: int, idle_reason: str, is_fault: bool = True, trains_policy: bool = True
    ) -> dict[str, float]:
        """Spends the steps that the batch really made. Returns metrics for their lines."""
        self.budget.spend(steps, idle_reason, is_fault)
        stream, elapsed = self.stream, time.perf_counter() - self._batch_started
        return {
            "epoch": stream.epoch,
            "skipped_rows": stream.skipped,
            "split_rows": stream.split,
            "step_time": elapsed,
            **self._source_metrics,
        }

    def while_paused(self, use: Callable[[], T]) -> T:
        """Calls `use` with the runtime left to it."""
        return use()

    def mark(self) -> DriverState:
        """Between batches: the state from which a resume goes on. `files` has what goes with it."""
        return DriverState(stream=self.stream.state())

    def files(self) -> dict[str, bytes]:
        return {}
