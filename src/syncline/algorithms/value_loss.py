"""The loss of PPO's critic. It returns a sum; the trainer divides once."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from syncline.packed import PackedBatch


@dataclass
class ValueBatch(PackedBatch):
    returns: np.ndarray
    old_values: np.ndarray  # from when the batch began, with the offset
    offset: float = 0.0  # a value is the critic's output plus this


def explained_variance(values: np.ndarray, returns: np.ndarray) -> float | None:
    """1 less the errors' variance over the returns'. None if the returns differ by no more than rounding."""
    if not len(returns) or returns.std() <= 1e-9 * np.abs(returns).max():
        return None
    return float(1 - (returns - values).var() / returns.var())


@dataclass(frozen=True)
class ValueLoss:
    clip: float
    needs_entropy = False

    def __call__(self, outputs: Tensor, batch: ValueBatch, entropies: Tensor | None = None) -> Tensor:
        return 0.5 * torch.maximum(*self._squared_errors(outputs, batch)).sum()

    def metrics(self, outputs: np.ndarray, batch: ValueBatch) -> dict[str, float]:
        if not batch:
            return {}
        errors, clipped_errors = self._squared_errors(torch.from_numpy(outputs), batch)
        return {
            "clip_ratio": (clipped_errors > errors).double().mean().item(),
            "mean_value": float(outputs.mean()),
            "mean_return": float(batch.returns.mean()),
        }

    def _squared_errors(self, outputs: Tensor, batch: ValueBatch) -> tuple[Tensor, Tensor]:
        """Of the values, and of the values held within `clip` of the old ones. All are [tokens]."""
        # The offset comes off in float64. Added to the outputs, a large one would round them away.
        returns, old = (outputs.new_tensor(each - batch.offset) for each in (batch.returns, batch.old_values))
        clipped = outputs.clamp(old - self.clip, old + self.clip)
        return (outputs - returns).square(), (clipped - returns).square()
