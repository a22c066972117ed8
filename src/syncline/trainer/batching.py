"""Cuts a step's examples into micro-batches, and deals those to the data-parallel ranks."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise, starmap

from syncline.samples import TokenSequence, common_prefix
from syncline.trainer.tree import input_ids

# Groups stay whole unless splitting them makes the largest micro-batch smaller by more than this.
_WHOLE_GROUP_SLACK = 1.1


@dataclass(frozen=True)
class _Run:
    """Examples that are neighbours in sorted order."""

    indices: list[int]
    tokens: int  # packed by themselves
    shared: int  # of those, how many the run before has too


def deal(
    examples: Sequence[TokenSequence], ranks: int, max_tokens: int | None, at_least: int = 1
) -> list[list[list[int]]]:
    """Indices of `examples` by rank and micro-batch.

    Every rank gets as many micro-batches, `at_least` or more, since sharded ranks move in step; some
    may be empty. None packs to more than `max_tokens`, except for a longer example or bundle, which runs alone.
    """
    singles = _smallest_runs(examples)
    limit = max_tokens or sum(run.tokens for run in singles)
    per_rank = max(at_least, -(-len(_fill(singles, limit)) // ranks))
    pieces = _fill_evenly(singles, ranks * per_rank)
    groups = [
        _join(list(runs)) for _, runs in groupby(singles, lambda run: examples[run.indices[0]].prompt_ids)
    ]
    whole = _fill_evenly(groups, ranks * per_rank)
    if _largest(whole) <= min(limit, _largest(pieces) * _WHOLE_GROUP_SLACK):
        pieces = whole

    dealt: list[list[list[int]]] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    for piece in sorted(pieces, key=lambda piece: -piece.tokens):
        rank = min((rank for rank in range(ranks) if len(dealt[rank]) < per_rank), key=loads.__getitem__)
        dealt[rank].append(piece.indices)
        loads[rank] += piece.tokens
    return [hand + [[] for _ in range(per_rank - len(hand))] for hand in dealt]


def _smallest_runs(examples: Sequence[TokenSequence]) -> list[_Run]:
    """Each bundle, and each example that is in none, in sorted order."""
    sequences = [input_ids(example) for example in examples]
    units: dict[tuple[bool, int], list[int]] = {}
    for index, example in enumerate(examples):
        units.setdefault((True, index) if example.bundle is None else (False, example.bundle), []).append(
            index
        )
    runs = []
    previous: list[int] = []
    for indices in sorted(units.values(), key=lambda indices: min(sequences[i] for i in indices)):
        ordered = sorted(sequences[index] for index in indices)
        tokens = sum(map(len, ordered)) - sum(starmap(common_prefix, pairwise(ordered)))
        runs.append(_Run(indices, tokens, common_prefix(previous, ordered[0])))
        previous = ordered[-1]
    return runs


def _join(runs: Sequence[_Run]) -> _Run:
    tokens = runs[0].shared + sum(run.tokens - run.shared for run in runs)
    return _Run([index for run in runs for index in run.indices], tokens, runs[0].shared)


def _fill(runs: Sequence[_Run], limit: int) -> list[_Run]:
    """Joins neighbours for as long as they pack to at most `limit` tokens."""
    pieces: list[list[_Run]] = []
    tokens = 0
    for run in runs:
        tokens += run.tokens - run.shared
        if not pieces or tokens > limit:
            pieces.append([])
            tokens = run.tokens
        pieces[-1].append(run)
    return [_join(piece) for piece in pieces]


def _fill_evenly(runs: Sequence[_Run], count: int) -> list[_Run]:
    """At most `count` pieces, under the lowest limit that allows it."""
    limits = range(sum(run.tokens for run in runs) + 1)
    return _fill(runs, bisect_left(limits, True, key=lambda limit: len(_fill(runs, limit)) <= count))


def _largest(pieces: Sequence[_Run]) -> int:
    return max((piece.tokens for piece in pieces), default=0)
