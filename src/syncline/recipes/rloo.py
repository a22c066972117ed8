"""RLOO: a completion is one action, its baseline is the rest of its group, and the KL comes off its reward."""

import numpy as np

from syncline.algorithms.advantages import leave_one_out_advantages
from syncline.algorithms.policy_loss import PolicyLoss
from syncline.packed import PackedBatch
from syncline.recipes.clipped import finish_step, kl_penalties, minibatches, with_gradient
from syncline.run.run import Run
from syncline.runtime.runtime import Runtime


def rloo(runtime: Runtime, run: Run) -> None:
    config = run.config.algorithm
    loss = PolicyLoss.of(run.config, runtime.inputs.correction, ratio="product", loss_type="grpo")
    for batch in run.batches():
        counted, totals = batch.pack(np.flatnonzero(batch.counts), PackedBatch), np.zeros(len(batch.counts))
        penalties, reference = kl_penalties(runtime, batch, counted)
        totals[counted.sample_indices] = counted.sample_sums(penalties)
        rewards = [
            [
                None if reward is None else reward - total
                for reward, total in zip(group, own.tolist(), strict=True)
            ]
            for group, own in zip(batch.rewards, np.split(totals, batch.group_ends), strict=False)
        ]
        batch.advantages = np.concatenate(leave_one_out_advantages(rewards, config.normalize_advantages))
        samples = with_gradient(batch, config)
        samples.ref_logprobs = reference  # with one, all that count have a gradient
        for span, minibatch in minibatches(runtime, batch, samples, loss):
            logprobs = runtime.forward_backward(minibatch, loss)
            batch.log_minibatch(finish_step(runtime, batch, minibatch, loss, logprobs), span)
