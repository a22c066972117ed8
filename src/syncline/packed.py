"""Sequences end to end in arrays: the form in which they reach a model and its loss."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields, replace
from itertools import pairwise
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from xxhash import xxh32_intdigest

from syncline.placeholders import FIRST_KEY, Located, Pictures, locate
from syncline.replay import Replay

TOKEN = np.dtype(">u4")  # as bytes, sequences of these sort as their tokens do


@dataclass
class PackedBatch:
    """A model is scored on some of each sequence's tokens: its targets. A model of values gives one for each
    target too, that of the text before it.

    A subclass adds what its loss reads: an array has an entry for each target, and a list one for each sequence.
    """

    prompts: list[bytes]  # of `TOKEN`s. Equal ones are one object, and so are held and sent once
    token_ids: np.ndarray  # [tokens] the completions
    targets: np.ndarray  # [targets] each one's index in its completion
    # All the rest are [sequences].
    lengths: np.ndarray  # of the completions
    target_counts: np.ndarray
    temperatures: np.ndarray
    bundles: np.ndarray  # sequences with the same one stay in one micro-batch, and in their order
    # Where each stood in the batch that this was first taken from. An episode's sequences share one.
    indices: np.ndarray
    replays: list[Replay | None] = field(kw_only=True)
    pictures: list[Pictures] = field(kw_only=True)

    @classmethod
    def of(
        cls,
        sequences: Iterable[tuple[Any, ...]],
        temperature: ArrayLike = 1.0,
        bundles: ArrayLike | None = None,
        replays: list[Replay | None] | None = None,
        **more: Any,
    ) -> Self:
        """Each sequence is (prompt ids, completion ids, the completion's indices to score or None for all), and
        then any pictures."""
        whole = (each if len(each) > 3 else (*each, ()) for each in sequences)
        prompts, completions, scored, pictures = list(zip(*whole, strict=True)) or ((), (), (), ())
        counts = sizes = _sizes(completions)
        if all(each is None for each in scored):
            targets = spans(np.zeros_like(sizes), sizes)
        else:
            own = [np.arange(n) if each is None else each for each, n in zip(scored, sizes, strict=True)]
            counts, targets = _sizes(own), joined(own, np.int64)
        distinct, indices = dict[bytes, bytes](), np.arange(len(prompts))
        return cls(
            [distinct.setdefault(data := np.asarray(each, TOKEN).tobytes(), data) for each in prompts],
            joined(completions, np.int32),
            targets,
            sizes,
            counts,
            np.full(len(prompts), temperature, dtype=float),
            indices if bundles is None else np.asarray(bundles, dtype=np.int64),
            indices,
            replays=replays or [None] * len(prompts),
            pictures=list(pictures),
            **more,
        )

    def __len__(self) -> int:
        return len(self.lengths)

    def take(self, chosen: ArrayLike) -> Self:
        """The sequences at these places, in this order."""
        chosen = np.asarray(chosen, dtype=np.int64)
        of_targets = self.target_places(chosen)
        taken: dict[str, Any] = {name: getattr(self, name)[chosen] for name in _PER_SEQUENCE}
        taken["token_ids"] = self.token_ids[spans(starts(self.lengths)[chosen], self.lengths[chosen])]
        for name, value in vars(self).items():
            if isinstance(value, list):
                taken[name] = [value[index] for index in chosen.tolist()]
            elif isinstance(value, np.ndarray) and name not in taken:
                taken[name] = value[of_targets]
        return replace(self, **taken)

    def plain(self) -> "PackedBatch":
        """Only the tokens and pictures, with each sequence on its own and indexed by its place."""
        own = np.arange(len(self))
        tokens = self.prompts, self.token_ids, self.targets, self.lengths, self.target_counts
        return PackedBatch(
            *tokens, self.temperatures, own, own, replays=[None] * len(self), pictures=self.pictures
        )

    def within(self, span: range) -> Self:
        """The sequences whose `indices` lie in the span."""
        return self.take(np.flatnonzero((span.start <= self.indices) & (self.indices < span.stop)))

    def target_places(self, chosen: np.ndarray) -> np.ndarray:
        """Where the targets of these sequences lie among all the targets."""
        return spans(starts(self.target_counts)[chosen], self.target_counts[chosen])

    @property
    def opens_sample(self) -> np.ndarray:
        """[sequences]: False for an episode's further ones, which make one sample with its first."""
        return np.diff(self.indices, prepend=-1) != 0

    @property
    def sample_indices(self) -> np.ndarray:
        """[samples]"""
        return self.indices[self.opens_sample]

    @property
    def sample_counts(self) -> np.ndarray:
        """[samples]: their targets."""
        return np.add.reduceat(self.target_counts, np.flatnonzero(self.opens_sample))

    def sample_sums(self, values: np.ndarray) -> np.ndarray:
        """[targets] -> [samples]"""
        counts = self.sample_counts
        return np.bincount(np.arange(len(counts)).repeat(counts), values, len(counts))

    def inputs(self) -> list[bytes]:
        """Each sequence's `TOKEN`s less the last, which is only predicted."""
        data, bounds = (
            self.token_ids.astype(TOKEN).tobytes(),
            [0, *(self.lengths.cumsum() * TOKEN.itemsize).tolist()],
        )
        parts = zip(self.prompts, pairwise(bounds), strict=True)
        return [(prompt + data[start:stop])[: -TOKEN.itemsize] for prompt, (start, stop) in parts]

    def paths(self) -> list[bytes]:
        """The `inputs`, to compare and not to read: a token of another picture, or one that is replayed with other
        experts, is another here. Two paths have all of a picture in common, or none of it."""
        paths = self.inputs()
        if not any(self.pictures) and not any(each and each.experts for each in self.replays):
            return paths
        digests = sorted({shown.picture.digest for own in self.pictures for shown in own})
        keys = {digest: FIRST_KEY + 2 * index for index, digest in enumerate(digests)}
        for index, (replay, pictures) in enumerate(zip(self.replays, self.pictures, strict=True)):
            path = np.frombuffer(paths[index], TOKEN).copy()
            located = locate(path, pictures)
            marks = replay.marks[: len(path)] if replay else np.empty(0, np.uint32)
            path[: len(marks)] ^= marks
            for shown, own in located:
                key = keys[shown.picture.digest] + (len(own) < shown.tokens)  # a last token is no input
                path[own] = key ^ (len(marks) and xxh32_intdigest(path[own].tobytes()))
            paths[index] = path.tobytes()
        return paths

    def located(self) -> list[Located]:
        """Each sequence's pictures among its `inputs`."""
        if not any(self.pictures):
            return [[]] * len(self)
        pairs = zip(self.inputs(), self.pictures, strict=True)
        return [locate(np.frombuffer(each, TOKEN), pictures) for each, pictures in pairs]

    def kept(self) -> list[bytes]:
        """[targets]: the set of tokens that each was drawn from. Empty if no replay has any."""
        if not any(each and each.kept for each in self.replays):
            return []
        own = np.split(self.targets, self.target_counts.cumsum()[:-1])
        sets = (each.kept if each else () for each in self.replays)
        return [
            kept[i] if i < len(kept) else b"" for kept, at in zip(sets, own, strict=True) for i in at.tolist()
        ]

    def replaying(self, *, mask: bool, routing: bool) -> Self:
        """With only those parts of its replays."""
        if (mask and routing) or not any(self.replays):
            return self
        parts = [each and Replay(each.kept * mask, each.experts * routing) for each in self.replays]
        return replace(self, replays=parts)


_PER_SEQUENCE = [each.name for each in fields(PackedBatch)[3:] if not each.kw_only]


def shared_tokens(a: bytes, b: bytes) -> int:
    """The length of the common prefix of two of a batch's `paths`."""
    size = min(len(a), len(b))
    differing_bits = (int.from_bytes(a[:size]) ^ int.from_bytes(b[:size])).bit_length()
    return (8 * size - differing_bits) // (8 * TOKEN.itemsize)


def starts(sizes: np.ndarray) -> np.ndarray:
    """Where each part begins, if they lie end to end."""
    return sizes.cumsum() - sizes


def spans(firsts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """`range(first, first + size)` for each, end to end."""
    return np.arange(sizes.sum()) + (firsts - starts(sizes)).repeat(sizes)


def joined(parts: Sequence[Any], dtype: Any = float) -> np.ndarray:
    return np.concatenate(parts, dtype=dtype, casting="unsafe") if len(parts) else np.empty(0, dtype)


def _sizes(parts: Sequence[Any]) -> np.ndarray:
    return np.fromiter(map(len, parts), np.int64, len(parts))
