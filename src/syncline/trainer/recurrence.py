"""Convolutions and scans that follow a prefix tree: a token reads its ancestors, and a branch its parent's state."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from syncline.models.layers.delta_rule import DeltaInputs, Scan
from syncline.parallel.device import upload


class TreeRecurrence:
    """`runs` has, in packing order, each sequence's path through the tree and how many of its tokens are new.
    The paths' first `context` tokens are a prefix that ran apart."""

    def __init__(
        self, runs: Sequence[tuple[np.ndarray, int]], device: torch.device, context: int = 0
    ) -> None:
        self._runs, self._device, self._context = runs, device, context
        self._windows: dict[int, Tensor] = {}

    @cached_property
    def _parents(self) -> np.ndarray:
        """Of each token; -1 for a sequence's first in this pass."""
        parents = np.concatenate([np.append(-1, path)[-new - 1 : -1] for path, new in self._runs])
        return parents - self._context

    @cached_property
    def _scan(self) -> Scan:
        parents = self._parents
        jumps = (parents < 0) | (parents != np.arange(len(parents)) - 1)
        is_first = np.append(jumps, True)
        is_first[parents[jumps] + 1] = True  # a run ends wherever another branches off
        firsts, run_of = np.flatnonzero(is_first), is_first.cumsum() - 1
        before = parents[firsts[:-1]]
        return Scan(np.diff(firsts), np.where(before < 0, -1, run_of[before]), self._device)

    def windows(self, layer: int, inputs: Tensor, width: int) -> tuple[Tensor, Tensor]:
        return self.windows_after(inputs.new_zeros((width - 1, inputs.shape[1])), inputs)

    def windows_after(self, tail: Tensor, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """`tail` has the width - 1 rows before each sequence's first."""
        if (width := len(tail) + 1) not in self._windows:
            parents = np.append(np.arange(len(tail)) - 1, self._parents + len(tail))
            windows = [np.arange(len(inputs)) + len(tail)]
            while len(windows) < width:
                windows.insert(0, parents[windows[0]])
            self._windows[width] = upload(np.stack(windows), self._device)
        return torch.cat([tail, inputs]), self._windows[width]

    def scan(self, layer: int, inputs: DeltaInputs) -> Tensor:
        return self._scan(inputs)

    def scan_from(self, inputs: DeltaInputs, state: Tensor | None) -> tuple[Tensor, Tensor]:
        return self._scan.after(inputs, state)
