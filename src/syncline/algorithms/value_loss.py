"""The loss of PPO's critic. It returns a sum; the trainer divides once."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from syncline.algorithms.policy_loss import per_token
from syncline.samples import TokenSequence


@dataclass(frozen=True)
class ValueExample(TokenSequence):
    """Its lists have an entry for each scored token."""

    returns: list[float]
    old_values: list[float]  # from when the batch began


@dataclass(frozen=True)
class ValueLoss:
    clip: float

    def __call__(self, values: Tensor, examples: Sequence[ValueExample]) -> Tensor:
        return 0.5 * torch.maximum(*self.squared_errors(values, examples)).sum()

    def squared_errors(self, values: Tensor, examples: Sequence[ValueExample]) -> tuple[Tensor, Tensor]:
        """Of the values, and of the values held within `clip` of the old ones. All are [tokens]."""
        returns = per_token(values, examples, [example.returns for example in examples])
        old = per_token(values, examples, [example.old_values for example in examples])
        return (values - returns).square(), (
            values.clamp(old - self.clip, old + self.clip) - returns
        ).square()
