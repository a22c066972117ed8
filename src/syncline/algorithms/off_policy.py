"""Importance weights for samples whose policy was not quite the trainer's: older, or in another precision."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Correction:
    per_sequence: bool  # one weight for a completion: the product of its tokens'
    masks: bool  # a weight above the cap becomes 0, and not the cap
    cap: float

    @classmethod
    def named(cls, mode: str, cap: float) -> "Correction":
        return cls(mode.startswith("sequence"), mode.endswith("mask"), cap)

    def weights(self, log_ratio: Tensor, lengths: Sequence[int]) -> Tensor:
        """`log_ratio` is the trainer's log-probs less the sampler's. It and the result are [tokens]."""
        if self.per_sequence and lengths:
            log_ratio = torch.cat([part.sum().expand(len(part)) for part in log_ratio.split(list(lengths))])
        ratio = log_ratio.exp()
        return ratio.masked_fill(ratio > self.cap, 0.0 if self.masks else self.cap)


def effective_sample_share(weights: Tensor) -> float:
    """The effective sample size over the real one: 1 if all weights are equal, and near 0 if one dominates."""
    if not len(weights):
        return 1.0
    squares = weights.square().sum().item()
    return weights.sum().item() ** 2 / (len(weights) * squares) if squares else 0.0
