"""Distillation on the student's own samples, alone or beside rewards. On given completions, it trains as SFT does."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from syncline.algorithms.distill_loss import DistillLoss
from syncline.config.algorithm import ONLY_WITH_REWARDS
from syncline.config.schema import Config
from syncline.errors import InputError
from syncline.packed import PackedBatch
from syncline.recipes.clipped import finish_step, minibatches
from syncline.recipes.grpo import grpo_loss, grpo_samples
from syncline.run.attempts import Recipe
from syncline.run.run import Run
from syncline.runtime.runtime import Runtime
from syncline.samples import Group, by_source, of_source
from syncline.stopping import raise_if_overdue

logger = logging.getLogger(__name__)


def distill_recipe(config: Config, weighted: int, of_episodes: int) -> Recipe:
    """Rewards may come from Python or from an environment, so the config alone can't tell which keys are read.
    Of the `weighted` rewards, those `of_episodes` are an agent's or an environment's own, whose weight is fixed."""
    if weighted and config.algorithm.num_generations > 1:
        return _beside_rewards
    if weighted > of_episodes:
        raise InputError(
            "algorithm.num_generations=1, but rewards teach by comparing a row's completions. Use 2 or more, "
            "or give the rewards a weight of 0, which only measures them."
        )
    if weighted:
        logger.warning("With algorithm.num_generations=1, any score that an episode gives is only measured.")
    idle = [f"algorithm.{key}" for key in config.algorithm.changed(*ONLY_WITH_REWARDS)]
    if idle := idle + ["driver.dynamic_sampling"] * config.driver.dynamic_sampling:
        hint = " For TRL's beta, set algorithm.divergence." if idle[0] == "algorithm.beta" else ""
        raise InputError(
            f"{idle[0]} has no effect in distillation with no rewards to learn from. Remove it.{hint}"
        )
    return _alone


def _alone(runtime: Runtime, run: Run) -> None:
    loss = DistillLoss(run.config.algorithm.teacher_share)
    for batch in run.batches():
        batch.applies_correction = False
        samples = batch.pack(np.flatnonzero(batch.counts), PackedBatch)
        for span in batch.passes(batch.cut()):
            minibatch = samples.within(span)
            batch.note_logprobs(minibatch.sample_indices, runtime.forward_backward(minibatch, loss))
            batch.log_minibatch(runtime.optim_step(), span)


def _beside_rewards(runtime: Runtime, run: Run) -> None:
    config, policy_loss = run.config.algorithm, grpo_loss(runtime)
    loss = DistillLoss(config.teacher_share, policy_loss, config.distill_coef)
    for batch in run.batches():
        samples = grpo_samples(runtime, batch, keep_all=True)
        for span, minibatch in minibatches(runtime, batch, samples, policy_loss):
            logprobs = runtime.forward_backward(minibatch, loss)
            batch.log_minibatch(finish_step(runtime, batch, minibatch, policy_loss, logprobs), span)


def sampled_metrics(runtime: Runtime, groups: Sequence[Group], listed: Sequence[str]) -> dict[str, float]:
    """Of an evaluation's samples, at the temperature of training."""
    rows = {
        name: [
            [
                (each.after(group.prompt), each.token_ids, each.sampled, each.shown(group.prompt))
                for c in group.completions
                for each in c.sequences
            ]
            for group in own
        ]
        for name, own in by_source(groups).items()
    }
    return mean_divergence(runtime, rows, runtime.config.rollout.temperature, listed)


def mean_divergence(
    runtime: Runtime, sets: Mapping[str, Sequence[Sequence[Any]]], temperature: float, listed: Sequence[str]
) -> dict[str, float]:
    """Over all the tokens of the sets' rows, a batch at a time, and over those of each `listed` set."""
    totals, counts, size = dict.fromkeys(sets, 0.0), dict.fromkeys(sets, 0), runtime.config.batch_size
    for name, rows in sets.items():
        for start in range(0, len(rows), size):
            raise_if_overdue()
            sequences = [each for row in rows[start : start + size] for each in row if len(each[1])]
            divergences = runtime.divergences(PackedBatch.of(sequences, temperature))
            totals[name] += float(divergences.sum())
            counts[name] += len(divergences)
    metrics = {"divergence": sum(totals.values()) / count} if (count := sum(counts.values())) else {}
    for name in filter(counts.get, listed):
        metrics |= of_source(name, {"divergence": totals[name] / counts[name]})
    return metrics
