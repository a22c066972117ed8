"""What the controller and a replica of the built-in sampler tell each other."""

import time
from collections.abc import Callable, Hashable, Iterator, Set
from typing import Any, NamedTuple

from syncline.errors import InputError
from syncline.rollout.base import BaseEngine
from syncline.samples import Completion
from syncline.sampling import Request

# A message costs the controller as much as many completions in it. So they gather, the longer the more work is left.
_LEAST_WAIT_S, _MOST_WAIT_S = 0.02, 0.5
_GATHERED = 1 / 32  # of the unfinished samples

Sampled = dict[Hashable, Completion] | InputError


class News(NamedTuple):
    """From the controller."""

    number: int  # higher than that of any before
    # Each request's fields, which pickle several times faster than it does.
    new: dict[Hashable, tuple[Any, ...]]
    cancelled: Set[Hashable]
    paused: Set[Hashable]

    def tell(self, engine: BaseEngine[Any], passes: int) -> Sampled:
        requests = {key: Request(*fields) for key, fields in self.new.items()}
        return engine.poll(requests, self.cancelled, self.paused, passes)


class Update(NamedTuple):
    """From a replica."""

    rank: int
    number: int  # of the last news that it had
    sampled: Sampled


def decode(engine: BaseEngine[Any], is_wanted: Callable[[], bool], news: News) -> Iterator[Sampled]:
    """Samples until nothing is left or the replica is wanted, and gives the completions a few at a time."""
    if isinstance(refusal := news.tell(engine, 0), InputError):
        yield refusal
        return
    unsent: dict[Hashable, Completion] = {}
    sent_at = time.monotonic()
    for finished in engine.decode(is_wanted):
        unsent |= finished
        wait_s = _LEAST_WAIT_S if len(unsent) >= _GATHERED * engine.unfinished else _MOST_WAIT_S
        if unsent and time.monotonic() - sent_at >= wait_s:
            yield unsent
            unsent, sent_at = {}, time.monotonic()
    if unsent:
        yield unsent
