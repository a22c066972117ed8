"""Online DPO: each group's best completion is preferred to its worst."""

from syncline.algorithms.dpo_loss import PairBatch, PairLoss
from syncline.driver.batch import RolloutBatch
from syncline.packed import PackedBatch
from syncline.run.run import Run
from syncline.runtime.runtime import Runtime


def online_dpo(runtime: Runtime, run: Run) -> None:
    loss = PairLoss(run.config.algorithm)
    for batch in run.batches():
        sides = _pairs(batch)
        batch.advantages[sides[::2]], batch.advantages[sides[1::2]] = 1, -1
        packed = batch.pack(sides, PackedBatch)
        packed.bundles = (packed.opens_sample.cumsum() - 1) // 2
        pairs = PairBatch.against(runtime.forward(packed, model="reference"), packed)
        for span in batch.passes(batch.cut(by_group=True)):
            minibatch = loss.prepare(pairs.within(span), runtime.forward)
            logprobs = runtime.forward_backward(minibatch, loss)
            batch.note_logprobs(minibatch.sample_indices, logprobs)
            metrics = runtime.optim_step(divisor=loss.divisor(minibatch))
            metrics["pairs"] = len(minibatch.sample_indices) // 2
            if minibatch:
                metrics |= loss.metrics(logprobs, minibatch)
                metrics["kl"] = float((logprobs - minibatch.ref_logprobs).mean())
            batch.log_minibatch(metrics, span)


def _pairs(batch: RolloutBatch) -> list[int]:
    """Each chosen completion, and then its rejected one. Equal rewards make no pair."""
    sides = []
    for rewards, end in zip(batch.rewards, batch.group_ends, strict=True):
        scored = {
            i: r for i, r in enumerate(rewards, end - len(rewards)) if batch.counts[i] and r is not None
        }
        if len(set(scored.values())) > 1:
            sides += [max(scored, key=scored.__getitem__), min(scored, key=scored.__getitem__)]
    return sides
