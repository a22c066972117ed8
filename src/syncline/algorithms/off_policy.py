"""Importance weights for samples whose policy was not quite the trainer's: older, or in another precision."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from syncline.config.schema import Config
from syncline.errors import InputError
from syncline.packed import starts


@dataclass(frozen=True)
class Correction:
    per_sequence: bool  # one weight for a completion: the product of its tokens'
    masks: bool  # a weight above the cap becomes 0, and not the cap
    cap: float

    def weights(self, log_ratio: Tensor, lengths: np.ndarray) -> Tensor:
        """`log_ratio` is the trainer's log-probs less the sampler's. It and the result are [tokens]."""
        ratio = (pooled(log_ratio, lengths, torch.sum) if self.per_sequence else log_ratio).exp()
        return ratio.masked_fill(ratio > self.cap, 0.0 if self.masks else self.cap)

    @np.errstate(all="ignore")
    def metrics(self, log_ratio: np.ndarray, lengths: np.ndarray) -> dict[str, float]:
        """Of the `weights`. Their effective sample size is 1 if all are equal, and near 0 if one dominates."""
        mean = size = 1.0
        if len(log_ratio):
            if self.per_sequence:
                log_ratio = np.add.reduceat(log_ratio, starts(lengths)).repeat(lengths)
            weights = np.exp(log_ratio)
            weights[weights > self.cap] = 0.0 if self.masks else self.cap
            mean, square = float(weights.mean()), float(np.square(weights).mean())
            size = mean**2 / square if square else 0.0
        return {"sampling/importance_sampling_ratio/mean": mean, "sampling/effective_sample_size": size}


def resolve_correction(config: Config, is_exact: bool) -> Correction | None:
    """`is_exact` says whether sampler and trainer differ by no more than float32's rounding."""
    algorithm = config.algorithm
    mode: str = "none" if "importance_cap" in algorithm.unread_keys else algorithm.off_policy_correction
    if mode == "auto":
        can_be_stale = config.driver.staleness_bound > 0 or config.sync.every > 1
        mode = "token_truncate" if can_be_stale or not is_exact else "none"
    if mode != "none":
        return Correction(mode.startswith("sequence"), mode.endswith("mask"), algorithm.importance_cap)
    if algorithm.changed("importance_cap"):
        raise InputError(
            "algorithm.importance_cap has no effect, as this run makes no off-policy correction. "
            "Remove it, or set algorithm.off_policy_correction."
        )
    return None


def pooled(values: Tensor, lengths: np.ndarray, pool: Callable[[Tensor], Tensor]) -> Tensor:
    """[tokens] -> [tokens], each with the `pool` of its sequence's values."""
    parts = [pool(part).expand(len(part)) for part in values.split(lengths.tolist())] if len(values) else []
    return torch.cat(parts or [values])
