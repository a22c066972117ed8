"""PPO: an advantage for each token from a critic, which steps whenever the policy does."""

import math

import numpy as np

from syncline.algorithms.advantages import generalized_advantages, whiten
from syncline.algorithms.policy_loss import PolicyBatch, PolicyLoss
from syncline.algorithms.value_loss import ValueBatch, ValueLoss
from syncline.driver.batch import RolloutBatch
from syncline.packed import PackedBatch
from syncline.recipes.clipped import kl_penalties, minibatches
from syncline.run.run import Run
from syncline.runtime.runtime import Runtime


def ppo(runtime: Runtime, run: Run) -> None:
    loss = PolicyLoss.of(run.config, runtime.inputs.correction)
    for batch in run.batches():
        samples, returns = _estimate(runtime, batch)
        for span, minibatch in minibatches(runtime, batch, samples, loss):
            logprobs = runtime.forward_backward(minibatch, loss)
            batch.note_logprobs(minibatch.sample_indices, logprobs)
            metrics = runtime.optim_step(divisor=loss.divisor(minibatch)) | loss.metrics(logprobs, minibatch)
            if math.isfinite(metrics["grad_norm"]):
                metrics |= _step_critic(runtime, returns.within(span))
            batch.log_minibatch(metrics, span)


def _estimate(runtime: Runtime, batch: RolloutBatch) -> tuple[PolicyBatch, ValueBatch]:
    """What the policy learns from, and what the critic does."""
    config = runtime.config.algorithm
    batch.counts &= [
        each.reward is not None for each in batch.completions
    ]  # with no score, there is no return
    kept = batch.pack(np.flatnonzero(batch.counts), PackedBatch)
    values, lengths = runtime.forward(kept, model="critic"), kept.sample_counts
    penalties, reference = kl_penalties(runtime, batch, kept)
    rewards = -penalties
    rewards[lengths.cumsum() - 1] += _scores(batch, kept.sample_indices)
    estimates = generalized_advantages(rewards, values, lengths, config.gamma, config.lam)
    samples = PolicyBatch(**vars(kept), advantages=whiten(estimates), ref_logprobs=reference)
    batch.advantages[kept.sample_indices] = kept.sample_sums(samples.advantages) / lengths
    return samples, ValueBatch(**vars(kept), returns=values + estimates, old_values=values)


def _step_critic(runtime: Runtime, samples: ValueBatch) -> dict[str, float]:
    loss = ValueLoss(runtime.config.algorithm.cliprange_value)
    values = runtime.forward_backward(samples, loss, model="critic")
    step = runtime.optim_step("critic", runtime.learning_rate("critic", runtime.steps_done - 1))
    if not math.isfinite(step["grad_norm"]):
        return {}
    metrics = {name: step[name] for name in ("loss", "grad_norm", "learning_rate")} | loss.metrics(
        values, samples
    )
    return {f"critic/{name}": value for name, value in metrics.items()}


def _scores(batch: RolloutBatch, indices: np.ndarray) -> list[float]:
    """A failure score follows from its group, but PPO compares across groups, so here it is the batch's worst."""
    scored = [(batch.completions[i].reward or 0.0, batch.completions[i].failed) for i in indices]
    lowest = min((reward for reward, failed in scored if not failed), default=0.0)
    return [min(reward, lowest) if failed else reward for reward, failed in scored]
