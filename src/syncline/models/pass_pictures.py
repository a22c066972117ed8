"""What a pass needs to know of its pictures: whose each token is, its rotary positions, and how far ahead it sees."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from syncline.models.sight import Seen
from syncline.models.tower import KeptFeatures
from syncline.models.vision import Vision
from syncline.parallel.device import upload
from syncline.placeholders import Located, Shown, rotary_positions, run_ends


class PassPictures:
    """Is told of all the pass's tokens in order, or of none if it has no picture. `own` chooses some of them."""

    def __init__(self, vision: Vision | None = None) -> None:
        self._vision, self._numbers = vision, dict[Shown, int]()
        self._owners: list[np.ndarray] = []  # [2, tokens]: its picture's number or -1, and its place in that
        self._rotary: list[np.ndarray] = []
        self._distances: list[np.ndarray] = []

    def add(self, located: Located, start: int, stop: int) -> None:
        """Those positions of a sequence."""
        if not located:  # it may be one token of a long one
            return self._add_text(start, stop)
        length = max([stop, *(own[-1] + 1 for _, own in located)])
        owners = np.full((2, length), -1)
        for shown, own in located:
            owners[0, own] = self._numbers.setdefault(shown, len(self._numbers))
            owners[1, own] = np.arange(len(own))
        self._owners.append(owners[:, start:stop])
        if self._vision and self._vision.mrope:
            self._rotary.append(rotary_positions(length, located)[:, start:stop])
        if self._vision and self._vision.both_ways != "none":
            self._distances.append((run_ends(length, located) - np.arange(length))[start:stop])

    def _add_text(self, start: int, stop: int) -> None:
        self._owners.append(np.full((2, stop - start), -1))
        if self._vision and self._vision.mrope:
            self._rotary.append(np.tile(np.arange(start, stop), (3, 1)))
        self._distances.append(np.zeros(stop - start, dtype=np.int64))

    def seen(
        self, device: torch.device, own: Any = slice(None), kept: KeptFeatures | None = None
    ) -> Seen | None:
        if not self._numbers:
            return None
        numbers, offsets = np.concatenate(self._owners, 1)[:, own]
        if not len(places := np.flatnonzero(numbers >= 0)):
            return None
        (used, among_used), every = np.unique(numbers[places], return_inverse=True), list(self._numbers)
        pictures = [every[number] for number in used]
        rows = np.cumsum([0, *(each.tokens for each in pictures)])[among_used] + offsets[places]
        return Seen(pictures, upload(places, device), upload(rows, device), kept)

    def rotary_positions(self, device: torch.device, own: Any = slice(None)) -> Tensor | None:
        return upload(np.concatenate(self._rotary, 1)[:, own], device) if self._rotary else None

    def ahead(self, window: int | None) -> np.ndarray | None:
        """[tokens]: how many of those after it each sees, in a layer with this window. None if none sees any."""
        return self._ahead if self._vision and self._vision.sees_ahead(window) else None

    @property
    def sees_ahead(self) -> bool:
        """Whether any token does, in any layer."""
        return self._ahead is not None

    @cached_property
    def _ahead(self) -> np.ndarray | None:
        return np.concatenate(self._distances) if any(each.any() for each in self._distances) else None
