"""The losses of SFT, DPO and reward models. Each returns a sum; the trainer divides once. Metrics have TRL's names."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from syncline.packed import PackedBatch

_TIE = 1e-4  # at DPO's first step every margin is 0 but for rounding, which would pass for accuracy


class LikelihoodLoss:
    needs_entropy = False

    def __call__(self, logprobs: Tensor, batch: PackedBatch, entropies: Tensor | None = None) -> Tensor:
        return -logprobs.sum()

    def divisor(self, batch: PackedBatch) -> int:
        return len(batch.targets)

    def metrics(self, logprobs: np.ndarray, batch: PackedBatch) -> dict[str, float]:
        return {"scored_tokens": len(logprobs)}


@dataclass
class PairBatch(PackedBatch):
    """Each bundle is a pair: the chosen side, then the rejected one."""

    baselines: list[float]  # what a sequence's summed outputs are measured from: the reference's, or a margin
    opens_side: list[bool]  # False for a side's further sequences, which add to its first


@dataclass(frozen=True)
class PairLoss:
    """Bradley and Terry's loss. A side's reward is `scale` times (its summed outputs - its baseline)."""

    scale: float
    needs_entropy = False

    def __call__(self, outputs: Tensor, batch: PairBatch, entropies: Tensor | None = None) -> Tensor:
        chosen, rejected = self._sides(outputs, batch)[0].unbind(1)
        return -F.logsigmoid(chosen - rejected).sum()

    def divisor(self, batch: PairBatch) -> int:
        return max(1, sum(batch.opens_side) // 2)

    def metrics(self, outputs: np.ndarray, batch: PairBatch) -> dict[str, float]:
        metrics: dict[str, float] = {}
        for name, pairs in zip(
            ("rewards", "logps"), self._sides(torch.from_numpy(outputs), batch), strict=True
        ):
            chosen, rejected = pairs.unbind(1)
            margins = chosen - rejected
            figures = {
                "chosen": chosen,
                "rejected": rejected,
                "accuracies": margins > _TIE,
                "margins": margins,
            }
            metrics |= {f"{name}/{key}": values.double().mean().item() for key, values in figures.items()}
        return metrics

    def _sides(self, outputs: Tensor, batch: PairBatch) -> tuple[Tensor, Tensor]:
        """The rewards and the summed outputs, both [pairs, 2]. In float64, since a reward is a small difference
        of two long sums."""
        firsts = np.flatnonzero(batch.opens_side)
        parts = outputs.double().split(np.add.reduceat(batch.target_counts, firsts).tolist())
        sums = torch.stack([part.sum() for part in parts]).view(-1, 2)
        baselines = [sum(batch.baselines[start:stop]) for start, stop in pairwise([*firsts, len(batch)])]
        return self.scale * (sums - sums.new_tensor(baselines).view(-1, 2)), sums


class RankingLoss(PairLoss):
    """A reward model's, which gives one output for each side."""

    def metrics(self, outputs: np.ndarray, batch: PairBatch) -> dict[str, float]:
        chosen, rejected = outputs.reshape(-1, 2).T
        return {
            "accuracy": float((chosen > rejected).mean()),
            "margin": float((chosen - rejected).mean()),
            "min_reward": float(outputs.min()),
            "mean_reward": float(outputs.mean()),
            "max_reward": float(outputs.max()),
        }
