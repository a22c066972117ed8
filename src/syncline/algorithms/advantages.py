"""Advantages from the rewards of a batch of groups. A reward of None is no score, and has no advantage."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from syncline.samples import Group

_STD_FLOOR = 1e-4
_VARIANCE_FLOOR = 1e-8


def scored(rewards: Iterable[float | None]) -> list[float]:
    return [reward for reward in rewards if reward is not None]


def mean(values: Sequence[float]) -> float:
    """With its rounding error put back, so that equal rewards give exactly 0 and the trainer can skip them."""
    rough = sum(values) / len(values)
    return rough + math.fsum([value - rough for value in values]) / len(values)


def spread(rewards: Iterable[float | None]) -> float:
    """The sample standard deviation, or 0 for fewer than two scores."""
    count = len(values := scored(rewards))
    return math.dist(values, [mean(values)] * count) / math.sqrt(count - 1) if count > 1 else 0.0


def group_advantages(groups: Sequence[Sequence[float | None]], scale: str) -> list[list[float]]:
    """Each reward less its group's mean, over the spread of its "group", of the "batch", or "none"."""
    batch_spread = spread(reward for group in groups for reward in group) if scale == "batch" else 0.0
    advantages = []
    for group in groups:
        baseline = mean(scored(group) or [0.0])
        divisor = (
            1.0 if scale == "none" else (spread(group) if scale == "group" else batch_spread) + _STD_FLOOR
        )
        advantages.append([0.0 if reward is None else (reward - baseline) / divisor for reward in group])
    return advantages


def decoupled_advantages(groups: Sequence[Group]) -> np.ndarray:
    """GDPO: the weighted sum of each objective's advantages within its group, over the batch's spread of those.

    Their mean is 0 already. Taking it off would only leave rounding errors where there is nothing to learn.
    """
    totals = []
    for group in groups:
        total = np.zeros(len(group.completions))
        for weight, scores in group.objectives:
            total += weight * np.array(group_advantages([scores], "group")[0])
        totals.append(total)
    sums = np.concatenate(totals)
    is_scored = [each.reward is not None for group in groups for each in group.completions]
    return sums / (spread(sums[is_scored].tolist()) + _STD_FLOOR)


def leave_one_out_advantages(groups: Sequence[Sequence[float | None]], normalize: bool) -> list[list[float]]:
    """Each reward less the mean of the rest of its group; with `normalize`, over the batch's spread of those."""
    gaps: list[list[float | None]] = []
    for group, centred in zip(groups, group_advantages(groups, "none"), strict=True):
        count = len(scored(group))
        gaps.append(
            [
                None if reward is None or count < 2 else gap * count / (count - 1)
                for reward, gap in zip(group, centred, strict=True)
            ]
        )
    divisor = spread(gap for group in gaps for gap in group) + _STD_FLOOR if normalize else 1.0
    return [[(gap or 0.0) / divisor for gap in group] for group in gaps]


def generalized_advantages(
    rewards: np.ndarray, values: np.ndarray, lengths: np.ndarray, gamma: float, lam: float
) -> np.ndarray:
    """GAE over episodes of these `lengths`, end to end. The other arrays and the result are [actions]."""
    decays = np.ones(len(rewards))
    decays[lengths.cumsum() - 1] = 0  # nothing follows an episode's last action
    advantages = rewards + gamma * decays * np.roll(values, -1) - values
    decays *= gamma * lam
    # Each round doubles the number of later actions that an advantage has taken in.
    for reach in (2**power for power in range(int(lengths.max(initial=0)).bit_length())):
        advantages[:-reach] += decays[:-reach] * advantages[reach:]
        decays[:-reach] = decays[:-reach] * decays[reach:]
    return advantages


def whiten(values: np.ndarray) -> np.ndarray:
    """To a mean of 0 and a sample variance of 1."""
    if len(values) < 2:
        return np.zeros_like(values)
    return (values - values.mean()) / np.sqrt(values.var(ddof=1) + _VARIANCE_FLOOR)
