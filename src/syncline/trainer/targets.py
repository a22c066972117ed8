"""A micro-batch's targets, as a head takes them: one temperature at a time."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from syncline.models.layers.head import Targets
from syncline.packed import PackedBatch, joined, starts
from syncline.parallel.context import TokenSplit
from syncline.parallel.device import upload
from syncline.parallel.tensor import leave_split


class BatchTargets:
    """`predictors` has, for each target, the place among the pass's tokens of the token before it. With a `split`, the
    cp rank that has that token scores the target."""

    def __init__(self, batch: PackedBatch, predictors: np.ndarray, split: TokenSplit | None = None) -> None:
        self._split = split if split and split.cp.size > 1 else None
        self._predictors = self._split.rows(predictors) if self._split else predictors
        self._labels = batch.token_ids[starts(batch.lengths).repeat(batch.target_counts) + batch.targets]
        self._kept = batch.kept()
        temperatures = batch.temperatures.repeat(batch.target_counts)
        is_own = self._split.owns(predictors) if self._split else True
        found = {
            each: np.flatnonzero((temperatures == each) & is_own) for each in np.unique(temperatures).tolist()
        }
        self._by_temperature = {each: chosen for each, chosen in found.items() if len(chosen)}

    def on(self, device: torch.device, entropies: bool) -> list[Targets]:
        """With none, one that `in_order` drops: FSDP needs the head to have a gradient on every rank."""
        tensor, targets = partial(upload, device=device), []
        for temperature, chosen in self._by_temperature.items():
            scored, rows, kept = self._rows(chosen)
            # Kept logits would take as much on each cp rank as on one.
            targets.append(
                Targets(
                    tensor(scored),
                    tensor(rows),
                    tensor(self._labels[chosen]),
                    temperature,
                    entropies,
                    keeps_logits=not self._split,
                    places=chosen,
                    kept=kept,
                )
            )
        return targets or [Targets(tensor([0]), tensor([0]), tensor([0]), 1.0, entropies)]

    def _rows(self, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray, list[bytes]]:
        """For these targets: each row's predictor, each target's row, and each row's kept tokens if any were cut.
        Samples with one prefix may have been drawn from different sets, as by two versions of the weights."""
        predictors = self._predictors[chosen]
        if not self._kept:
            return *np.unique(predictors, return_inverse=True), []
        found: dict[tuple[int, bytes], int] = {}
        keys = zip(predictors.tolist(), map(self._kept.__getitem__, chosen.tolist()), strict=True)
        rows = [found.setdefault(key, len(found)) for key in keys]
        return np.array([predictor for predictor, _ in found]), np.array(rows), [kept for _, kept in found]

    def in_order(self, outputs: Tensor) -> Tensor:
        """From the order of `on`'s targets to that of the batch's. Every cp rank gets them all, since a loss may tie
        a sample's targets together."""
        if len(self._by_temperature) == 1 and not self._split:
            return outputs
        places = upload(joined([*self._by_temperature.values()], np.int64), outputs.device)
        ordered = outputs.new_zeros((*outputs.shape[:-1], len(self._labels)))
        ordered = ordered.index_copy(-1, places, outputs[..., : len(places)])
        return leave_split(ordered, self._split.cp) if self._split else ordered
