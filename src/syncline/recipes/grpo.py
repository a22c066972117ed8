"""GRPO and its variants: advantages within a group, and the KL as a part of the loss."""

import logging

import numpy as np

from syncline.algorithms.advantages import decoupled_advantages, group_advantages
from syncline.algorithms.policy_loss import PolicyBatch, PolicyLoss
from syncline.driver.batch import RolloutBatch
from syncline.recipes.clipped import finish_step, minibatches, with_gradient
from syncline.run.run import Run
from syncline.runtime.runtime import Runtime

logger = logging.getLogger(__name__)


def grpo(runtime: Runtime, run: Run) -> None:
    loss = grpo_loss(runtime)
    for batch in run.batches():  # sampled and scored. Between batches, the run syncs, logs and saves
        samples = grpo_samples(runtime, batch)
        for span, minibatch in minibatches(runtime, batch, samples, loss):
            logprobs = runtime.forward_backward(minibatch, loss)
            batch.log_minibatch(finish_step(runtime, batch, minibatch, loss, logprobs), span)


def grpo_loss(runtime: Runtime) -> PolicyLoss:
    config = runtime.config.algorithm
    if config.loss_type == "luspo" and config.importance_sampling_level == "token":
        logger.warning("For the luspo of its paper, also set algorithm.importance_sampling_level=sequence.")
    options = {"beta": config.beta, "ratio": config.importance_sampling_level, "loss_type": config.loss_type}
    return PolicyLoss.of(runtime.config, runtime.inputs.correction, **options)


def grpo_samples(runtime: Runtime, batch: RolloutBatch, *, keep_all: bool = False) -> PolicyBatch:
    """Sets the batch's advantages. `keep_all` is for a loss with a term that needs none."""
    config = runtime.config.algorithm
    if config.normalizes_each_reward:
        batch.advantages = decoupled_advantages(batch.groups)
    else:
        batch.advantages = np.concatenate(group_advantages(batch.rewards, config.scale_rewards))
    samples = with_gradient(batch, config, keep_all=keep_all)
    if config.beta:
        samples.ref_logprobs = runtime.forward(samples, model="reference")
    return samples
