"""SFT, DPO and reward models, which learn from rows as they are and start no sampler."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from syncline.algorithms.offline_losses import LikelihoodLoss, PairBatch, PairLoss, RankingLoss
from syncline.data.tokenised import Tokenised
from syncline.packed import PackedBatch
from syncline.run.run import Run
from syncline.runtime.runtime import Runtime
from syncline.samples import OfflineExample
from syncline.stopping import raise_if_overdue


def offline(runtime: Runtime, run: Run) -> None:
    for batch in run.batches():
        samples, loss = prepare(runtime, batch.examples)
        outputs = runtime.forward_backward(samples, loss)
        batch.log_step(runtime.optim_step(divisor=loss.divisor(samples)) | loss.metrics(outputs, samples))


def prepare(runtime: Runtime, examples: Sequence[OfflineExample]) -> tuple[PackedBatch, Any]:
    """The algorithm's loss, and the examples packed with what it reads."""
    config = runtime.config.algorithm
    sequences = [sequence for example in examples for sequence in example.sequences]
    if config.name == "sft":
        return PackedBatch.of(sequences), LikelihoodLoss()
    places = [(n, example, i) for n, example in enumerate(examples) for i in range(len(example.sequences))]
    pairs = PairBatch.of(
        sequences,
        bundles=[number for number, _, _ in places],
        baselines=[0.0 if index else example.margin for _, example, index in places],
        opens_side=[index in (0, example.chosen_count) for _, example, index in places],
    )
    if config.name == "reward_model":
        return pairs, RankingLoss(1.0)
    pairs.baselines = pairs.sums(runtime.forward(pairs, model="reference")).tolist()
    return pairs, PairLoss(config.beta)


def held_out_metrics(runtime: Runtime, data: Tokenised[OfflineExample]) -> dict[str, float]:
    """Worked out over all the rows at once, so that they don't depend on the batch size."""
    examples = [example for row in range(len(data)) if (example := data[row]) is not None]
    size, parts, outputs = runtime.config.batch_size, [], []
    for start in range(0, len(examples), size):
        raise_if_overdue()
        samples, loss = prepare(runtime, examples[start : start + size])
        parts.append(samples)
        outputs.append(runtime.forward(samples))
    samples, values = type(samples).concatenate(parts), np.concatenate(outputs)
    return {
        "loss": loss(torch.from_numpy(values), samples).item() / loss.divisor(samples),
        **loss.metrics(values, samples),
        "skipped_rows": len(data) - len(examples),
        "split_rows": sum(example.is_split for example in examples),
    }
