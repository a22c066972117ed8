"""What GRPO, RLOO and PPO share: the samples and the minibatches of the clipped loss."""

from collections.abc import Iterator

import numpy as np

from syncline.algorithms.policy_loss import PolicyBatch, PolicyLoss
from syncline.config.algorithm import AlgorithmConfig
from syncline.driver.batch import RolloutBatch
from syncline.packed import PackedBatch
from syncline.runtime.runtime import Runtime


def with_gradient(batch: RolloutBatch, config: AlgorithmConfig) -> PolicyBatch:
    """With `batch.advantages`. Those whose gradient is known to be zero are left out, and never computed."""
    always = bool(config.beta or config.entropy_coef or config.router_aux_loss_coef)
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
        if runtime.inputs.correction:
            minibatch.sampler_logprobs = batch.sampler_logprobs(minibatch.sample_indices)
        minibatch.step_tokens, minibatch.step_samples = (
            int(batch.lengths[span] @ batch.counts[span]),
            len(span),
        )
        yield span, minibatch


def kl_penalties(
    runtime: Runtime, batch: RolloutBatch, samples: PackedBatch
) -> tuple[np.ndarray, np.ndarray | None]:
    """For algorithms that take the KL out of the reward: how much for each token, and the reference's log-probs."""
    if not (beta := runtime.config.algorithm.beta):
        return np.zeros(len(samples.targets)), None
    reference, old = runtime.forward(samples, model="reference"), runtime.forward(samples)
    batch.note_logprobs(samples.sample_indices, old)
    return beta * (old - reference), reference
