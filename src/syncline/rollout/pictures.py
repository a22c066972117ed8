"""Pictures in the built-in samplers: the keys that stand for their tokens, and where those lie in a prompt."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from syncline.models.vision import Vision
from syncline.placeholders import FIRST_KEY, Located, locate, rotary_positions, run_ends
from syncline.sampling import Request


def located_in(request: Request) -> Located:
    return locate(np.array(request.prompt_ids), request.pictures) if request.pictures else []


def keyed_prompt(request: Request) -> list[int]:
    """Its ids, to compare: a placeholder has its picture's key. That is the whole digest, so it needs no table."""
    if not request.pictures:
        return request.prompt_ids
    tokens = np.array(request.prompt_ids, dtype=object)
    for shown, own in located_in(request):
        tokens[own] = FIRST_KEY + int(shown.picture.digest, 16)
    return tokens.tolist()


def without_keys(tokens: Sequence[int]) -> list[int]:
    """Ids that a model takes. Any will do for a key, as features replace its embedding."""
    return [each if each < FIRST_KEY else 0 for each in tokens]


@dataclass(frozen=True)
class PromptPictures:
    """Those of a branch, which all its successors share."""

    located: Located
    stop: int  # the position after the last placeholder
    shift: int  # with M-RoPE: from there on, a token's rotary position less its own
    lasts: np.ndarray | None  # if they attend both ways: the `run_ends` up to there

    @classmethod
    def of(cls, request: Request, vision: Vision | None) -> Self | None:
        if vision is None or not (located := located_in(request)):
            return None
        stop = int(located[-1][1][-1]) + 1
        shift = int(rotary_positions(stop + 1, located)[0, stop]) - stop if vision.mrope else 0
        return cls(located, stop, shift, None if vision.both_ways == "none" else run_ends(stop, located))

    def whole_runs(self, stop: int) -> int:
        """The first position from `stop` on at which a pass may end: no token before it sees one after."""
        return stop if self.lasts is None or stop >= self.stop else int(self.lasts[stop - 1]) + 1
