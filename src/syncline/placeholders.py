"""Where a sequence's pictures lie among its tokens."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from syncline.pictures import Picture, PictureError

FIRST_KEY = 2**31  # no token has such an id


class Shown(NamedTuple):
    """A picture as one model reads it. A sequence's pictures take its placeholders in order."""

    picture: Picture
    token_id: int  # the placeholder, whose embeddings the picture's features replace
    tokens: int  # how many it takes
    grid: tuple[int, int] | None = None  # with M-RoPE: their rows and columns


Pictures = tuple[Shown, ...]
Located = list[tuple[Shown, np.ndarray]]


def locate(token_ids: np.ndarray, pictures: Pictures) -> Located:
    """Each picture that the tokens reach, with the positions of its placeholders. The last may be cut short."""
    if not pictures:
        return []
    places = np.flatnonzero(token_ids == pictures[0].token_id)
    parts = np.split(places, list(accumulate(each.tokens for each in pictures)))
    return [(each, own) for each, own in zip(pictures, parts, strict=False) if len(own)]


def reached(token_ids: Sequence[int], pictures: Pictures, token_id: int | None = None) -> Pictures:
    """The first of the pictures, which the placeholders are exactly enough for. `token_id` is the model's."""
    token_id = pictures[0].token_id if pictures else token_id
    count = 0 if token_id is None else int(np.count_nonzero(np.asarray(token_ids) == token_id))
    sums = [0, *accumulate(each.tokens for each in pictures)]
    if count not in sums:
        raise PictureError(f"has {count} picture tokens (id {token_id}), and its pictures take {sums[-1]}")
    return pictures[: sums.index(count)]


def rotary_positions(length: int, located: Located) -> np.ndarray:
    """M-RoPE's [time, height and width, tokens]. After a picture, text goes on from its largest position."""
    positions = np.tile(np.arange(length), (3, 1))
    for shown, own in located:
        assert shown.grid is not None
        start, (rows, columns) = positions[0, own[0]], np.divmod(np.arange(len(own)), shown.grid[1])
        positions[:, own] = start + np.stack([np.zeros_like(rows), rows, columns])
        positions[:, own[-1] + 1 :] -= shown.tokens - max(shown.grid)
    return positions


def run_ends(length: int, located: Located) -> np.ndarray:
    """For each position, that of the last placeholder in a row with it. Any other token has its own."""
    lasts = np.arange(length)
    for _, own in located:
        for run in np.split(own, np.flatnonzero(np.diff(own) > 1) + 1):
            lasts[run] = run[-1]
    return lasts
