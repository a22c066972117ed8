"""Cuts a batch into micro-batches, and shares those among the data-parallel ranks."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from syncline.packed import TOKEN, PackedBatch, shared_tokens

# Groups stay whole unless splitting them makes the largest micro-batch smaller by more than this.
_WHOLE_GROUP_SLACK = 1.1


@dataclass(frozen=True)
class Cuts:
    """The places at which a batch's bundles, in sorted order, may be cut. The last is their end."""

    places: Sequence[int]
    before: Sequence[int]  # the tokens that the bundles before each place pack to
    shared: Sequence[int]  # of the tokens of the bundle after it, how many the one before has too

    def only(self, kept: Sequence[int]) -> "Cuts":
        return type(self)(
            *([values[index] for index in kept] for values in (self.places, self.before, self.shared))
        )

    def sizes(self) -> list[int]:
        """The tokens of each piece, packed by itself."""
        pieces = zip(pairwise(self.before), self.shared, strict=False)
        return [shared + stop - start for (start, stop), shared in pieces]

    @property
    def most(self) -> int:
        """No piece can have more tokens."""
        return sum(self.sizes())

    def reach(self, start: int, limit: int) -> int:
        """The last cut up to which a piece from the cut `start` has at most `limit` tokens."""
        return bisect_right(self.before, self.before[start] - self.shared[start] + limit) - 1

    def under(self, limit: int) -> "Cuts":
        """Joins neighbours for as long as they pack to at most `limit` tokens."""
        kept = [0]
        while (start := kept[-1]) < len(self.places) - 1:
            kept.append(max(start + 1, self.reach(start, limit)))
        return self.only(kept)

    def into(self, count: int) -> "Cuts":
        """At most `count` pieces, under the lowest limit that allows it."""
        limits = range(self.most + 1)
        return self.under(bisect_left(limits, True, key=lambda n: len(self.under(n).places) <= count + 1))


class _PaddedCuts(Cuts):
    """Of bundles from the longest to the shortest, whose sequences are padded to the first of their piece.

    Here `before` counts sequences, and `shared` is the length of the bundle after each place."""

    def sizes(self) -> list[int]:
        pieces = zip(pairwise(self.before), self.shared, strict=False)
        return [width * (stop - start) for (start, stop), width in pieces]

    @property
    def most(self) -> int:
        return self.shared[0] * self.before[-1]

    def reach(self, start: int, limit: int) -> int:
        return bisect_right(self.before, self.before[start] + limit // self.shared[start]) - 1


def partition(
    batch: PackedBatch, ranks: int, max_tokens: int | None, at_least: int = 1
) -> list[list[list[int]]]:
    """The places of the batch's sequences, by rank and micro-batch.

    Every rank gets as many micro-batches, `at_least` or more, since sharded ranks move in step; some
    may be empty. None packs to more than `max_tokens`, except for a longer sequence or bundle, which runs alone.
    """
    bundles, anywhere = sorted_bundles(paths := batch.paths(), batch.bundles.tolist())
    limit = max_tokens or anywhere.most
    per_rank = _per_rank(anywhere, ranks, limit, at_least)
    cuts = anywhere.into(ranks * per_rank)
    # The same words about another picture are another group's.
    prompts = [
        paths[first][: len(batch.prompts[first])] if batch.pictures[first] else batch.prompts[first]
        for first, *_ in bundles
    ]
    groups = [place for place, (a, b) in enumerate(pairwise([None, *prompts, ...])) if a != b]
    whole = anywhere.only(groups).into(ranks * per_rank)
    if max(whole.sizes(), default=0) <= min(limit, max(cuts.sizes(), default=0) * _WHOLE_GROUP_SLACK):
        cuts = whole
    return _dealt(bundles, cuts, ranks, per_rank)


def partition_padded(
    batch: PackedBatch, ranks: int, max_tokens: int | None, at_least: int = 1
) -> list[list[list[int]]]:
    """As `partition`, for micro-batches of padded rows, which share no prefix."""
    lengths = [max(1, len(each) // TOKEN.itemsize) for each in batch.inputs()]
    widths = [(max(lengths[i] for i in bundle), bundle) for bundle in _bundles(batch.bundles.tolist())]
    widths.sort(key=lambda each: -each[0])
    bundles = [bundle for _, bundle in widths]
    before = [0, *accumulate(map(len, bundles))]
    anywhere = _PaddedCuts(range(len(before)), before, [*(width for width, _ in widths), 0])
    per_rank = _per_rank(anywhere, ranks, max_tokens or anywhere.most, at_least)
    return _dealt(bundles, anywhere.into(ranks * per_rank), ranks, per_rank)


def _per_rank(cuts: Cuts, ranks: int, limit: int, at_least: int) -> int:
    return max(at_least, -(-(len(cuts.under(limit).places) - 1) // ranks))


def _dealt(bundles: list[list[int]], cuts: Cuts, ranks: int, per_rank: int) -> list[list[list[int]]]:
    shares: list[list[list[int]]] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    for size, (start, stop) in sorted(
        zip(cuts.sizes(), pairwise(cuts.places), strict=True), key=lambda p: -p[0]
    ):
        rank = min((rank for rank in range(ranks) if len(shares[rank]) < per_rank), key=loads.__getitem__)
        shares[rank].append([index for bundle in bundles[start:stop] for index in bundle])
        loads[rank] += size
    return [share + [[] for _ in range(per_rank - len(share))] for share in shares]


def _bundles(bundle_of: Sequence[int]) -> list[list[int]]:
    members: dict[int, list[int]] = {}
    for index, bundle in enumerate(bundle_of):
        members.setdefault(bundle, []).append(index)
    return list(members.values())


def sorted_bundles(inputs: Sequence[bytes], bundle_of: Sequence[int]) -> tuple[list[list[int]], Cuts]:
    ordered = [(sorted(map(inputs.__getitem__, bundle)), bundle) for bundle in _bundles(bundle_of)]
    ordered.sort(key=lambda each: each[0][0])
    flat = [sequence for own, _ in ordered for sequence in own]
    shared = [*map(shared_tokens, [b"", *flat], flat), 0]
    before = [0, *accumulate(len(each) // TOKEN.itemsize - n for each, n in zip(flat, shared, strict=False))]
    firsts = [0, *accumulate(len(own) for own, _ in ordered)]
    cuts = Cuts(range(len(firsts)), [before[i] for i in firsts], [shared[i] for i in firsts])
    return [bundle for _, bundle in ordered], cuts
