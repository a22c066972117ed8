"""The driver for a trainer and a sampler that take turns on the same ranks."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from syncline.cluster.group import WorkerGroup
from syncline.data.stream import PromptStream
from syncline.driver.budget import Budget
from syncline.driver.groups import sample_groups
from syncline.driver.roles import Sampler
from syncline.driver.setup import Setup
from syncline.driver.worker import Worker
from syncline.rewards.scorer import Scorer, TrainerState
from syncline.rollout.sampling import Sampling
from syncline.samples import Group


@dataclass(frozen=True)
class Batch:
    groups: list[Group]
    metrics: dict[str, float]


class Driver:
    def __init__(
        self,
        workers: WorkerGroup[Worker],
        setup: Setup,
        stream: PromptStream,
        budget: Budget,
        tokenizer: Any,
        scorer: Scorer,
    ) -> None:
        self._workers, self._config, self._tokenizer, self._scorer = workers, setup.config, tokenizer, scorer
        self.sampler, self.stream, self.budget = Sampler(workers, setup), stream, budget
        self.version = 0

    @property
    def trainer_state(self) -> TrainerState:
        return TrainerState(self.budget.step, self.budget.total, self.stream.epoch)

    def batches(self) -> Iterator[Batch]:
        """Scored groups from the newest weights, until the budget or the data is spent."""
        config, rollout = self._config, self._config.rollout
        sampling = Sampling(rollout.temperature, rollout.top_k, rollout.top_p, rollout.stop)
        while self.budget.left:
            started = time.perf_counter()
            if not (draws := self.stream.take(config.batch_size)):
                return
            size = config.algorithm.num_generations
            groups = sample_groups(
                self.sampler, self._tokenizer, draws, size, sampling, (config.seed, "train")
            )
            sampled = time.perf_counter()
            metrics = self._scorer.score(groups, self.trainer_state)
            metrics |= {"time/sample": sampled - started, "time/score": time.perf_counter() - sampled}
            yield Batch(groups, metrics | {"epoch": self.stream.epoch, "skipped_rows": self.stream.skipped})

    def commit(self, steps: int, idle_reason: str) -> dict[str, float]:
        """Spends the budget, and publishes the weights if they changed."""
        self.budget.spend(steps, idle_reason)
        if not steps:
            return {}
        self.version += 1
        return self.publish()

    def publish(self) -> dict[str, float]:
        started = time.perf_counter()
        received = self._workers.call(Worker.publish, self.version)
        return {"sync/bytes": sum(received), "time/sync": time.perf_counter() - started}
