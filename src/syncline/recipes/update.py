"""What the online algorithms share: the way from a scored batch to its optimizer steps."""

import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import torch

from syncline.cluster.group import WorkerGroup
from syncline.config.schema import Config
from syncline.driver.budget import Budget
from syncline.driver.driver import Batch
from syncline.pipeline.timeline import Event
from syncline.runtime.logprob_check import logprob_gaps, require_agreement
from syncline.runtime.model import Model, Update
from syncline.runtime.worker import Worker
from syncline.samples import Completion, Group, TokenSequence, all_failed
from syncline.shards.box import split_evenly
from syncline.topology.topology import Setup
from syncline.trainer.work import Loss

T = TypeVar("T")

NOT_SCORED = "no reward function gave any completion a score. Check `rewards`"
ALL_FAILED = "scoring failed on every completion. See the warnings above, and mend the reward"
NOT_FINITE = "the gradient was not finite. Check the scale of the rewards, or lower the learning rate"


@dataclass
class Trajectory:
    """A completion, and what an update works out about it. Its lists leave out a tool's tokens."""

    group: Group
    completion: Completion
    counts: bool = True  # towards the step's tokens; a masked one doesn't
    computed: bool = True  # False if its gradient is known to be zero
    advantage: float = 0.0
    old_logprobs: list[float] | None = None  # the policy's when the batch began, once they are known
    ref_logprobs: list[float] | None = None
    token_advantages: list[float] | None = None  # with a critic; `advantage` is then their mean
    old_values: list[float] = field(default_factory=list)
    returns: list[float] = field(default_factory=list)

    @property
    def sampler_logprobs(self) -> list[float]:
        return self.completion.of_sampled(self.completion.logprobs)

    @property
    def length(self) -> int:
        return len(self.completion.token_ids if self.completion.sampled is None else self.completion.sampled)

    def example(self, kind: Any = TokenSequence, **fields: Any) -> Any:
        completion = self.completion
        return kind(self.group.prompt.token_ids, completion.token_ids, scored=completion.sampled, **fields)


@dataclass(frozen=True)
class Step:
    metrics: dict[str, Any]
    events: list[list[Event]]
    trajectories: Sequence[Trajectory] = ()  # those that it was the first to train on


@dataclass
class Outcome:
    steps: list[Step] = field(default_factory=list)
    idle_reason: str = NOT_FINITE  # why there are no steps, if there are none
    has_effect: bool = False  # it may have changed something even so

    @property
    def is_fault(self) -> bool:
        return self.idle_reason in (NOT_FINITE, ALL_FAILED)


def step_policy(
    policy: Model,
    config: Config,
    examples: Sequence[TokenSequence],
    temperature: float,
    loss: Loss,
    denominator: float,
    budget: Budget,
) -> tuple[Update, Step | None]:
    """The step after `budget.step`. There is none if the gradient wasn't finite, which changes nothing."""
    rate = policy.learning_rate(budget.step, budget.total)
    trace = config.trainer.pipeline.timeline_step == budget.step + 1
    update = policy.step(examples, temperature, loss, denominator, rate, trace)
    metrics = {
        "step": budget.step + 1,
        "loss": update.loss,
        "grad_norm": update.grad_norm,
        "learning_rate": rate,
        **update.metrics,
        "pipeline/peak_slots": update.peak_slots,
    }
    return update, Step(metrics, update.events) if update.happened else None


class Algorithm(ABC):
    can_save = True  # False while `files` would be from the middle of a batch

    def __init__(self, workers: WorkerGroup[Worker], setup: Setup) -> None:
        self.workers, self.setup, self.config = workers, setup, setup.config.algorithm
        self.policy, self.temperature = Model(workers, setup, "policy"), setup.config.rollout.temperature

    @abstractmethod
    def update(self, batch: Batch, budget: Budget) -> Outcome:
        """Makes as many of the batch's steps as the budget has room for, and leaves the spending to the driver."""

    def files(self) -> dict[str, bytes]:
        """What it adds to a checkpoint's folder."""
        return {}

    def step_policy(
        self, examples: Sequence[TokenSequence], loss: Loss, denominator: float, budget: Budget
    ) -> tuple[Update, Step | None]:
        return step_policy(
            self.policy, self.setup.config, examples, self.temperature, loss, denominator, budget
        )

    def agreement(self, trajectories: Sequence[Trajectory], trainer_version: int | None) -> dict[str, float]:
        """How far the sampler was from the trainer. Where they had the same weights, that is also checked."""
        known = [t for t in trajectories if t.old_logprobs is not None]
        on_policy = [t for t in known if t.completion.versions[0] == trainer_version]
        require_agreement(*_both_sides(on_policy), self.setup)
        mean, largest = logprob_gaps(*_both_sides(known))
        return {
            "sampling/sampling_logp_difference/mean": mean,
            "sampling/sampling_logp_difference/max": largest,
        }


class Minibatched(Algorithm):
    """Cuts a batch into `num_minibatches`, and goes through them `num_iterations` times."""

    @abstractmethod
    def prepare(self, groups: list[list[Trajectory]]) -> list[list[Trajectory]]:
        """The minibatches, with all that stays fixed over the batch's steps filled in."""

    @abstractmethod
    def step(self, minibatch: Sequence[Trajectory], budget: Budget) -> Step | None: ...

    def update(self, batch: Batch, budget: Budget) -> Outcome:
        if all_failed(batch.groups):
            return Outcome(idle_reason=ALL_FAILED)
        if all(completion.reward is None for group in batch.groups for completion in group.completions):
            return Outcome(idle_reason=NOT_SCORED)
        started = time.perf_counter()
        minibatches = self.prepare([[self._trajectory(g, c) for c in g.completions] for g in batch.groups])
        outcome, unseen = Outcome(), dict(enumerate(minibatches))
        agreement: dict[str, float] = {}
        for index in list(range(len(minibatches))) * self.config.num_iterations:
            if len(outcome.steps) == budget.left:
                break
            step = self.step(minibatches[index], replace(budget, step=budget.step + len(outcome.steps)))
            agreement = agreement or self.agreement(joined(minibatches), batch.trainer_version)
            if step is not None:
                started, elapsed = time.perf_counter(), time.perf_counter() - started
                step.metrics.update(agreement, **{"time/update": elapsed})
                outcome.steps.append(replace(step, trajectories=unseen.pop(index, [])))
        return outcome

    def cut(self, items: list[T]) -> list[list[T]]:
        count = min(self.config.num_minibatches, len(items))
        spans = (split_evenly(len(items), count, index) for index in range(count))
        return [items[span.start : span.stop] for span in spans]

    def annotate(self, trajectories: Sequence[Trajectory], model: Model, name: str) -> None:
        """Sets the field `name` to the model's outputs, for those that are computed and don't have it yet."""
        if lacking := [t for t in trajectories if t.computed and not getattr(t, name)]:
            outputs = model.logprobs([t.example() for t in lacking], self.temperature)
            for trajectory, values in zip(lacking, outputs, strict=True):
                setattr(trajectory, name, values)

    def annotate_reference(self, trajectories: Sequence[Trajectory]) -> None:
        if self.config.beta:
            self.annotate(trajectories, Model(self.workers, self.setup, "reference"), "ref_logprobs")

    def _trajectory(self, group: Group, completion: Completion) -> Trajectory:
        trajectory = Trajectory(group, completion)
        masked = self.config.mask_truncated_completions and completion.finish_reason == "length"
        trajectory.counts = trajectory.computed = trajectory.length > 0 and not masked
        return trajectory


def note_old_logprobs(trajectories: Sequence[Trajectory], logprobs: Sequence[list[float]]) -> None:
    for trajectory, values in zip(trajectories, logprobs, strict=True):
        if trajectory.old_logprobs is None:
            trajectory.old_logprobs = values


def joined(rows: Sequence[Sequence[T]]) -> list[T]:
    return [item for row in rows for item in row]


def end_to_end(outputs: Sequence[Sequence[float]]) -> torch.Tensor:
    return torch.tensor(joined(outputs), dtype=torch.float64)


def _both_sides(trajectories: Sequence[Trajectory]) -> tuple[list[list[float]], list[list[float]]]:
    return [t.sampler_logprobs for t in trajectories], [t.old_logprobs or [] for t in trajectories]
