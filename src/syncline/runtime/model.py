"""The controller's handle on a model: each call deals work out to the ranks and puts the answers together."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from syncline.cluster.group import WorkerGroup
from syncline.cluster.start import start_group
from syncline.config.trainer import OptimizerConfig
from syncline.errors import InputError
from syncline.pipeline.timeline import Event
from syncline.runtime.worker import Worker
from syncline.samples import TokenSequence
from syncline.shards.box import Shard
from syncline.topology.roles import Role
from syncline.topology.topology import Setup
from syncline.trainer.batching import deal
from syncline.trainer.optimizer import learning_rate
from syncline.trainer.trainer import Result
from syncline.trainer.work import Job, Loss


def start_workers(setup: Setup) -> WorkerGroup[Worker]:
    """One local group that holds every role of a colocated setup."""
    return start_group(partial(Worker, setup), setup.ranks, setup.device_type, preloaded_modules(setup))


def preloaded_modules(setup: Setup) -> list[str]:
    specs = [setup.spec, *(role.spec for role in setup.roles.values())]
    families = {type(spec.config).__module__.replace(".configuration_", ".modeling_") for spec in specs}
    return [Worker.__module__, *sorted(families)]


def least_micro_batches(setup: Setup, role: Role, examples: int) -> tuple[int, int | None]:
    """The fewest micro-batches that a dp rank gets, and the token budget, if any, that may make it more."""
    config, budget = role.trainer, setup.token_budget(role)
    count = config.pipeline.num_micro_batches
    if count != "auto":
        return count, None if config.micro_batch_tokens == "auto" else budget
    # A pipeline needs a few micro-batches to keep its stages busy.
    return 1 if config.pp == 1 else min(2 * config.pp, math.ceil(examples / config.dp)), budget


@dataclass(frozen=True)
class Update:
    loss: float
    grad_norm: float
    logprobs: list[list[float]]  # per example, from before the update
    peak_slots: int
    events: list[list[Event]]  # per rank, if traced
    metrics: dict[str, float]

    @property
    def happened(self) -> bool:
        return math.isfinite(self.grad_norm)


class Model:
    """One of the run's models. With a score head, it gives a value wherever it says log-prob: that of the
    text before the token, whatever the temperature."""

    def __init__(self, workers: WorkerGroup[Worker], setup: Setup, role: str) -> None:
        if role not in setup.roles and role != "reference":
            raise InputError(f'The run has no model called "{role}". Declare it under `roles`.')
        self._workers, self._setup, self._name = workers, setup, role
        self._role = setup.roles.get(role) or setup.roles["policy"]  # with LoRA, the reference is within it
        self._layout = self._role.layout
        self.steps_made = 0

    @property
    def gives_values(self) -> bool:
        return self._role.spec.scores

    def learning_rate(self, steps_done: int, total_steps: int) -> float:
        """The rate of its next step, by its own schedule."""
        config = self._setup.config.model_copy(update={"optimizer": self._optimizer()})
        return learning_rate(config, steps_done, total_steps)

    def logprobs(self, examples: Sequence[TokenSequence], temperature: float) -> list[list[float]]:
        order, jobs = self._deal(examples, Job([], temperature))
        return _in_order(order, self._workers.call_each(Worker.logprobs, [(self._name, job) for job in jobs]))

    def step(
        self,
        examples: Sequence[TokenSequence],
        temperature: float,
        loss: Loss,
        denominator: float,
        rate: float,
        trace: bool = False,
    ) -> Update:
        self._optimizer()
        order, jobs = self._deal(examples, Job([], temperature, loss, denominator, trace))
        results = self._workers.call_each(Worker.step, [(self._name, job, rate) for job in jobs])
        self.steps_made += math.isfinite(results[0].grad_norm)
        return Update(
            loss=sum(result.loss for result in results),
            grad_norm=results[0].grad_norm,
            logprobs=_in_order(order, results),
            peak_slots=max(result.peak_slots for result in results),
            events=[result.events for result in results[: self._layout.ranks]],
            metrics=results[0].metrics,
        )

    def gradients(
        self, examples: Sequence[TokenSequence], temperature: float, loss: Loss, denominator: float
    ) -> list[list[Shard]]:
        """Every rank's shards of the gradient that `step` would use."""
        _, jobs = self._deal(examples, Job([], temperature, loss, denominator))
        return self._workers.call_each(Worker.gradients, [(self._name, job) for job in jobs])

    def _optimizer(self) -> OptimizerConfig:
        if self._name == "reference" or self._role.optimizer is None:
            fix = (
                "Train a model of roles.extra"
                if self._name == "reference"
                else f"Set roles.extra.{self._name}.optimizer"
            )
            raise InputError(f'The model "{self._name}" is frozen. {fix}.')
        return self._role.optimizer

    def _deal(self, examples: Sequence[TokenSequence], job: Job) -> tuple[list[int], list[Job]]:
        """The examples' indices in the order that results come back, and each rank's job."""
        if not examples:
            return [], [job] * self._workers.size
        layout = self._layout
        job = replace(job, router_aux_loss_coef=self._setup.config.algorithm.router_aux_loss_coef)
        count, budget = least_micro_batches(self._setup, self._role, len(examples))
        dealt = deal(examples, layout.dp, budget, count)
        jobs = [
            replace(job, micro_batches=[[examples[i] for i in batch] for batch in hand]) for hand in dealt
        ]
        by_rank = [
            jobs[layout.dp_index(rank)] if rank < layout.ranks else job for rank in range(self._workers.size)
        ]
        return [index for hand in dealt for batch in hand for index in batch], by_rank


def _in_order(order: Sequence[int], results: Sequence[Result]) -> list[list[float]]:
    by_index = dict(zip(order, (logprobs for result in results for logprobs in result.logprobs), strict=True))
    return [by_index[index] for index in range(len(order))]
