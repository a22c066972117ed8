"""A micro-batch's targets, as a head takes them: one temperature at a time."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from syncline.models.layers.head import Targets
from syncline.packed import PackedBatch, starts
from syncline.parallel.device import upload


class BatchTargets:
    """`predictors` has, for each target, the place among the pass's tokens of the token before it."""

    def __init__(self, batch: PackedBatch, predictors: np.ndarray) -> None:
        self._predictors = predictors
        self._labels = batch.token_ids[starts(batch.lengths).repeat(batch.target_counts) + batch.targets]
        temperatures = batch.temperatures.repeat(batch.target_counts)
        self._by_temperature = {
            each: np.flatnonzero(temperatures == each) for each in np.unique(batch.temperatures).tolist()
        }

    def on(self, device: torch.device, entropies: bool) -> list[Targets]:
        tensor, targets = partial(upload, device=device), []
        for temperature, chosen in self._by_temperature.items():
            scored, rows = map(tensor, np.unique(self._predictors[chosen], return_inverse=True))
            targets.append(Targets(scored, rows, tensor(self._labels[chosen]), temperature, entropies))
        return targets

    def in_order(self, outputs: Tensor) -> Tensor:
        """From the order of `on`'s targets to that of the batch's."""
        if len(self._by_temperature) == 1:
            return outputs
        return outputs[
            ..., upload(np.concatenate([*self._by_temperature.values()]).argsort(), outputs.device)
        ]
