"""The loss of PPO's critic. It returns a sum; the trainer divides once."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from syncline.packed import PackedBatch


@dataclass
class ValueBatch(PackedBatch):
    returns: np.ndarray
    old_values: np.ndarray  # from when the batch began


@dataclass(frozen=True)
class ValueLoss:
    clip: float
    needs_entropy = False

    def __call__(self, values: Tensor, batch: ValueBatch, entropies: Tensor | None = None) -> Tensor:
        return 0.5 * torch.maximum(*self._squared_errors(values, batch)).sum()

    def metrics(self, values: np.ndarray, batch: ValueBatch) -> dict[str, float]:
        if not batch:
            return {}
        errors, clipped_errors = self._squared_errors(torch.from_numpy(values), batch)
        metrics = {
            "clip_ratio": (clipped_errors > errors).double().mean().item(),
            "mean_value": float(values.mean()),
            "mean_return": float(batch.returns.mean()),
        }
        if variance := batch.returns.var():
            metrics["explained_variance"] = float(1 - (batch.returns - values).var() / variance)
        return metrics

    def _squared_errors(self, values: Tensor, batch: ValueBatch) -> tuple[Tensor, Tensor]:
        """Of the values, and of the values held within `clip` of the old ones. All are [tokens]."""
        returns, old = values.new_tensor(batch.returns), values.new_tensor(batch.old_values)
        return (values - returns).square(), (
            values.clamp(old - self.clip, old + self.clip) - returns
        ).square()
