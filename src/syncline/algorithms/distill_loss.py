"""Distillation's loss: the mean divergence from the teacher, alone or beside the policy-gradient loss."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from syncline.algorithms.policy_loss import PolicyLoss


@dataclass(frozen=True)
class DistillLoss:
    """It returns a sum. The head works out each target's divergence, and gives it after the entropies."""

    share: float  # of the teacher: see models/layers/divergence.py
    beside: PolicyLoss | None = None
    coef: float = 1.0
    needs_entropy = True

    def __call__(self, logprobs: Tensor, batch: Any, *figures: Any) -> Tensor:
        entropies, divergences = figures
        if self.beside is None:
            return divergences.sum()
        rewarded = self.beside(logprobs, batch, entropies if self.beside.needs_entropy else None)
        return rewarded + self.coef * self.beside.token_mean(divergences, batch)

    def divisor(self, batch: Any) -> float:
        """On given completions, as are the `metrics`."""
        return max(1, len(batch.targets))

    def metrics(self, logprobs: np.ndarray, batch: Any) -> dict[str, float]:
        return {"scored_tokens": len(logprobs)}
