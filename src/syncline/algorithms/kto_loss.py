"""KTO's losses, under TRL's names: each answer is desirable or not, and needs no other to be compared with."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np
import torch
from torch import Tensor

from syncline.algorithms.offline_losses import Forward, sample_sums
from syncline.config.algorithm.preference import KtoKeys
from syncline.packed import PackedBatch
from syncline.samples import TokenSequence


@dataclass
class LabelledBatch(PackedBatch):
    """Each bundle is a sample."""

    ref_logprobs: np.ndarray
    labels: list[bool]  # whether the sequence's sample is desirable


@dataclass(frozen=True)
class KtoLoss:
    config: KtoKeys
    kl: float = 0.0  # the log-ratio at which an answer is neither a gain nor a loss. 0 in `apo_zero_unpaired`
    needs_entropy = False

    def __call__(self, logprobs: Tensor, batch: LabelledBatch, entropies: Tensor | None = None) -> Tensor:
        config, log_ratios = self.config, sample_sums(logprobs, batch)
        log_ratios = log_ratios - log_ratios.new_tensor(batch.sample_sums(batch.ref_logprobs))
        gains = config.beta * (log_ratios - self.kl)
        is_desirable = torch.as_tensor(_labels(batch), device=gains.device)
        desirable, undesirable = (-gains).sigmoid(), gains.sigmoid()
        return torch.where(
            is_desirable, config.desirable_weight * desirable, config.undesirable_weight * undesirable
        ).sum()

    def divisor(self, batch: LabelledBatch) -> int:
        return len(batch.sample_indices)

    def metrics(self, logprobs: np.ndarray, batch: LabelledBatch) -> dict[str, float]:
        """Those of a label that the batch lacks are left out."""
        metrics, labels = {"kl": self.kl} if self.config.loss_type == "kto" else {}, _labels(batch)
        rewards = self.config.beta * batch.sample_sums(logprobs - batch.ref_logprobs)
        for side, chosen in {"chosen": labels, "rejected": ~labels}.items():
            if chosen.any():
                metrics[f"rewards/{side}"] = float(rewards[chosen].mean())
                metrics[f"logps/{side}"] = float(batch.sample_sums(logprobs)[chosen].mean())
        if labels.any() and not labels.all():
            metrics["rewards/margins"] = metrics["rewards/chosen"] - metrics["rewards/rejected"]
        return metrics


def estimate_kl(sequences: Sequence[TokenSequence], max_length: int, forward: Forward) -> float:
    """The mean log-ratio of each answer after the next one's prompt, cut to `max_length`. Never below 0."""
    mismatched = []
    for index, asked in enumerate(sequences):
        answer, room = sequences[index - 1], max_length - len(asked.prompt_ids)
        if answer.pictures:  # one in a later turn belongs to the other row, so the answer ends before it
            room = min(room, [*answer.completion_ids, token := answer.pictures[0].token_id].index(token))
        scored = answer.scored and [at for at in answer.scored if at < room]
        mismatched.append((asked.prompt_ids, answer.completion_ids[:room], scored, asked.pictures))
    batch = PackedBatch.of(mismatched)
    return max(0.0, float((forward(batch, "policy") - forward(batch, "reference")).sum()) / len(batch))


def _labels(batch: LabelledBatch) -> np.ndarray:
    """[samples]"""
    return np.array([*compress(batch.labels, batch.opens_sample)])
