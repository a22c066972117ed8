"""What GRPO, RLOO and PPO share: the samples, the minibatches and the steps of a policy-gradient loss."""

import math
from collections.abc import Iterator

import numpy as np

from syncline.algorithms.entropy import AdaptiveEntropy, TopEntropy, top_entropy_mask
from syncline.algorithms.policy_loss import PolicyBatch, PolicyLoss
from syncline.config.algorithm import AlgorithmConfig
from syncline.driver.batch import RolloutBatch
from syncline.packed import PackedBatch
from syncline.runtime.runtime import Runtime

_ADAPTIVE_ENTROPY = "adaptive_entropy"  # in the runtime's state, and so in checkpoints


def with_gradient(batch: RolloutBatch, config: AlgorithmConfig, *, keep_all: bool = False) -> PolicyBatch:
    """With `batch.advantages`. Those whose gradient is known to be zero are left out, and never computed."""
    always = keep_all or config.has_entropy_bonus or bool(config.beta or config.router_aux_loss_coef)
    kept = np.flatnonzero(batch.counts & (always | (batch.advantages != 0)))
    return batch.pack(kept, PolicyBatch, advantages=batch.advantages[kept].repeat(batch.lengths[kept]))


def minibatches(
    runtime: Runtime, batch: RolloutBatch, samples: PolicyBatch, loss: PolicyLoss
) -> Iterator[tuple[range, PolicyBatch]]:
    """For each step, its span of the batch's completions, and those of `samples` that lie in it."""
    spans = batch.cut()
    if loss.pools:
        samples.bundles = samples.indices
    if not samples.opens_sample.all():
        samples.episode_lengths = samples.sample_counts.repeat(samples.sample_counts)
    # The first minibatch gets its old log-probs from its own step.
    later = samples.within(range(spans[0].stop, spans[-1].stop))
    if batch.old_logprobs(later.sample_indices) is None:
        batch.note_logprobs(later.sample_indices, runtime.forward(later))
    for span in batch.passes(spans):
        minibatch = samples.within(span)
        minibatch.old_logprobs = batch.old_logprobs(minibatch.sample_indices)
        if loss.needs_sampler_logprobs:
            minibatch.sampler_logprobs = batch.sampler_logprobs(minibatch.sample_indices)
        minibatch.step_tokens, minibatch.step_samples = (
            int(batch.lengths[span] @ batch.counts[span]),
            len(span),
        )
        if minibatch and loss.keys.top_entropy_quantile < 1:
            _mask_by_entropy(runtime, batch, span, minibatch)
        if loss.keys.use_adaptive_entropy:
            control = _adaptive_entropy(runtime)
            minibatch.adaptive_entropy_coef = control.coef * control.is_low
        yield span, minibatch


def finish_step(
    runtime: Runtime, batch: RolloutBatch, minibatch: PolicyBatch, loss: PolicyLoss, logprobs: np.ndarray
) -> dict[str, float]:
    """The optimizer step after the `forward_backward` that gave these log-probs. Returns its metrics."""
    # The first step's are the old log-probs of later passes, and are checked against the sampler's.
    batch.note_logprobs(minibatch.sample_indices, logprobs)
    metrics = runtime.optim_step(divisor=loss.divisor(minibatch)) | loss.metrics(logprobs, minibatch)
    if loss.keys.use_adaptive_entropy:
        if minibatch and math.isfinite(metrics["grad_norm"]):
            entropy = metrics["top_entropy" if minibatch.top_entropy else "policy_entropy"]
            runtime.state[_ADAPTIVE_ENTROPY] = tuple(_adaptive_entropy(runtime).after(entropy, loss.keys))
        metrics["entropy_coef"] = _adaptive_entropy(runtime).coef
    return metrics


def _adaptive_entropy(runtime: Runtime) -> AdaptiveEntropy:
    return AdaptiveEntropy(*runtime.state.get(_ADAPTIVE_ENTROPY, [runtime.config.algorithm.entropy_coef]))


def _mask_by_entropy(runtime: Runtime, batch: RolloutBatch, span: range, minibatch: PolicyBatch) -> None:
    """A pass of its own, as the quantile is of the whole step, with the samples that have no gradient."""
    counted = batch.pack(span.start + np.flatnonzero(batch.counts[span]), PackedBatch)
    entropies = runtime.entropies(counted)
    mask = top_entropy_mask(counted, entropies, runtime.config.algorithm.top_entropy_quantile)
    minibatch.top_entropy = TopEntropy(int(mask.sum()), float(entropies[mask].mean()))
    minibatch.entropy_mask = mask[np.isin(counted.indices, minibatch.indices).repeat(counted.target_counts)]


def kl_penalties(
    runtime: Runtime, batch: RolloutBatch, samples: PackedBatch
) -> tuple[np.ndarray, np.ndarray | None]:
    """For algorithms that take the KL out of the reward: how much for each token, and the reference's log-probs."""
    if not (beta := runtime.config.algorithm.beta):
        return np.zeros(len(samples.targets)), None
    reference, old = runtime.forward(samples, model="reference"), runtime.forward(samples)
    batch.note_logprobs(samples.sample_indices, old)
    return beta * (old - reference), reference
