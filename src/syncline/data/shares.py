"""Whose turn it is among weighted sources, so that each has its share of every stretch of turns."""

import math
from collections.abc import Iterator, Sequence
from fractions import Fraction
from functools import cache

# Changing either changes the order in which some runs draw, and so what a resume of them does.
_LONGEST_ROUND = 1_000  # for which an order is searched
_SEARCH_WORK = 100_000  # turns tried, times the sources


class Shares:
    """Tijdeman's rule for the chairman assignment problem keeps each of k sources within 1 - 1/(2k - 2) turns of its
    share since the start. Over a stretch the error may be twice that: under one turn for two sources, and under two
    for more. For some weights no order of three or more stays within one, so one that does is searched for."""

    def __init__(self, weights: Sequence[float]) -> None:
        exact = [Fraction(str(weight)) for weight in weights]  # so that 0.1 and 0.3 are 1 and 3
        unit = Fraction(math.gcd(*(w.numerator for w in exact)), math.lcm(*(w.denominator for w in exact)))
        self.weights = tuple(int(each / unit) for each in exact)
        self._round = sum(self.weights)
        self._order = _even_round(self.weights) if len(exact) > 2 and self._round <= _LONGEST_ROUND else None

    def next(self, turns: Sequence[int]) -> int:
        """The source that comes after each has had so many turns."""
        if len(turns) == 1:
            return 0
        if self._order:
            return self._order[sum(turns) % self._round]
        parts, turn = 2 * len(turns) - 2, sum(turns) + 1
        deadlines = (
            (Fraction(parts * (had + 1) - 1, weight), source)
            for source, (weight, had) in enumerate(zip(self.weights, turns, strict=True))
            if parts * (turn * weight - had * self._round) >= self._round
        )
        return min(deadlines)[1]


# For each source: by how much it is ahead of its share, and the least and the most that it has been.
# They count in parts of a turn, of which there are as many as a round has turns.
_Leads = list[tuple[int, int, int]]


@cache
def _even_round(weights: tuple[int, ...]) -> tuple[int, ...] | None:
    """An order to repeat, in which no stretch is off by a whole turn, or else by more than one."""
    return _search(weights, sum(weights) - 1) or _search(weights, sum(weights))


def _search(weights: tuple[int, ...], most: int) -> tuple[int, ...] | None:
    """Depth first. A stretch's error is the difference between two leads, which may be `most` parts apart."""
    size, order, work = sum(weights), list[int](), 0

    def options(leads: _Leads) -> Iterator[tuple[int, _Leads]]:
        """The sources that may come next, the most pressing first, each with the leads that follow."""
        room = [
            (lead - high + most) // weight for (lead, _, high), weight in zip(leads, weights, strict=True)
        ]
        pressed = [source for source, turns in enumerate(room) if not turns]
        if len(pressed) > 1:
            return
        for chosen in pressed or sorted(range(len(weights)), key=room.__getitem__):
            lead, low, _ = leads[chosen]
            if order.count(chosen) < weights[chosen] and lead + size - weights[chosen] - low <= most:
                moved = (
                    (lead + size * (source == chosen) - weights[source], low, high)
                    for source, (lead, low, high) in enumerate(leads)
                )
                yield chosen, [(lead, min(low, lead), max(high, lead)) for lead, low, high in moved]

    stack = [options([(0, 0, 0)] * len(weights))]
    while stack and len(order) < size and work < _SEARCH_WORK:
        if found := next(stack[-1], None):
            order.append(found[0])
            stack.append(options(found[1]))
            work += len(weights)
        else:
            stack.pop()
            del order[-1:]
    return tuple(order) if len(order) == size else None
