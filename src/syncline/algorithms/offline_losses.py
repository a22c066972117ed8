"""The losses of SFT and reward models. Each returns a sum; the trainer divides once. Metrics have TRL's names."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from syncline.packed import PackedBatch

Forward = Callable[[PackedBatch, str], np.ndarray]  # the outputs of the model of that name, with no gradient


def sample_sums(values: Tensor, batch: PackedBatch) -> Tensor:
    """[targets] -> [samples]. In float64, since a reward is a small difference of two long sums."""
    return torch.stack([part.sum() for part in values.double().split(batch.sample_counts.tolist())])


class LikelihoodLoss:
    needs_entropy = False

    def __call__(self, logprobs: Tensor, batch: PackedBatch, entropies: Tensor | None = None) -> Tensor:
        return -logprobs.sum()

    def divisor(self, batch: PackedBatch) -> int:
        return len(batch.targets)

    def metrics(self, logprobs: np.ndarray, batch: PackedBatch) -> dict[str, float]:
        return {"scored_tokens": len(logprobs)}


@dataclass
class RankingBatch(PackedBatch):
    """Each bundle is a pair: the chosen sequence, then the rejected one, each with one target."""

    margins: list[float]  # the pair's


@dataclass(frozen=True)
class RankingLoss:
    """Bradley and Terry's loss, of a reward model's scores."""

    centring: float = 0.0  # the weight of the square of a pair's sum
    needs_entropy = False

    def __call__(self, scores: Tensor, batch: RankingBatch, entropies: Tensor | None = None) -> Tensor:
        chosen, rejected = scores.double().view(-1, 2).unbind(1)
        ranking = -F.logsigmoid(chosen - chosen.new_tensor(batch.margins[::2]) - rejected)
        return (ranking + self.centring * (chosen + rejected).square()).sum()

    def divisor(self, batch: RankingBatch) -> int:
        return len(batch) // 2

    def metrics(self, scores: np.ndarray, batch: RankingBatch) -> dict[str, float]:
        chosen, rejected = scores.reshape(-1, 2).T
        return {
            "accuracy": float((chosen > rejected).mean()),
            "margin": float((chosen - rejected).mean()),
            "min_reward": float(scores.min()),
            "mean_reward": float(scores.mean()),
            "max_reward": float(scores.max()),
        }
