"""Cuts a batch into micro-batches, and shares those among the data-parallel ranks."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from syncline.packed import TOKEN, PackedBatch, shared_tokens

# Groups stay whole unless splitting them makes the largest micro-batch smaller by more than this.
_WHOLE_GROUP_SLACK = 1.1


@dataclass(frozen=True)
class _Cuts:
    """The places at which a batch's bundles, in sorted order, may be cut. The last is their end."""

    places: Sequence[int]
    before: Sequence[int]  # the tokens that the bundles before each place pack to
    shared: Sequence[int]  # of the tokens of the bundle after it, how many the one before has too

    def only(self, kept: Sequence[int]) -> "_Cuts":
        return _Cuts(
            *([values[index] for index in kept] for values in (self.places, self.before, self.shared))
        )

    def sizes(self) -> list[int]:
        """The tokens of each piece, packed by itself."""
        pieces = zip(pairwise(self.before), self.shared, strict=False)
        return [shared + stop - start for (start, stop), shared in pieces]

    def under(self, limit: int) -> "_Cuts":
        """Joins neighbours for as long as they pack to at most `limit` tokens."""
        kept = [0]
        while (start := kept[-1]) < len(self.places) - 1:
            reach = bisect_right(self.before, self.before[start] - self.shared[start] + limit) - 1
            kept.append(max(start + 1, reach))
        return self.only(kept)

    def into(self, count: int) -> "_Cuts":
        """At most `count` pieces, under the lowest limit that allows it."""
        limits = range(sum(self.sizes()) + 1)
        return self.under(bisect_left(limits, True, key=lambda n: len(self.under(n).places) <= count + 1))


def partition(
    batch: PackedBatch, ranks: int, max_tokens: int | None, at_least: int = 1
) -> list[list[list[int]]]:
    """The places of the batch's sequences, by rank and micro-batch.

    Every rank gets as many micro-batches, `at_least` or more, since sharded ranks move in step; some
    may be empty. None packs to more than `max_tokens`, except for a longer sequence or bundle, which runs alone.
    """
    bundles, anywhere = _sorted_bundles(batch.inputs(), batch.bundles.tolist())
    limit = max_tokens or sum(anywhere.sizes())
    per_rank = max(at_least, -(-(len(anywhere.under(limit).places) - 1) // ranks))
    cuts = anywhere.into(ranks * per_rank)
    prompts = [batch.prompts[bundle[0]] for bundle in bundles]
    groups = [place for place, (a, b) in enumerate(pairwise([None, *prompts, ...])) if a != b]
    whole = anywhere.only(groups).into(ranks * per_rank)
    if max(whole.sizes(), default=0) <= min(limit, max(cuts.sizes(), default=0) * _WHOLE_GROUP_SLACK):
        cuts = whole

    shares: list[list[list[int]]] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    for size, (start, stop) in sorted(
        zip(cuts.sizes(), pairwise(cuts.places), strict=True), key=lambda p: -p[0]
    ):
        rank = min((rank for rank in range(ranks) if len(shares[rank]) < per_rank), key=loads.__getitem__)
        shares[rank].append([index for bundle in bundles[start:stop] for index in bundle])
        loads[rank] += size
    return [share + [[] for _ in range(per_rank - len(share))] for share in shares]


def _sorted_bundles(inputs: Sequence[bytes], bundle_of: Sequence[int]) -> tuple[list[list[int]], _Cuts]:
    members: dict[int, list[int]] = {}
    for index, bundle in enumerate(bundle_of):
        members.setdefault(bundle, []).append(index)
    ordered = [(sorted(map(inputs.__getitem__, bundle)), bundle) for bundle in members.values()]
    ordered.sort(key=lambda each: each[0][0])
    flat = [sequence for own, _ in ordered for sequence in own]
    shared = [*map(shared_tokens, [b"", *flat], flat), 0]
    before = [0, *accumulate(len(each) // TOKEN.itemsize - n for each, n in zip(flat, shared, strict=False))]
    firsts = [0, *accumulate(len(own) for own, _ in ordered)]
    cuts = _Cuts(range(len(firsts)), [before[i] for i in firsts], [shared[i] for i in firsts])
    return [bundle for _, bundle in ordered], cuts
