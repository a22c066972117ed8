"""PPO: an advantage for each token from a critic, which steps whenever the policy does, and at first alone."""

import logging
import math

import numpy as np

from syncline.algorithms.advantages import generalized_advantages, whiten
from syncline.algorithms.policy_loss import PolicyBatch, PolicyLoss
from syncline.algorithms.value_loss import ValueBatch, ValueLoss, explained_variance
from syncline.driver.batch import RolloutBatch
from syncline.packed import PackedBatch
from syncline.recipes.clipped import finish_step, kl_penalties, minibatches
from syncline.run.run import Run
from syncline.runtime.runtime import Runtime

logger = logging.getLogger(__name__)


def ppo(runtime: Runtime, run: Run) -> None:
    loss = PolicyLoss.of(run.config, runtime.inputs.correction)
    config, critic = run.config.algorithm, runtime.models["critic"]
    if config.warmup_left(critic.steps) >= run.driver.budget.left > 0:
        logger.warning(
            "algorithm.critic_warmup=%d, in whole batches, takes every step that is left, so the policy won't "
            "train. Lower it, or raise max_steps or epochs.",
            config.critic_warmup,
        )
    for batch in run.batches():
        samples, returns = _estimate(runtime, batch)
        if config.warmup_left(critic.steps):
            _warm_up(runtime, batch, returns)
            continue
        for span, minibatch in minibatches(runtime, batch, samples, loss):
            logprobs = runtime.forward_backward(minibatch, loss)
            metrics = finish_step(runtime, batch, minibatch, loss, logprobs)
            if math.isfinite(metrics["grad_norm"]):
                metrics |= _step_critic(runtime, returns.within(span), runtime.steps_done - 1)
            batch.log_minibatch(metrics, span)


def _warm_up(runtime: Runtime, batch: RolloutBatch, returns: ValueBatch) -> None:
    """The batch's steps, made by the critic alone."""
    batch.trains_policy = False
    for span in batch.passes(batch.cut()):
        if metrics := _step_critic(runtime, returns.within(span), runtime.steps_done):
            batch.log_minibatch(runtime.models["policy"].skip_step() | metrics, span)


def _estimate(runtime: Runtime, batch: RolloutBatch) -> tuple[PolicyBatch, ValueBatch]:
    """What the policy learns from, and what the critic does."""
    config = runtime.config.algorithm
    # With no score, there is no return.
    batch.counts &= [each.reward is not None for each in batch.completions]
    kept = batch.pack(np.flatnonzero(batch.counts), PackedBatch)
    outputs, lengths = runtime.forward(kept, model="critic"), kept.sample_counts
    penalties, reference = kl_penalties(runtime, batch, kept)
    rewards = -penalties
    rewards[lengths.cumsum() - 1] += _scores(batch, kept.sample_indices)
    # The Monte Carlo returns. The critic's targets are partly its own values, which would flatter it.
    earned = generalized_advantages(rewards, np.zeros_like(outputs), lengths, config.gamma, 1.0)
    if (explained := explained_variance(outputs, earned)) is not None:
        batch.metrics["critic/explained_variance"] = explained
    # An error that all tokens share would take over the critic's gradient, and Adam's steps with it.
    offset = float((earned - outputs).mean()) if config.center_values and kept else 0.0
    values = outputs + offset
    estimates = generalized_advantages(rewards, values, lengths, config.gamma, config.lam)
    samples = PolicyBatch(**vars(kept), advantages=whiten(estimates), ref_logprobs=reference)
    batch.advantages[kept.sample_indices] = kept.sample_sums(samples.advantages) / lengths
    return samples, ValueBatch(**vars(kept), returns=values + estimates, old_values=values, offset=offset)


def _step_critic(runtime: Runtime, samples: ValueBatch, steps_done: int) -> dict[str, float]:
    """Returns no metrics if its gradient was not finite."""
    config = runtime.config.algorithm
    loss = ValueLoss(config.cliprange_value)
    outputs = runtime.forward_backward(samples, loss, model="critic")
    # On the loss, the weight would cancel in Adam's update.
    step = runtime.optim_step("critic", config.vf_coef * runtime.learning_rate("critic", steps_done))
    if not math.isfinite(step["grad_norm"]):
        return {}
    metrics = {name: step[name] for name in ("loss", "grad_norm", "learning_rate")}
    metrics |= loss.metrics(outputs, samples)
    return {f"critic/{name}": value for name, value in metrics.items()}


def _scores(batch: RolloutBatch, indices: np.ndarray) -> list[float]:
    """A failure score follows from its group, but PPO compares across groups, so here it is the batch's worst."""
    scored = [(batch.completions[i].reward or 0.0, batch.completions[i].failed) for i in indices]
    lowest = min((reward for reward, failed in scored if not failed), default=0.0)
    return [min(reward, lowest) if failed else reward for reward, failed in scored]
