"""What the controller and a replica of the built-in sampler tell each other."""

import time
from collections.abc import Callable, Hashable, Iterator, Set
from typing import Any, NamedTuple

from syncline.errors import InputError
from syncline.rollout.base import BaseEngine
from syncline.samples import Completion
from syncline.sampling import Request

_UPDATE_EVERY_S = 0.05  # a message costs the controller as much as many completions in it

Sampled = dict[Hashable, Completion] | InputError


class News(NamedTuple):
    """From the controller."""

    number: int  # higher than that of any before
    new: dict[
        Hashable, tuple[Any, ...]
    ]  # each request's fields, which pickle several times faster than it does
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
    due = 0.0
    for finished in engine.decode(is_wanted):
        unsent |= finished
        if unsent and (now := time.monotonic()) >= due:
            yield unsent
            unsent, due = {}, now + _UPDATE_EVERY_S
    if unsent:
        yield unsent
