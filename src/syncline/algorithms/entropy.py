"""The mask that keeps a step's tokens of highest entropy, and the control of the entropy bonus's weight."""

import math
from typing import NamedTuple, Self

import numpy as np

from syncline.config.algorithm.policy import EntropyKeys
from syncline.packed import TOKEN, PackedBatch, joined


class TopEntropy(NamedTuple):
    """Of the tokens that the mask keeps."""

    tokens: int
    mean: float


def top_entropy_mask(batch: PackedBatch, entropies: np.ndarray, share: float) -> np.ndarray:
    """[targets]: whether each one's entropy is at or above the `1 - share` quantile."""
    # Targets that follow the same text tie, as a group's first ones do. Rounding, which depends on the layout,
    # must not keep only some of them.
    _, firsts, places = np.unique(_context_hashes(batch), return_index=True, return_inverse=True)
    entropies = entropies[firsts][places]
    rank = math.ceil(round((1 - share) * (len(entropies) - 1), 6))
    return ~(entropies < np.partition(entropies, rank)[rank])  # NaN stays, and has the step dropped


def _context_hashes(batch: PackedBatch) -> np.ndarray:
    """[targets]: of all the tokens and pictures before each."""
    inputs = [np.frombuffer(each, TOKEN) for each in batch.plain().paths()]
    salts = np.random.default_rng(0).integers(2**64, size=max(map(len, inputs)), dtype=np.uint64)
    targets = np.split(batch.targets, batch.target_counts.cumsum()[:-1])
    hashes = [
        ((ids + 1) * salts[: len(ids)]).cumsum()[len(prompt) // TOKEN.itemsize - 1 + own]
        for ids, prompt, own in zip(inputs, batch.prompts, targets, strict=True)
    ]
    return joined(hashes, np.uint64)


class AdaptiveEntropy(NamedTuple):
    """The bonus's weight, which rises while the entropy is at or below its target and falls otherwise."""

    coef: float
    is_low: bool = False  # whether the last step's entropy was. Only then is there a bonus

    def after(self, entropy: float, keys: EntropyKeys) -> Self:
        if entropy <= keys.entropy_target:
            return type(self)(min(self.coef + keys.entropy_coef_delta, keys.entropy_coef_max), True)
        return type(self)(max(self.coef - keys.entropy_coef_delta, keys.entropy_coef_min), False)
