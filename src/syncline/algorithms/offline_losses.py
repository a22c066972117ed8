"""The losses of SFT, DPO and reward models. Each returns a sum; the trainer divides once."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from syncline.samples import TokenSequence


def likelihood_loss(logprobs: Tensor, examples: Sequence[TokenSequence]) -> Tensor:
    return -logprobs.sum()


@dataclass(frozen=True)
class PairExample(TokenSequence):
    """One side of a pair. A chosen one comes just before its rejected one."""

    baseline: float  # what its summed outputs are measured from: the reference's, or a margin
    opens_side: bool = True  # False for a side's further sequences, which add to its first


@dataclass(frozen=True)
class PairLoss:
    """Bradley and Terry's loss. A side's reward is `scale` times (its summed outputs - its baseline)."""

    scale: float

    def __call__(self, outputs: Tensor, examples: Sequence[PairExample]) -> Tensor:
        chosen, rejected = self.rewards(outputs, examples).unbind(1)
        return -F.logsigmoid(chosen - rejected).sum()

    def rewards(self, outputs: Tensor, examples: Sequence[PairExample]) -> Tensor:
        """outputs [tokens] -> [pairs, 2]."""
        sums = pair_sums(outputs, examples)
        baselines = [sum(example.baseline for example in side) for side in _sides(examples)]
        return self.scale * (sums - sums.new_tensor(baselines).view(-1, 2))


def pair_sums(outputs: Tensor, examples: Sequence[PairExample]) -> Tensor:
    """outputs [tokens] -> [pairs, 2]. In float64, since a reward is a small difference of two long sums."""
    parts = outputs.double().split([sum(len(each.scored_ids) for each in side) for side in _sides(examples)])
    return torch.stack([part.sum() for part in parts]).view(-1, 2)


def _sides(examples: Sequence[PairExample]) -> list[Sequence[PairExample]]:
    starts = [index for index, example in enumerate(examples) if example.opens_side]
    return [examples[start:stop] for start, stop in pairwise([*starts, len(examples)])]
