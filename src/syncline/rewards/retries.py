"""Tries lost calls again, together where it can, and tells those that hang from those that they hold up.

A call that waits for a semaphore stands at another place in the code than the one that hangs with it held. So
lost calls are sorted by where they stood, and each sort is tried apart. When a whole try stands still at one
place, one of its calls is tried alone. If that hangs there too, so would the others.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

from syncline.rewards.outcome import Outcome
from syncline.rewards.runner import Lost

T = TypeVar("T")


def try_again(requests: Sequence[T], run: Callable[[list[T]], list[Outcome | Lost]]) -> list[Outcome | Lost]:
    """A result for each request. One that is still lost has only itself to blame."""
    results: dict[int, Outcome | Lost] = {}
    hanging: set[Hashable] = set()  # places where a call hung with no company
    shared: set[Hashable] = {None}  # places that prove nothing, since a call that stood there answered later
    # Requests, and where they stood if none in their last try answered.
    todo: list[tuple[list[int], Hashable]] = [(list(range(len(requests))), None)]
    while todo:
        tried, stood = todo.pop()
        if not tried or (stood in hanging and stood not in shared):
            continue
        suspects: dict[Hashable, list[int]] = defaultdict(list)
        for index, result in zip(tried, run([requests[index] for index in tried]), strict=True):
            results[index] = result
            if isinstance(result, Outcome):
                shared.add(stood)
            elif len(tried) == 1:
                hanging.add(result.place)
            elif result.in_company:
                suspects[result.place].append(index)
        is_stalled = sum(map(len, suspects.values())) == len(tried)
        for place, lost in reversed(suspects.items()):
            half = len(lost) // 2
            # The last is tried first: in a queue, it is the least likely to be what holds up the rest.
            parts = [lost[:half], lost[half:-1], lost[-1:]] if lost == tried else [lost]
            todo += [(part, place if is_stalled else None) for part in parts]
    return [results[index] for index in range(len(requests))]
