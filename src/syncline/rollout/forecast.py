"""How much more of the KV cache the running samples will need, judging by the lengths of those that have ended."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from syncline.rollout.pages import PAGE_TOKENS

# Numbers of passes from now, each a quarter more than the one before.
_TIMES = np.array([0, *(PAGE_TOKENS * 5**step // 4**step for step in range(56))])
_MIDDLES = (_TIMES[:-1] + _TIMES[1:]) // 2
_LEAST_HORIZON = 64
_COHORTS = 8  # that start, at the least, in the time that a sample takes


class Progress(NamedTuple):
    """Of samples that have come equally far."""

    sampled: int  # tokens so far
    limit: int  # the most that they may come to
    samples: int


class Forecast:
    """The tokens that the samples are expected to have added at each of some times, less those of the ones that
    have ended by then. Prompts count as staying, as a group's does until its last sample ends.

    The chance of reaching a length is Kaplan and Meier's estimate. Most samples may end far short of their limit,
    so it looks hardly further ahead than the longest has come. Only integers are summed, so that all ranks agree.
    """

    def __init__(self, ended: Sequence[int], running: Sequence[Progress]) -> None:
        sampled, limits, samples = np.array(running, dtype=np.int64).reshape(-1, 3).T
        self._lengths, ends = np.unique(np.array(ended, dtype=np.int64), return_counts=True)
        reached = ends[::-1].cumsum()[::-1] + samples.sum()
        reached -= np.searchsorted(np.sort(sampled.repeat(samples)), self._lengths)
        # Over a little more than have reached each length, so that no chance is 0.
        self._survival = np.append(1.0, np.cumprod(1 - ends / (reached + 0.25)))
        self._horizon = max(_LEAST_HORIZON, sampled.max(initial=0), self._lengths.max(initial=0))
        self._growth = (self._growth_of(sampled[:, None], limits[:, None]) * samples[:, None]).sum(0)
        self._newcomers: dict[tuple[int, int], np.ndarray] = {}
        self.mean_length = int(self._lengths @ ends) // max(1, len(ended))
        self._youngest = int(sampled.min()) if len(sampled) else self.mean_length

    def room_for(self, newcomer: Progress, free_tokens: int) -> int:
        """How many samples like these could join, with the cache never expected to run out."""
        return max(0, int(((free_tokens - self._growth) // self._each(newcomer).clip(min=1)).min()))

    def due(self, newcomer: Progress, cache_tokens: int) -> int:
        """How many samples like these would have started since the last did, at the steady rate that fills the cache.

        Samples of all ages need about half the room of as many that started together and reach their ends together.
        """
        token_passes = max(1, int(self._each(newcomer) @ np.diff(_TIMES)))
        most = max(1, self.mean_length * cache_tokens // _COHORTS // token_passes)
        return min(most, self._youngest * cache_tokens // token_passes)

    def add(self, newcomer: Progress) -> None:
        self._growth = self._growth + newcomer.samples * self._each(newcomer)

    def _each(self, newcomer: Progress) -> np.ndarray:
        if (kind := newcomer[:2]) not in self._newcomers:
            self._newcomers[kind] = self._growth_of(*map(np.array, kind))
        return self._newcomers[kind]

    def _growth_of(self, sampled: np.ndarray, limits: np.ndarray) -> np.ndarray:
        """For one sample, between each two of the times. Its last page is half empty."""
        ahead = np.maximum(self._horizon, limits // 32)
        last = np.maximum(sampled + 1, np.minimum(limits, sampled + ahead))
        starts = sampled + _TIMES[:-1]
        chance = self._chance(starts) / self._chance(sampled) * (starts < last)
        return (chance * (np.minimum(sampled + _MIDDLES, last) + PAGE_TOKENS // 2)).astype(np.int64) - sampled

    def _chance(self, lengths: np.ndarray) -> np.ndarray:
        """Of going on after that many tokens."""
        return self._survival[np.searchsorted(self._lengths, lengths, side="right")]
