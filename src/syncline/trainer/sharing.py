"""Chooses the prefixes that are worth a pass of their own, and cuts the sequences behind them into micro-batches."""

import logging
import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise, zip_longest
from typing import NamedTuple

from syncline.packed import TOKEN, PackedBatch, shared_tokens
from syncline.placeholders import Located
from syncline.trainer.partition import Cuts, partition, sorted_bundles

logger = logging.getLogger(__name__)

WORTHWHILE = 1.1  # plain micro-batches stay unless they cost more than this many times as much
_PASS_SHARE = 1 / 16  # beside its tokens, a pass costs about this share of a full micro-batch


class Prefix(NamedTuple):
    """The first `tokens` of every sequence in some micro-batches. With none, its pass only keeps ranks in step."""

    micro_batches: range
    tokens: int


class Share(NamedTuple):
    """A data-parallel rank's micro-batches, as places in a batch."""

    micro_batches: list[list[int]]
    prefixes: Sequence[Prefix] = ()


class Part(NamedTuple):
    """Micro-batches behind one prefix of this many tokens, or behind none."""

    prefix: int
    micro_batches: list[list[int]]


@dataclass(frozen=True)
class Budget:
    """What a rank has memory for."""

    tokens: int | None = None  # of a micro-batch
    recomputes: bool = False  # whether a pass over more tokens is recomputed, where a smaller one isn't
    longest_prefix: float = math.inf  # a longer one is computed in each of its micro-batches
    is_for_speed: bool = False  # whether `tokens` is only a size beyond which nothing gets faster

    def behind(self, prefix: int) -> int | None:
        """A micro-batch's own tokens. A prefix that is recomputed keeps little, and leaves room for more."""
        if self.tokens is None:
            return None
        left, half = self.tokens - prefix, self.tokens // 2
        if left >= half or (left > 0 and not self.recomputes):
            return left
        return self.tokens if self.is_for_speed else half


def share_out(batch: PackedBatch, ranks: int, budget: Budget, at_least: int = 1) -> list[Share]:
    """`partition`'s micro-batches or, where they would repeat much, ones that share their prefixes."""
    shares = _cheapest(batch, ranks, budget, at_least)
    if math.isfinite(longest := budget.longest_prefix) and _repeats(batch.paths(), shares, int(longest) + 1):
        _warn_of_repeats(longest)
    return shares


def _repeats(inputs: Sequence[bytes], shares: Sequence[Share], tokens: int) -> bool:
    """Whether two micro-batches of a rank start with the same `tokens`, and go on."""
    size = tokens * TOKEN.itemsize
    firsts = ([inputs[each[0]] for each in share.micro_batches if each] for share in shares)
    starts = ([each[:size] for each in own if len(each) > size] for own in firsts)
    return any(len(set(own)) < len(own) for own in starts)


@cache
def _warn_of_repeats(longest: float) -> None:
    logger.warning(
        "A rank has memory to hold a shared prompt of %d tokens. A longer one is computed again in each of its "
        "micro-batches, with the same result. For more room, use trainer.cp, trainer.tp, lora or "
        "optimizer.offload=true.",
        longest,
    )


def _cheapest(batch: PackedBatch, ranks: int, budget: Budget, at_least: int) -> list[Share]:
    inputs, plain = batch.paths(), [Share(each) for each in partition(batch, ranks, budget.tokens, at_least)]
    sizes = [[_tree_tokens(inputs, each) for each in share.micro_batches] for share in plain]
    if len(sizes[0]) == 1 or sum(map(sum, sizes)) <= WORTHWHILE * _tree_tokens(inputs, range(len(batch))):
        return plain
    largest = max(map(max, sizes))
    pass_tokens = _PASS_SHARE * min(largest, budget.tokens or largest)
    # Each rank that has a part of a group runs its prefix: that takes no longer than waiting for it.
    by_rank = [
        [
            Part(prefix, [[places[index] for index in each] for each in micro_batches])
            for prefix, micro_batches in _Cutter(batch.take(places), budget, pass_tokens).parts(at_least)
        ]
        if places
        else []
        for (places,) in partition(batch, ranks, None)
    ]
    shared = in_step(by_rank, at_least)
    if budget.tokens is None and len(shared[0].micro_batches) != at_least:  # the count is fixed
        return plain
    passes = len(shared[0].micro_batches) + len(shared[0].prefixes)
    cost = max(_computed_tokens(inputs, share) for share in shared) + passes * pass_tokens
    return shared if WORTHWHILE * cost < max(map(sum, sizes)) + len(sizes[0]) * pass_tokens else plain


def parts_of(share: Share) -> list[Part]:
    """Undoes `in_step` for a single rank."""
    behind = [Part(tokens, share.micro_batches[span.start : span.stop]) for span, tokens in share.prefixes]
    rest = share.micro_batches[share.prefixes[-1].micro_batches.stop if behind else 0 :]
    return [*behind, *(Part(0, [each]) for each in rest)]


def in_step(by_rank: Sequence[Sequence[Part]], at_least: int = 1) -> list[Share]:
    """Sharded ranks move in step, so all get as many micro-batches, and run prefixes around the same ones."""
    behind = [
        sorted((p for p in parts if p.prefix), key=lambda p: -len(p.micro_batches)) for parts in by_rank
    ]
    plain = [[each for p in parts if not p.prefix for each in p.micro_batches] for parts in by_rank]
    micro_batches: list[list[list[int]]] = [[] for _ in by_rank]
    prefixes: list[list[Prefix]] = [[] for _ in by_rank]
    for together in zip_longest(*behind):
        count, start = max(len(part.micro_batches) for part in together if part), len(micro_batches[0])
        for rank, part in enumerate(together):
            if part is None:
                part, plain[rank] = Part(0, plain[rank][:count]), plain[rank][count:]
            micro_batches[rank] += _padded(part.micro_batches, count)
            prefixes[rank].append(Prefix(range(start, start + count), part.prefix))
    count = max(at_least - len(micro_batches[0]), *map(len, plain))
    ranks = zip(micro_batches, plain, prefixes, strict=True)
    return [Share(first + _padded(rest, count), own) for first, rest, own in ranks]


def _padded(micro_batches: list[list[int]], count: int) -> list[list[int]]:
    return micro_batches + [[] for _ in range(count - len(micro_batches))]


def _tree_tokens(inputs: Sequence[bytes], places: Sequence[int]) -> int:
    ordered = sorted(inputs[place] for place in places)
    return sum(map(len, ordered)) // TOKEN.itemsize - sum(map(shared_tokens, ordered, ordered[1:]))


def _computed_tokens(inputs: Sequence[bytes], share: Share) -> int:
    repeats = (
        tokens * (sum(bool(share.micro_batches[i]) for i in span) - 1) for span, tokens in share.prefixes
    )
    return sum(_tree_tokens(inputs, each) for each in share.micro_batches) - sum(repeats)


class _Span(NamedTuple):
    """Neighbours among the sorted bundles, and the tokens of their prefix."""

    start: int
    stop: int
    prefix: int = 0


class _Cutter:
    """Cuts one rank's sequences. In its methods, no micro-batch may have more than `cap` tokens of its own."""

    def __init__(self, batch: PackedBatch, budget: Budget, pass_tokens: float) -> None:
        self._batch, self._budget, self._pass_tokens, inputs = batch, budget, pass_tokens, batch.paths()
        self._bundles, self._cuts = sorted_bundles(inputs, batch.bundles.tolist())
        self._all = _Span(0, len(self._bundles))
        longest = list(map(_longest_prefix, inputs, batch.located()))
        common = [
            min(_common_tokens([inputs[index] for index in bundle]), *(longest[index] for index in bundle))
            for bundle in self._bundles
        ]
        # Before each bundle: the prefix that it may have with the one before.
        self._depths = list(map(min, self._cuts.shared, [0, *common], common))

    def parts(self, at_least: int) -> list[Part]:
        cap = self._cuts.most
        if self._count(cap) < at_least:
            cap = bisect_left(range(cap), True, 1, key=lambda cap: self._count(cap) <= at_least)
        spans, parts = self._choose(self._all, cap), []
        for span in spans:
            cuts = self._behind(span).into(len(self._sizes(span, cap)))
            pieces = [self._places(*each) for each in pairwise(cuts.places)]
            parts.append(Part(span.prefix if self._runs_apart(span, len(pieces)) else 0, pieces))
        if rest := [place for gap in _gaps(self._all, spans) for place in self._places(gap.start, gap.stop)]:
            wanted = max(1, at_least - sum(len(part.micro_batches) for part in parts))
            (pieces,) = partition(self._batch.take(rest), 1, self._room(0, cap), wanted)
            parts.append(Part(0, [[rest[index] for index in each] for each in pieces if each]))
        return parts

    def _choose(self, within: _Span, cap: int) -> list[_Span]:
        """The cheapest of: no prefix, the one that all these bundles have, and longer ones that some have."""
        if len(self._sizes(within, cap)) == 1:
            return []
        inner = range(within.start + 1, within.stop)
        prefix = min(self._depths[inner.start : inner.stop])
        shallow = WORTHWHILE * prefix + self._pass_tokens
        edges = [within.start, *(place for place in inner if self._depths[place] <= shallow), within.stop]
        longer = [span for each in pairwise(edges) for span in self._choose(_Span(*each), cap)]
        options = [[], *([[within._replace(prefix=prefix)]] if prefix else []), longer]
        return min(options, key=lambda spans: self._cost(within, spans, cap))

    def _cost(self, within: _Span, spans: list[_Span], cap: int) -> float:
        cost = 0.0
        for span in [*spans, *_gaps(within, spans)]:
            sizes = self._sizes(span, cap)
            cost += sum(sizes) + len(sizes) * self._pass_tokens
            cost += (
                span.prefix + self._pass_tokens
                if self._runs_apart(span, len(sizes))
                else span.prefix * len(sizes)
            )
        return cost

    def _runs_apart(self, span: _Span, micro_batches: int) -> bool:
        return micro_batches > 1 and 0 < span.prefix <= self._budget.longest_prefix

    def _count(self, cap: int) -> int:
        spans = self._choose(self._all, cap)
        return sum(len(self._sizes(span, cap)) for span in [*spans, *_gaps(self._all, spans)])

    def _room(self, prefix: int, cap: int) -> int:
        room = self._budget.behind(prefix)
        return cap if room is None else min(cap, room)

    def _sizes(self, span: _Span, cap: int) -> list[int]:
        """The own tokens of each of the span's micro-batches."""
        return self._behind(span).under(self._room(span.prefix, cap)).sizes()

    def _behind(self, span: _Span) -> Cuts:
        cuts, kept = self._cuts, slice(span.start, span.stop + 1)
        return Cuts(cuts.places[kept], cuts.before[kept], [each - span.prefix for each in cuts.shared[kept]])

    def _places(self, start: int, stop: int) -> list[int]:
        return [place for bundle in self._bundles[start:stop] for place in bundle]


def _common_tokens(inputs: list[bytes]) -> int:
    return shared_tokens(min(inputs), max(inputs))


def _longest_prefix(path: bytes, located: Located) -> int:
    """It leaves the sequence a token of its own. It never ends inside a picture, whose tokens may see ahead."""
    last = max(0, len(path) // TOKEN.itemsize - 1)
    return int(located[-1][1][0]) if located and located[-1][1][-1] == last else last


def _gaps(within: _Span, spans: list[_Span]) -> Iterator[_Span]:
    starts, stops = (
        [within.start, *(span.stop for span in spans)],
        [*(span.start for span in spans), within.stop],
    )
    return (_Span(start, stop) for start, stop in zip(starts, stops, strict=True) if start < stop)
