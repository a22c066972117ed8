"""The sampler's choices that the trainer repeats: the tokens that top-k and top-p kept, and each token's experts."""

from base64 import b64decode, b64encode
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import pairwise
from typing import Any, Self
from weakref import WeakValueDictionary

import numpy as np
import xxhash

# A set of kept tokens is bytes: its ids, or if they are many a bit for each token of the vocabulary, the lowest
# first, padded to an odd length. No bytes stand for the whole vocabulary.
KEPT_ID = np.dtype("<i4")
# Their experts, by content.
_prompts: WeakValueDictionary[tuple[Any, ...], np.ndarray] = WeakValueDictionary()


@dataclass(frozen=True, eq=False, repr=False)
class Replay:
    """Of one sequence. Either part may end early, and the tokens beyond it are computed as if made by hand."""

    kept: tuple[bytes, ...] = ()  # a set for each of the completion's tokens
    # Pieces of [tokens, layers with experts, experts per token], end to end from the prompt's first token.
    experts: tuple[np.ndarray, ...] = ()

    def __post_init__(self) -> None:
        if self.experts:  # a group's samples arrive one by one, and should hold their prompt's only once
            first, *rest = self.experts
            key = first.shape, xxhash.xxh3_128_digest(first.tobytes())
            object.__setattr__(self, "experts", (_prompts.setdefault(key, first), *rest))

    def __reduce__(self) -> tuple[Any, ...]:
        return Replay, (self.kept, self.experts)

    def __bool__(self) -> bool:
        return bool(self.kept or self.experts)

    def experts_at(self, start: int, stop: int) -> list[np.ndarray]:
        """The pieces for those positions."""
        pieces = []
        for piece in self.experts:
            if start < len(piece) and stop > max(0, start):
                pieces.append(piece[max(0, start) : stop])
            start, stop = start - len(piece), stop - len(piece)
        return pieces

    def until(self, tokens: int, prompt_tokens: int) -> Self:
        """What holds for another sequence that has this one's first `tokens`."""
        kept = self.kept[: max(0, tokens - prompt_tokens)]
        return replace(self, kept=kept, experts=tuple(self.experts_at(0, tokens)))

    @cached_property
    def marks(self) -> np.ndarray:
        """uint32 [tokens that have experts]: a hash of each one's."""
        rows = [piece.reshape(len(piece), -1) for piece in self.experts]
        sums = [np.einsum("ij,j->i", each, _factors(each.shape[1]), dtype=np.uint32) for each in rows]
        return np.concatenate([np.empty(0, np.uint32), *sums]) + _factors(1)


def dump_kept(kept: Sequence[bytes]) -> list[str]:
    return [b64encode(each).decode() for each in kept]


def read_kept(texts: Sequence[str]) -> tuple[bytes, ...]:
    return tuple(b64decode(each, validate=True) for each in texts)


def dump_piece(piece: np.ndarray) -> list[Any]:
    """Of experts, for JSON."""
    return [piece.dtype.str, piece.shape, b64encode(piece.tobytes()).decode()]


def read_piece(dtype: str, shape: Sequence[int], data: str) -> np.ndarray:
    return np.frombuffer(b64decode(data, validate=True), dtype).reshape(shape)


@cache
def _factors(count: int) -> np.ndarray:
    return np.random.default_rng(count).integers(2**32, size=count, dtype=np.uint32)


def expert_dtype(experts: int) -> np.dtype:
    return np.min_scalar_type(experts - 1)


def bitmap_bytes(vocab_size: int) -> int:
    """Whole words of 32 bits."""
    return -(-vocab_size // 32) * 4


def kept_sets(bitmaps: np.ndarray) -> list[bytes]:
    """From uint8 [tokens, `bitmap_bytes`]."""
    words = bitmaps.view("<u4")
    is_used = words != 0
    is_dense = np.array([2 * np.count_nonzero(row) > len(row) for row in is_used], bool)
    is_used[is_dense] = False
    places = np.flatnonzero(is_used)
    bits = np.flatnonzero(np.unpackbits(words.ravel()[places].view(np.uint8), bitorder="little").view(bool))
    rows, ids = np.divmod(places[bits >> 5] * 32 + (bits & 31), 32 * words.shape[1])
    data, bounds = (
        ids.astype(KEPT_ID).tobytes(),
        rows.searchsorted(np.arange(len(words) + 1)) * KEPT_ID.itemsize,
    )
    return [
        bitmaps[row].tobytes() + b"\0" if dense or stop - start > bitmaps.shape[1] else data[start:stop]
        for row, (dense, (start, stop)) in enumerate(
            zip(is_dense.tolist(), pairwise(bounds.tolist()), strict=True)
        )
    ]


def kept_set(token_ids: Sequence[int]) -> bytes:
    ids = np.array(token_ids, KEPT_ID)
    if ids.nbytes <= (size := int(ids.max()) // 8 + 1 | 1):
        return ids.tobytes()
    bits = np.zeros(8 * size, bool)
    bits[ids] = True
    return np.packbits(bits, bitorder="little").tobytes()


def is_bitmap(kept: bytes) -> bool:
    return len(kept) % 2 == 1
