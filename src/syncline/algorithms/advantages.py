"""Advantages from the rewards of a batch of groups. A reward of None is no score, and has no advantage."""

import statistics
from collections.abc import Iterable, Sequence

_STD_FLOOR = 1e-4


def scored(rewards: Iterable[float | None]) -> list[float]:
    return [reward for reward in rewards if reward is not None]


def spread(rewards: Iterable[float | None]) -> float:
    """The sample standard deviation, or 0 for fewer than two scores."""
    values = scored(rewards)
    return statistics.stdev(values) if len(values) > 1 else 0.0


def group_advantages(groups: Sequence[Sequence[float | None]], scale: str) -> list[list[float]]:
    """Each reward less its group's mean, over the spread of its "group", of the "batch", or "none"."""
    batch_spread = spread(reward for group in groups for reward in group) if scale == "batch" else 0.0
    advantages = []
    for group in groups:
        # statistics.mean is exact, so equal rewards give exactly 0 and the trainer can skip them.
        mean = statistics.mean(scored(group) or [0.0])
        divisor = (
            1.0 if scale == "none" else (spread(group) if scale == "group" else batch_spread) + _STD_FLOOR
        )
        advantages.append([0.0 if reward is None else (reward - mean) / divisor for reward in group])
    return advantages
