"""GRPO: the optimizer steps that one scored batch makes."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from syncline.algorithms.advantages import group_advantages
from syncline.algorithms.off_policy import effective_sample_share
from syncline.algorithms.policy_loss import PolicyExample, PolicyLoss, step_weight, token_weight
from syncline.cluster.group import WorkerGroup
from syncline.driver.agreement import logprob_gaps, require_agreement
from syncline.driver.budget import Budget
from syncline.driver.driver import Batch
from syncline.driver.roles import Model
from syncline.driver.setup import Setup
from syncline.driver.worker import Worker
from syncline.pipeline.timeline import Event
from syncline.samples import Completion, Group
from syncline.shards.box import split_evenly
from syncline.trainer.optimizer import learning_rate


@dataclass
class Sample:
    group: Group
    completion: Completion
    example: PolicyExample
    counts: bool  # towards the step's tokens; a masked one doesn't
    computed: bool  # False if its gradient is known to be zero


@dataclass(frozen=True)
class Step:
    metrics: dict[str, Any]
    samples: Sequence[Sample]  # those that it was the first to train on
    events: list[list[Event]]


@dataclass
class Outcome:
    steps: list[Step] = field(default_factory=list)
    idle_reason: str = (
        "the gradient was not finite. Check the scale of the rewards, or lower the learning rate"
    )


class Grpo:
    def __init__(self, workers: WorkerGroup[Worker], setup: Setup) -> None:
        self.setup, self.config = setup, setup.config.algorithm
        self.policy, self.reference = Model(workers, setup, "policy"), Model(workers, setup, "reference")
        self.temperature = setup.config.rollout.temperature
        high = self.config.epsilon if self.config.epsilon_high is None else self.config.epsilon_high
        self.loss = PolicyLoss(self.config.epsilon, high, self.config.beta, setup.correction)

    def update(self, batch: Batch, budget: Budget) -> Outcome:
        """Makes as many of the batch's steps as the budget has room for, and leaves the spending to the driver."""
        if all(completion.reward is None for group in batch.groups for completion in group.completions):
            return Outcome(idle_reason="no reward function gave any completion a score. Check `rewards`")
        started = time.perf_counter()
        samples = self._samples(batch.groups)
        count = min(self.config.num_minibatches, len(samples))
        spans = (split_evenly(len(samples), count, index) for index in range(count))
        minibatches = [samples[span.start : span.stop] for span in spans]
        if self.config.beta:
            self._annotate(samples, self.reference, "ref_logprobs")
        # The first minibatch gets its old log-probs from its own step.
        self._annotate(samples[len(minibatches[0]) :], self.policy, "old_logprobs")

        outcome, unseen = Outcome(), dict(enumerate(minibatches))
        agreement: dict[str, float] = {}
        for index in list(range(count)) * self.config.num_iterations:
            if len(outcome.steps) == budget.left:
                break
            step = self._step(minibatches[index], budget.step + len(outcome.steps), budget.total)
            agreement = agreement or self._agreement(samples, batch.trainer_version)
            if step is not None:
                started, elapsed = time.perf_counter(), time.perf_counter() - started
                step.metrics.update(agreement, **{"time/update": elapsed})
                outcome.steps.append(replace(step, samples=unseen.pop(index, [])))
        return outcome

    def _samples(self, groups: Sequence[Group]) -> list[Sample]:
        config = self.config
        rewards = [[completion.reward for completion in group.completions] for group in groups]
        samples = []
        for group, advantages in zip(groups, group_advantages(rewards, config.scale_rewards), strict=True):
            for completion, advantage in zip(group.completions, advantages, strict=True):
                weight = token_weight(config.loss_type, len(completion.token_ids))
                example = PolicyExample(group.prompt.token_ids, completion.token_ids, advantage, weight)
                if self.loss.correction:
                    example = replace(example, sampler_logprobs=completion.logprobs)
                counts = not (config.mask_truncated_completions and completion.finish_reason == "length")
                has_loss = bool(advantage or config.beta or config.router_aux_loss_coef)
                samples.append(Sample(group, completion, example, counts, counts and has_loss))
        return samples

    def _annotate(self, samples: Sequence[Sample], model: Model, name: str) -> None:
        if computed := [sample for sample in samples if sample.computed]:
            all_logprobs = model.logprobs([sample.example for sample in computed], self.temperature)
            for sample, logprobs in zip(computed, all_logprobs, strict=True):
                changes: dict[str, Any] = {name: logprobs}
                sample.example = replace(sample.example, **changes)

    def _agreement(self, samples: Sequence[Sample], trainer_version: int | None) -> dict[str, float]:
        """How far the sampler was from the trainer. Where they had the same weights, that is also checked."""
        computed = [sample for sample in samples if sample.computed]
        on_policy = [sample for sample in computed if sample.completion.versions[0] == trainer_version]
        require_agreement(*_both_sides(on_policy), self.setup)
        sampler, trainer = _both_sides(computed)
        mean, largest = logprob_gaps(sampler, trainer)
        metrics = {
            "sampling/sampling_logp_difference/mean": mean,
            "sampling/sampling_logp_difference/max": largest,
        }
        if self.loss.correction:
            weights = self.loss.importance_weights(_flat(trainer), [sample.example for sample in computed])
            metrics["sampling/importance_sampling_ratio/mean"] = weights.mean().item() if computed else 1.0
            metrics["sampling/effective_sample_size"] = effective_sample_share(weights)
        return metrics

    def _step(self, samples: Sequence[Sample], steps_done: int, total_steps: int) -> Step | None:
        """None if the gradient wasn't finite, which changes nothing."""
        config = self.setup.config
        computed = [sample for sample in samples if sample.computed]
        examples = [sample.example for sample in computed]
        tokens = sum(len(sample.completion.token_ids) for sample in samples if sample.counts)
        weight = step_weight(
            self.config.loss_type, tokens, len(samples), config.rollout.max_completion_length
        )
        rate = learning_rate(config, steps_done, total_steps)
        trace = config.trainer.pipeline.timeline_step == steps_done + 1
        update = self.policy.step(examples, self.temperature, self.loss, weight, rate, trace)
        for sample, logprobs in zip(computed, update.logprobs, strict=True):
            if sample.example.old_logprobs is None:
                sample.example = replace(sample.example, old_logprobs=logprobs)
        if not update.happened:
            return None
        metrics = {
            "step": steps_done + 1,
            "loss": update.loss,
            "grad_norm": update.grad_norm,
            "learning_rate": rate,
            **update.metrics,
        }
        metrics |= {
            name: total / max(1, tokens)
            for name, total in self.loss.token_sums(_flat(update.logprobs), examples).items()
        }
        return Step(metrics | {"pipeline/peak_slots": update.peak_slots}, [], update.events)


def _both_sides(samples: Sequence[Sample]) -> tuple[list[list[float]], list[list[float]]]:
    return [s.completion.logprobs for s in samples], [s.example.old_logprobs or [] for s in samples]


def _flat(logprobs: Sequence[Sequence[float]]) -> torch.Tensor:
    return torch.tensor([value for row in logprobs for value in row], dtype=torch.float64)
