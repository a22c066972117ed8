"""GRPO and GSPO: advantages within a group, and the KL as a part of the loss."""

import numpy as np

from syncline.algorithms.advantages import group_advantages
from syncline.algorithms.policy_loss import PolicyLoss
from syncline.recipes.clipped import minibatches, with_gradient
from syncline.run.run import Run
from syncline.runtime.runtime import Runtime


def grpo(runtime: Runtime, run: Run) -> None:
    config = run.config.algorithm
    options = {"beta": config.beta, "ratio": config.importance_sampling_level, "loss_type": config.loss_type}
    loss = PolicyLoss.of(run.config, runtime.inputs.correction, **options)
    for batch in run.batches():  # sampled and scored. Between batches, the run syncs, logs and saves
        batch.advantages = np.concatenate(group_advantages(batch.rewards, config.scale_rewards))
        samples = with_gradient(batch, config)
        if config.beta:
            samples.ref_logprobs = runtime.forward(samples, model="reference")
        for span, minibatch in minibatches(runtime, batch, samples, loss):
            logprobs = runtime.forward_backward(minibatch, loss)
            # The first step's are the old log-probs of later passes, and are checked against the sampler's.
            batch.note_logprobs(minibatch.sample_indices, logprobs)
            metrics = runtime.optim_step(divisor=loss.divisor(minibatch))
            batch.log_minibatch(metrics | loss.metrics(logprobs, minibatch), span)
